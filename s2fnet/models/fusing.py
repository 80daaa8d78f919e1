"""The one place that decides whether the fused pass may stand in for a model's layers.

It is asked on every call and remembers nothing, so it reads `_modules` directly: the generators
of nn.Module would cost more than all its checks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from s2f_kernels.fused import serves
from s2f_kernels.nn import FrequencyAttention, SRMConv2d

POOR, RICH = 0, 1

NO_KERNELS = "the fused pass has no kernels for this device or dtype"
HOOKED = "has a hook, or a forward set on the instance, that the fused pass would skip"

Named = tuple[str, Any]  # a part's path in its model, and whatever is there now


class Parts(NamedTuple):
    """What the fused pass would stand in for."""

    stems: Sequence[Named]
    stages: Sequence[Named]
    stem_activation: type[nn.Module]
    gates: Sequence[Named] = ()  # a branch of LFA that is off is None
    srm: Named | None = None  # the public models' frozen conv. Our stems begin with SRMConv2d
    pool_ends_stage: bool = False


def obstacle(parts: Parts, device: torch.device | None) -> str | None:
    """Why these parts must run one by one, on this device or on any, naming the fault; or None."""
    if device is not None and not serves(device):
        return NO_KERNELS
    if _has_global_hooks():
        return "a hook on all modules is registered, which the fused pass would skip"
    if parts.srm is not None and (found := _srm_obstacle(*parts.srm)):
        return found
    for path, stem in parts.stems:
        if found := _block_obstacle(path, stem, parts.stem_activation, parts.srm is None):
            return found
        if len(stem) != 3:
            return f"{path} has {len(stem)} layers"
    first, last = (layers_of(parts.stems[index][1])[0] for index in (0, -1))
    if device is not None and not serves(device, first.weight.dtype):
        return NO_KERNELS
    if first.out_channels != last.out_channels:
        return f"{parts.stems[0][0]} and {parts.stems[-1][0]} differ in width"
    for path, gate in parts.gates:
        if gate is not None and type(gate) is not FrequencyAttention:
            return f"{path} must be a FrequencyAttention, got {type(gate).__name__}"
        if gate is not None and is_hooked(gate):
            return f"{path} {HOOKED}"
    for number, (path, stage) in enumerate(parts.stages, 1):
        pooled = parts.pool_ends_stage and number < len(parts.stages)
        if found := _block_obstacle(path, stage, nn.ReLU, pooled=pooled):
            return found
    return None if parts.stages else "it has no stages"


def is_hooked(module: nn.Module) -> bool:
    """Whether skipping a call of this module would skip somebody's code."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def layers_of(block: nn.Module) -> list[Any]:
    return list(block._modules.values())


def in_units_of(views: Tensor, values: Sequence[float]) -> list[float]:
    """Statistics of pixels in [0, 1], scaled to the views' dtype."""
    scale = 255 if views.dtype == torch.uint8 else 1
    return [value * scale for value in values]


def _has_global_hooks() -> bool:
    forward = modules._global_forward_hooks or modules._global_forward_pre_hooks
    return bool(forward or modules._global_backward_hooks or modules._global_backward_pre_hooks)


def _srm_obstacle(path: str, conv: Any) -> str | None:
    if type(conv) is not nn.Conv2d:
        return f"{path} must be a Conv2d, got {type(conv).__name__}"
    if not _is_conv(conv, 5) or conv.bias is not None:
        return f"{path} must be Conv2d(1, 30, 5, padding=2, bias=False), got {conv}"
    if conv.weight.requires_grad:
        return f"{path}.weight is trainable, and the fused SRM bank is fixed"
    return f"{path} {HOOKED}" if is_hooked(conv) else None


def _block_obstacle(
    path: str, block: Any, activation: type, holds_srm: bool = False, pooled: bool = False
) -> str | None:
    """A block is (conv, BatchNorm, activation) repeated, and perhaps a pool."""
    if type(block) is not nn.Sequential:
        return f"{path} must be a Sequential, got {type(block).__name__}"
    layers = layers_of(block)
    count = len(layers) - pooled
    for index, layer in enumerate(layers):
        kind = type(layer)
        if index == count:
            if kind is not nn.AvgPool2d:
                return f"{path} must end in an AvgPool2d, got {layer}"
            fits = True
        elif index % 3 == 0:
            fits = kind is SRMConv2d if holds_srm else kind is nn.Conv2d and _is_conv(layer, 3)
        elif index % 3 == 1:
            fits = kind is nn.BatchNorm2d or kind is nn.SyncBatchNorm
        else:
            fits = kind is activation
        if not fits:
            conv = "SRMConv2d" if holds_srm else "3×3 Conv2d with zero padding 1"
            return (
                f"{path}.{index}, {kind.__name__}, does not fit the pattern that we fuse: "
                f"{conv}, BatchNorm2d, {activation.__name__}"
            )
        if is_hooked(layer):
            return f"{path}.{index} {HOOKED}"
    if count <= 0 or count % 3:
        return f"{path} has {len(layers)} layers"
    return f"{path} {HOOKED}" if is_hooked(block) else None


def _is_conv(conv: nn.Conv2d, side: int) -> bool:
    """Whether it is plain, and keeps the size by padding with zeros."""
    geometry = (conv.kernel_size, conv.stride, conv.dilation, conv.groups, conv.padding_mode)
    padded = conv.padding in ((side // 2, side // 2), "same")
    return padded and geometry == ((side, side), (1, 1), (1, 1), 1, "zeros")
