"""Finds where a model's network differs from the one that it was built or calibrated as."""

from typing import Any, NamedTuple

import torch
from torch import nn

from s2f_kernels._torch import CHILDREN, drop_forward_hooks, hooks_of
from s2f_kernels.fusion.fuse import own_class
from s2f_kernels.modules import out_of_compile
from s2f_kernels.nn import ConvStack
from s2f_kernels.patterns import is_hooked
from s2fnet.models.eval_mode import eval_twin
from s2fnet.models.inference import device_of
from s2fnet.models.unfused import WITH_KERNELS

_BEHAVIOUR = ("forward", "features", "transform", "_branches")
_NORMALISATION = ("mean", "std", "rich_descending", "subtracts")
_NO_EFFECT_ON_SCORES = ("training", "inplace", "momentum")
_PLAIN = bool, int, float, str, type(None)
_SAME_IN_EVAL_MODE: dict[type, type] = {
    nn.SyncBatchNorm: nn.BatchNorm2d,
    ConvStack: nn.Sequential,
    **WITH_KERNELS,
}


class _Layer(NamedTuple):
    kind: type
    settings: dict[str, Any]
    layers: dict[str, "_Layer"]


class Outline(NamedTuple):
    """All that decides a detector's scores, besides its config and its weights."""

    kind: type
    replaced: dict[str, int]  # methods that are set on the instance
    normalisation: dict[str, Any]
    layers: dict[str, _Layer]
    hooks: list[int]  # their numbers, unless they only watch


def outline_of(model: Any) -> Outline:
    return _without_hooks(model)._replace(hooks=_acting_hooks(model))


def _without_hooks(model: Any) -> Outline:
    parts = [*vars(model)[CHILDREN], "high", "low"]  # a branch of LFA that is off is None
    return Outline(
        own_class(model),
        {name: id(vars(model)[name]) for name in _BEHAVIOUR[1:] if name in vars(model)},
        {name: getattr(model, name) for name in _NORMALISATION},
        {name: _layer(getattr(model, name, None)) for name in parts},
        [],
    )


def first_edit(model: Any, before: Outline) -> str | None:
    """Describes a difference that could change a score, or returns None. Weights may differ."""
    now = _without_hooks(model)
    for name in _BEHAVIOUR:
        if getattr(now.kind, name) is not getattr(before.kind, name):
            return f"its class has another {name} than {before.kind.__name__}"
        if now.replaced.get(name) != before.replaced.get(name):
            return f"its {name} was replaced"
    for name, value in before.normalisation.items():
        if now.normalisation[name] != value:
            return f"its {name} was changed"
    for name, layer in before.layers.items():
        if found := _layer_edit(name, now.layers.get(name, _layer(None)), layer):
            return found
    if _acting_hooks(model) != before.hooks:  # last, since it runs the model
        return "a hook, or a forward set on an instance, changes its result"
    return None


def _layer(layer: Any) -> _Layer:
    layer = out_of_compile(layer) if isinstance(layer, nn.Module) else layer
    kind = _SAME_IN_EVAL_MODE.get(own := own_class(layer), own)
    if not isinstance(layer, nn.Module):
        return _Layer(kind, {}, {})
    settings = {
        name: value
        for name, value in vars(layer).items()
        if name[0] != "_" and name not in _NO_EFFECT_ON_SCORES and _is_plain(value)
    }
    if settings.get("padding") == "same" and settings.get("kernel_size") == (3, 3):
        settings["padding"] = settings.get("dilation")
    children = {name: _layer(child) for name, child in vars(layer)[CHILDREN].items()}
    return _Layer(kind, settings, children)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _layer_edit(path: str, layer: _Layer, before: _Layer) -> str | None:
    if layer.kind is not before.kind:
        return f"{path} is a {layer.kind.__name__}, not a {before.kind.__name__}"
    if len(layer.layers) != len(before.layers):
        return f"{path} has {len(layer.layers)} layers, not {len(before.layers)}"
    for name, value in before.settings.items():
        if (now := layer.settings.get(name)) != value:
            return f"{path}.{name} is {now!r}, not {value!r}"
    pairs = zip(layer.layers.items(), before.layers.values(), strict=True)
    edits = (_layer_edit(f"{path}.{name}", child, usual) for (name, child), usual in pairs)
    return next(filter(None, edits), None)


def _acting_hooks(model: nn.Module) -> list[int]:
    hooked = [*filter(is_hooked, model.modules())]
    if not (hooked and _hooks_change_the_result(model)):
        return []
    numbers = []
    for part in hooked:
        before, after, *_ = hooks_of(part)
        numbers += [*before, *after, id(vars(part).get("forward"))]
    return numbers


def _hooks_change_the_result(model: Any) -> bool:
    """Most hooks only watch, as a logger's do, and are no edit."""
    hooked, idle = eval_twin(model), eval_twin(model)
    for module in filter(is_hooked, idle.modules()):
        vars(module).pop("forward", None)
        drop_forward_hooks(module)
        module.register_forward_hook(lambda *_: None)  # so that both take one path, and round alike
    shape, generator = (1, 2, 3, model.size, model.size), torch.Generator().manual_seed(0)
    views = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cpu")
    with torch.no_grad():
        first, second = (twin(views.to(device_of(model))) for twin in (hooked, idle))
    return not isinstance(first, torch.Tensor) or not torch.equal(first, second)
