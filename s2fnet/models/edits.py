"""Finds where a model is no longer what its config describes, and so what `load` would build."""

from typing import Any

import torch
from torch import nn

from s2f_kernels.nn import FrequencyAttention, SRMConv2d
from s2fnet.models.detector import Detector
from s2fnet.models.eval_mode import eval_twin
from s2fnet.models.fusing import is_hooked
from s2fnet.models.inference import device_of
from s2fnet.models.networks import ReferenceAttention, ReferenceSRMConv2d

_BEHAVIOUR = ("forward", "features", "transform", "_join", "_branches")
_NORMALISATION = ("mean", "std", "rich_descending", "subtracts")
_NO_EFFECT_ON_SCORES = ("training", "inplace", "momentum")
_SAME_IN_EVAL_MODE: dict[type, type] = {
    nn.SyncBatchNorm: nn.BatchNorm2d,
    ReferenceSRMConv2d: SRMConv2d,
    ReferenceAttention: FrequencyAttention,
}


def first_edit(model: Detector, stock: Detector) -> str | None:
    """Describes a difference that could change a score, or returns None. Weights may differ."""
    for name in _BEHAVIOUR:
        if getattr(type(model), name) is not getattr(type(stock), name):
            return f"its class has another {name} than {type(stock).__name__}"
        if name != "forward" and name in vars(model):
            return f"its {name} was replaced"
    for name in _NORMALISATION:
        if getattr(model, name) != getattr(stock, name):
            return f"its {name} was changed"
    for name in (*stock._modules, "high", "low"):  # a branch of LFA that is off is None
        layer = getattr(stock, name, None)
        if found := _layer_edit(name, getattr(model, name, None), layer):
            return found
    if any(map(is_hooked, model.modules())) and _hooks_change_the_result(model):
        return "a hook, or a forward set on an instance, changes its result"
    return None


def _layer_edit(path: str, layer: Any, stock: Any) -> str | None:
    if _kind(layer) is not _kind(stock):
        return f"{path} is a {type(layer).__name__}, not a {_kind(stock).__name__}"
    if stock is None:
        return None
    if len(layer._modules) != len(stock._modules):
        return f"{path} has {len(layer._modules)} layers, not {len(stock._modules)}"
    for name, value in vars(stock).items():
        if name[0] != "_" and name not in _NO_EFFECT_ON_SCORES:
            now = getattr(layer, name)
            if now != value and (name, now) != ("padding", "same"):
                return f"{path}.{name} is {now!r}, not {value!r}"
    pairs = zip(layer._modules.items(), stock.children(), strict=True)
    edits = (_layer_edit(f"{path}.{name}", child, usual) for (name, child), usual in pairs)
    return next(filter(None, edits), None)


def _kind(layer: Any) -> type:
    return _SAME_IN_EVAL_MODE.get(type(layer), type(layer))


def _hooks_change_the_result(model: Detector) -> bool:
    """Most hooks only watch, as a logger's do, and must not stand in the way of a checkpoint."""
    hooked, idle = eval_twin(model), eval_twin(model)
    for module in set(idle.modules()) - set(model.modules()):
        if is_hooked(module):  # it stays hooked, so that both take the same path and round alike
            vars(module).pop("forward", None)
            vars(module).update(_forward_pre_hooks={}, _forward_hooks={-1: lambda *_: None})
    shape, generator = (1, 2, 3, model.size, model.size), torch.Generator().manual_seed(0)
    views = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cpu")
    with torch.no_grad():
        first, second = (twin(views.to(device_of(model))) for twin in (hooked, idle))
    return not isinstance(first, torch.Tensor) or not torch.equal(first, second)
