"""The launches that some work makes, ours and torch's, and the bytes that each one moves."""

import math
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# torch's operators launch one kernel each, but for views and these, read from its CUDA source.
_KERNELS = {
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"], 0),
    **dict.fromkeys(["_unsafe_view", "_local_scalar_dense", "lift_fresh", "promote_types"], 0),
    "addmm": 2,  # at most: it may copy the bias first
    "binary_cross_entropy_with_logits": 6,
    "_fft_r2c": 2,  # cuFFT takes one for each axis, and more for sizes with a large prime factor
    "_fft_c2r": 3,  # after a copy of its input
}
_TENSORS_PER_KERNEL = {"_fused_adam_": 36, "_foreach_add_": 110}
# Arguments that our kernels both read and write, and those that never leave L2.
_TWICE = {("fft.backward", "grad_x"), ("spectrum_phases", "half")}
_IN_L2 = {"scratch"}


class Entry(NamedTuple):
    name: str
    launches: int
    moved: int  # bytes
    ours: object = None  # the launch, with the kernel's machine code


def _bytes(*trees):
    """An expanded axis is read once."""
    tensors = [t for t in tree_leaves(trees) if isinstance(t, torch.Tensor)]
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
    )


def _shapes_only(launch):
    """Keeps a launch without its tensors' memory."""
    arguments = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.shape, launch.arguments)
    return launch._replace(arguments=arguments)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function._schema.name.split("::")[1]
        launches = 0 if function.is_view or function.namespace != "aten" else _KERNELS.get(name, 1)
        if name in _TENSORS_PER_KERNEL:
            launches = math.ceil(len(args[0]) / _TENSORS_PER_KERNEL[name])
        written = (args[0], args[2], args[3]) if name == "_fused_adam_" else result
        if launches:
            self.entries.append(Entry(f"torch.{name}", launches, _bytes(args, written)))
        return result

    def ours(self, launch):
        moved = sum(
            _bytes(value) * (1 + ((launch.name, name) in _TWICE))
            for name, value in launch.arguments.items()
            if name not in _IN_L2
        )
        self.entries.append(Entry(launch.name, 1, moved, _shapes_only(launch)))


def record(card, work):
    """Of a call that finds everything compiled."""
    work()
    with _Recorder() as recorder, card.listening(recorder.ours):
        work()
    return recorder.entries
