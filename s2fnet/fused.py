"""Which layers the fused pass may stand in for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from s2f_kernels.nn import SRMConv2d

POOR, RICH = 0, 1


def in_units_of(views: Tensor, values: Sequence[float]) -> list[float]:
    """Statistics of pixels in [0, 1], scaled to the views' dtype."""
    return [value * (255 if views.dtype == torch.uint8 else 1) for value in values]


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
