"""The network on fused kernels, over the layers of any model that has its shape.

Each conv writes its raw output and, in training, that output's channel sums. The BatchNorm,
activation and gain that follow become a scale and a shift which the next kernel applies as it
loads, so one tensor per layer is all that is ever written or saved.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from s2f_kernels.batch_norm import affine_of, needs_sums
from s2f_kernels.nn import SRMConv2d, channel_gain
from s2f_kernels.ops.norm_conv.op import norm_conv
from s2f_kernels.ops.norm_relu.op import norm_relu
from s2f_kernels.ops.norm_relu.reference import Activated
from s2f_kernels.ops.spectral_energy.op import activated_energy
from s2f_kernels.ops.srm_conv.op import stem

POOR, RICH = 0, 1


class Gate(NamedTuple):
    """One branch of LFA. It follows a ReLU."""

    mask: Tensor
    weight: Tensor
    variant: str


class Branch(NamedTuple):
    view: int
    layers: Sequence[Any]  # the conv after SRM, its BatchNorm, and ReLU or Hardtanh
    gate: Gate | None = None


class Wiring(NamedTuple):
    """A model's parts. Build it for each call, so that it follows every change to the model."""

    branches: tuple[Branch, Branch]  # in the order they are computed and joined
    stages: Sequence[Sequence[Any]]  # each (conv, BatchNorm, ReLU) repeated, with pools between
    mean: Sequence[float]  # of the views as they come; both empty for no normalisation
    std: Sequence[float]
    subtract: bool = False  # the first branch less the second, instead of both concatenated


def in_units_of(views: Tensor, values: Sequence[float]) -> list[float]:
    """Statistics of pixels in [0, 1], scaled to the views' dtype."""
    return [value * (255 if views.dtype == torch.uint8 else 1) for value in values]


def fused_features(wiring: Wiring, views: Tensor) -> Tensor:
    """The [B,C] input of the last layer, from views [B,2,3,H,W]."""
    sources = [_branch(branch, views, wiring) for branch in wiring.branches]
    for index, stage in enumerate(wiring.stages):
        layers = list(stage)
        for conv, norm in zip(layers[0::3], layers[1::3], strict=True):
            weight = conv.weight
            if wiring.subtract and len(sources) == 2:
                weight = torch.cat([weight, -weight], dim=1)
            # A training step's memory peaks in this layer's backward pass.
            at_peak = index == 0 and conv is layers[-3]
            y, sums = norm_conv(sources, weight, needs_sums(norm), release_output=at_peak)
            affine = affine_of(norm, y, sums, conv.bias)
            sources = [Activated(y, affine)]
        sources = [Activated(norm_relu(y, affine, pool=index + 1 < len(wiring.stages)), None)]
    # In float64, the order of this sum, which follows the batch size, leaves no trace.
    return sources[0].x.mean((2, 3), dtype=torch.float64).to(y.dtype)


def _branch(branch: Branch, views: Tensor, wiring: Wiring) -> Activated:
    conv, norm, activation = branch.layers
    y, sums = stem(views[:, branch.view], conv.weight, wiring.mean, wiring.std, needs_sums(norm))
    affine = affine_of(norm, y, sums, conv.bias)
    if branch.gate is not None:
        gain = channel_gain(activated_energy(y, affine, branch.gate.mask), *branch.gate)
        affine = affine * gain[:, None]  # no gain is negative, so it may go before the ReLU
    if isinstance(activation, nn.Hardtanh):
        return Activated(y, affine, float(activation.min_val), float(activation.max_val))
    return Activated(y, affine, 0.0, math.inf)


def is_hooked(module: nn.Module) -> bool:
    """Whether skipping a call of this module would skip somebody's code."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether a hook is registered on all modules."""
    forward = modules._global_forward_hooks or modules._global_forward_pre_hooks
    return bool(forward or modules._global_backward_hooks or modules._global_backward_pre_hooks)


def _is_conv(layer: Any) -> bool:
    if type(layer) is not nn.Conv2d:
        return False
    geometry = (layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.padding in ((1, 1), "same")


def misfit(layers: Sequence[Any], activation: type = nn.ReLU) -> int | None:
    """The index of the first layer that breaks (conv, BatchNorm, activation) repeated, if any."""
    for index, layer in enumerate(layers):
        if index % 3 == 0:
            fits = type(layer) is SRMConv2d or _is_conv(layer)
        elif index % 3 == 1:
            fits = type(layer) is nn.BatchNorm2d or type(layer) is nn.SyncBatchNorm
        else:
            fits = type(layer) is activation
        if not fits:
            return index
    return len(layers) - 1 if len(layers) % 3 else None
