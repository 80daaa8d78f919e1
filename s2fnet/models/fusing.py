"""The one place that decides whether the fused pass may stand in for our own models.

It is asked on every call and remembers nothing, so it reads `_modules` directly: the generators
of nn.Module would cost more than all its checks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from s2f_kernels._torch import has_global_hooks
from s2f_kernels.fused import is_hooked, is_plain_conv, serves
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


def obstacle(parts: Parts, device: torch.device | None) -> str | None:
    """Why these parts must run one by one, on this device or on any, naming the fault; or None."""
    if device is not None and not serves(device):
        return NO_KERNELS
    if has_global_hooks():
        return "a hook on all modules is registered, which the fused pass would skip"
    for path, stem in parts.stems:
        if found := _block_obstacle(path, stem, parts.stem_activation, holds_srm=True):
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
    for path, stage in parts.stages:
        if found := _block_obstacle(path, stage, nn.ReLU):
            return found
    return None if parts.stages else "it has no stages"


def layers_of(block: nn.Module) -> list[Any]:
    return list(block._modules.values())


def in_units_of(views: Tensor, values: Sequence[float]) -> list[float]:
    """Statistics of pixels in [0, 1], scaled to the views' dtype."""
    scale = 255 if views.dtype == torch.uint8 else 1
    return [value * scale for value in values]


def _block_obstacle(path: str, block: Any, activation: type, holds_srm: bool = False) -> str | None:
    """A block is (conv, BatchNorm, activation) repeated."""
    if type(block) is not nn.Sequential:
        return f"{path} must be a Sequential, got {type(block).__name__}"
    layers = layers_of(block)
    count = len(layers)
    for index, layer in enumerate(layers):
        kind = type(layer)
        if index % 3 == 0:
            fits = kind is SRMConv2d if holds_srm else is_plain_conv(layer)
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
