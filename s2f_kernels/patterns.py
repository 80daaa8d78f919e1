"""What the fused pass can stand in for, and where it should: for `fuse`, `ConvStack` and models."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from s2f_kernels._torch import hooks_of
from s2f_kernels.ops.dispatch import family as family
from s2f_kernels.ops.dispatch import serves as serves
from s2f_kernels.ops.fused_pass.layers import in_rows
from s2f_kernels.ops.srm.bank import FILTERS

RELU, NO_ACTIVATION = (0.0, math.inf), (-math.inf, math.inf)  # as the bounds of a clamp

_WIDEST = {"cpu": 128, "gpu": 64}  # beyond this, the vendors' convs are as fast as ours
_WEIGHTS_PER_PIXEL = 8  # on the CPU, a smaller plane does not repay transforming the weights


def is_layer(
    modules: Sequence[Any],
    activations: Sequence[type] = (nn.ReLU, nn.ReLU6, nn.Hardtanh),
    stem: type | None = None,
) -> bool:
    """Whether these three are a 3×3 conv, or a `stem`, with its BatchNorm and activation."""
    conv, norm, activation = modules
    return (
        (_is_plain_conv(conv) if stem is None else type(conv) is stem)
        and type(norm) in (nn.BatchNorm2d, nn.SyncBatchNorm)
        and type(activation) in activations
        and not (is_hooked(conv) or is_hooked(norm) or is_hooked(activation))
    )


def is_block(block: Any, activation: type = nn.ReLU, stem: type | None = None) -> bool:
    """Whether it is a Sequential of nothing but such layers. With a `stem` it has only that one."""
    if type(block) is not nn.Sequential or is_hooked(block):
        return False
    layers = in_rows(list(block), 3)
    counted = len(layers) == 1 if stem else len(layers) > 0
    return counted and all(len(x) == 3 and is_layer(x, (activation,), stem) for x in layers)


def _is_plain_conv(conv: Any) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.groups, conv.padding_mode) == ((3, 3), 1, "zeros")
        and keeps_size(3, conv.stride, conv.padding, conv.dilation)
    )


def is_hooked(module: nn.Module) -> bool:
    """Whether skipping a call of this module would skip somebody's code."""
    return any(hooks_of(module)) or "forward" in module.__dict__


def keeps_size(side: int, stride: Any, padding: Any, dilation: Any) -> bool:
    """Whether a square conv with these settings only pads each plane, to keep its size."""
    half = side // 2, side // 2
    if stride == dilation == (1, 1) and padding == half:  # as a module has them, on every call
        return True
    padded = padding == "same" or _pair(padding) == half
    return padded and _pair(stride) == _pair(dilation) == (1, 1)


def is_our_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> bool:
    """Whether these arguments of avg_pool2d are those of AvgPool2d(3, 2, 1)."""
    usual = not ceil_mode and count_include_pad and divisor_override is None
    return usual and (_pair(kernel_size), _pair(stride), _pair(padding)) == ((3, 3), (2, 2), (1, 1))


def _pair(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * 2 if len(values) == 1 else values


def bounds_of(activation: nn.Module) -> tuple[float, float]:
    if isinstance(activation, nn.Hardtanh):
        return float(activation.min_val), float(activation.max_val)
    return RELU


def shared_group(norm: nn.Module) -> str:
    """The name of the process group that shares this BatchNorm's batch statistics, or empty."""
    if not (norm.training and isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized()):
        return ""
    shared: Any = norm.process_group or dist.group.WORLD
    return shared.group_name if shared.size() > 1 else ""


def repeats_bank(weight: Tensor, bank: Tensor, tolerance: float = 2**-23) -> Tensor:
    """Whether each 30 filters of a conv are `bank`, to the largest tap's last bit. No host sync."""
    return (weight.detach().unflatten(0, (-1, FILTERS)) - bank).abs().amax() <= tolerance


def is_channels_last(x: Any) -> bool:
    """As PyTorch decides it for the result of a conv."""
    strides = x.stride()
    least = strides[1]
    for axis in (1, 3, 2, 0):
        if not least or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * x.shape[axis]
    return True


def outruns_stock(weight: Tensor, height: int, width: int, continues: bool) -> bool:
    """Whether our conv with its BatchNorm is the faster one, alone or where it continues a chain.

    The batch size has no say, so that all processes of a job decide alike.
    """
    outputs, inputs = weight.shape[:2]
    kernels = family(weight.device)
    narrowest = 8 if weight.requires_grad and torch.is_grad_enabled() else 16
    if min(outputs, inputs) < narrowest or max(outputs, inputs) > _WIDEST.get(kernels, 0):
        return False
    if kernels == "gpu" or (continues and outputs <= 32):
        return True
    return height * width * _WEIGHTS_PER_PIXEL >= outputs * inputs
