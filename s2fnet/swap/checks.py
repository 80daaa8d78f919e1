"""What can be told from a model's modules without running it. Quick enough for every call."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from s2fnet.fused import has_global_hooks, is_hooked, misfit
from s2fnet.layouts import Layout
from s2fnet.swap.parts import ends_in_pool, find, stage_layers

_HOOKED = "has a hook, or a forward set on the instance, that the fused pass would skip"
_PLAIN = bool | int | float | str | None


class FuseError(ValueError):
    """`fuse` would have changed what the model computes, so it left the model as it was."""


class Glue(NamedTuple):
    """A module whose own code the fused pass stands in for, as it was when we probed it."""

    path: str
    kind: type
    settings: dict[str, Any]

    @classmethod
    def of(cls, model: nn.Module, path: str) -> "Glue":
        module = find(model, path)
        public = {k: v for k, v in vars(module).items() if k[0] != "_" and k != "training"}
        return cls(path, type(module), {k: v for k, v in public.items() if _is_setting(v)})


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN) or inspect.isroutine(value)


def obstacle(model: nn.Module, layout: Layout, glue: tuple[Glue, ...] = ()) -> str | None:
    """Why the fused pass cannot stand in for this model's own, naming the part; or None."""
    if has_global_hooks():
        return "a hook on all modules is registered, which the fused pass would skip"
    found = _srm_obstacle(find(model, layout.srm), layout.srm)
    for path in layout.stems:
        found = found or _block_obstacle(model, layout, path, is_stem=True)
    for path in layout.stages:
        found = found or _block_obstacle(model, layout, path, is_stem=False)
    for paths in layout.gates:
        for path in paths:
            if not isinstance(find(model, path), Tensor):
                found = found or f"{path} is missing"
    if not isinstance(find(model, layout.head), nn.Module):
        found = found or f"{layout.head} is missing"
    for recorded in glue:
        found = found or _glue_obstacle(find(model, recorded.path), recorded)
    return found


def _srm_obstacle(conv: Any, path: str) -> str | None:
    if type(conv) is not nn.Conv2d:
        return f"{path} must be a Conv2d, got {type(conv).__name__}"
    geometry = (conv.stride, conv.dilation, conv.padding_mode, conv.padding in ((2, 2), "same"))
    if geometry != ((1, 1), (1, 1), "zeros", True) or conv.bias is not None:
        return f"{path} must be Conv2d(1, 30, 5, padding=2, bias=False), got {conv}"
    if conv.weight.requires_grad:
        return f"{path}.weight is trainable, and the fused SRM bank is fixed"
    return f"{path} {_HOOKED}" if is_hooked(conv) else None


def _block_obstacle(model: nn.Module, layout: Layout, path: str, is_stem: bool) -> str | None:
    block = find(model, path)
    if type(block) is not nn.Sequential:
        return f"{path} must be a Sequential, got {type(block).__name__}"
    layers = list(block) if is_stem else stage_layers(model, layout, path)
    activation = layout.stem_activation if is_stem else nn.ReLU
    index = misfit(layers, activation)
    if index is not None:
        return (
            f"{path}.{index}, {layers[index]}, does not fit the pattern that we fuse: "
            f"3×3 Conv2d with zero padding 1, BatchNorm2d, {activation.__name__}"
        )
    if not layers or (is_stem and len(layers) != 3):
        return f"{path} has {len(block)} layers"
    if not is_stem and ends_in_pool(layout, path) and type(block[-1]) is not nn.AvgPool2d:
        return f"{path} must end in an AvgPool2d, got {block[-1]}"
    for index, layer in enumerate(block):
        if is_hooked(layer):
            return f"{path}.{index} {_HOOKED}"
    return f"{path} {_HOOKED}" if is_hooked(block) else None


def _glue_obstacle(module: Any, recorded: Glue) -> str | None:
    path = recorded.path
    if path and type(module) is not recorded.kind:
        return f"{path} was replaced"
    if path and is_hooked(module):  # the model's own hooks still fire
        return f"{path} {_HOOKED}"
    for name, value in recorded.settings.items():
        now = getattr(module, name, None)
        if type(now) is not type(value) or now != value:
            return f"{path or 'model'}.{name} was changed"
    return None
