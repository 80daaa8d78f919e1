"""The launches of a SOAP step on a GPU, counted from torch's operators as they run on the CPU."""

import math

import torch

from bench.budget.traffic import _Recorder
from s2fnet import S2FNet
from s2fnet.training.soap import Soap

# From torch's CUDA source: a kernel takes so many tensors, of one list or of each of two.
_FOREACH_TENSORS, _JOINED_TENSORS = {1: 110, 2: 64}, 64
_FOREACH_VALUES = 320 * 65536


def _layout(tensor):
    return [step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]


def _foreach_launches(arguments):
    """One per tensor, unless all have one dtype and each lies densely, as its partner does."""
    lists = [argument for argument in arguments if isinstance(argument, list)]
    first = lists[0]
    fast = all(
        tensor.dtype == first[0].dtype and _layout(tensor) == _layout(torch.empty_like(partner))
        for tensors in lists
        for tensor, partner in zip(tensors, first, strict=True)
    )
    if not fast:
        return len(first)
    by_count = math.ceil(len(first) / _FOREACH_TENSORS[len(lists)])
    return by_count + sum(tensor.numel() for tensor in first) // _FOREACH_VALUES


def _launches(name, arguments):
    """Of the operators that may take more than one. None for the rest."""
    if name.startswith("_foreach_"):
        return _foreach_launches(arguments)
    if name in ("cat", "stack"):
        parts = arguments[0]
        fast = all(part.is_contiguous() and part.dtype == parts[0].dtype for part in parts)
        return math.ceil(len(parts) / _JOINED_TENSORS) if fast else len(parts)
    if name in ("bmm", "baddbmm_"):  # cuBLAS takes rows or columns, and the rest is copied
        return 1 + sum(not (m.is_contiguous() or m.mT.is_contiguous()) for m in arguments)
    return None


class Counter(_Recorder):
    launches = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.entries.clear()
        result = super().__torch_dispatch__(function, types, args, kwargs)
        usual = sum(entry.launches for entry in self.entries)
        self.launches += _launches(function._schema.name.split("::")[1], args) or usual
        return result


def soap_launches(memory_format=torch.contiguous_format) -> int:
    """For the built-in detector's network, in a step that does not renew the axes: 63 of 64."""
    weights = [*S2FNet(size=32, grid=1).to(memory_format=memory_format).parameters()]
    optimizer = Soap(weights, lr=1e-3, weight_decay=0.1)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    optimizer.step()
    with Counter() as counter:
        optimizer.step()
    return counter.launches
