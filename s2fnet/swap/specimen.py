"""A float32 copy of a model on the CPU, with weights under which every part shows."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from s2f_kernels.reference import SRM_WEIGHT
from s2fnet.models.layouts import Layout
from s2fnet.swap.parts import find


def specimen_of(model: nn.Module, layout: Layout) -> nn.Module:
    """Draws from torch's generator. The copy has no hooks, and talks to no other process."""
    specimen = copy.deepcopy(model, _substitutes(model))
    bank = find(specimen, layout.bank_key).requires_grad_(False)
    with torch.no_grad():
        if find(model, layout.bank_key).element_size() == 2:
            bank.copy_(SRM_WEIGHT)  # its rounding is no greater than the model's own
        for tensor in (*specimen.parameters(), *specimen.buffers()):
            if tensor is not bank and tensor.is_floating_point():
                tensor.add_(0.1)  # an added part may start out as the identity
        for path in (*layout.stems, *layout.stages):
            for layer in find(specimen, path):
                _scramble(layer)
        for mask, weight in layout.gates:
            _scramble_gate(find(specimen, mask), find(specimen, weight))
        specimen.set_submodule(layout.head, _plain_head(specimen, layout))
    return specimen


def _substitutes(model: nn.Module) -> dict[int, Any]:
    """A memo for deepcopy, so that nothing is copied on the GPU and no hook's owner is copied."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, Tensor):
                dtype = torch.float32 if value.is_floating_point() else value.dtype
                tensor = value.detach().to("cpu", dtype, copy=True)
                is_parameter = isinstance(value, nn.Parameter)
                memo[id(value)] = nn.Parameter(tensor) if is_parameter else tensor
            elif name.startswith("_") and "_hooks" in name:
                memo[id(value)] = OrderedDict()
            elif name == "process_group":
                memo[id(value)] = None
    return memo


def _scramble(layer: Any) -> None:
    """Keeps each conv's output near unit variance, with activations well past common clamps."""
    if type(layer) is nn.SyncBatchNorm:
        layer.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
    if isinstance(layer, nn.Conv2d):
        layer.weight.normal_(0, (2 * layer.weight[0].numel()) ** -0.5)
    ranges = {"bias": (-0.5, 0.5)}
    if isinstance(layer, nn.BatchNorm2d):
        ranges |= {"weight": (1, 3), "running_mean": (-0.5, 0.5), "running_var": (0.5, 2)}
    for name, bounds in ranges.items():
        if getattr(layer, name, None) is not None:
            getattr(layer, name).uniform_(*bounds)


def _scramble_gate(mask: Tensor, weight: Tensor) -> None:
    """A real gate is saturated, which hides any edit. Here weight × energy is about ±3."""
    height, width = mask.shape[-2:]
    slope = torch.linspace(-2, 2, height)[:, None] + torch.linspace(-1, 1, width)
    mask.normal_().add_(slope)
    weight.normal_(0, 6 / (height * width))


def _plain_head(specimen: nn.Module, layout: Layout) -> nn.Linear:
    """The fused pass calls the head, so any will do; this one has no noise and no cancellation."""
    width = find(specimen, layout.stages[-1])[-3].out_channels
    outputs = find(specimen, layout.head).eval()(torch.zeros(2, width)).shape[-1]
    head = nn.Linear(width, outputs)
    head.weight.uniform_(0.5, 1.5)
    return head
