"""What can be told from a model's modules without running it. Quick enough for every call."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from s2fnet.models import fusing
from s2fnet.models.layouts import Layout
from s2fnet.swap.parts import find, parts_of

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


def obstacle(
    model: nn.Module,
    layout: Layout,
    glue: tuple[Glue, ...] = (),
    device: torch.device | None = None,
) -> str | None:
    """Why the fused pass cannot stand in for this model's own, naming the part; or None."""
    found = fusing.obstacle(parts_of(model, layout), device)
    for paths in layout.gates:
        for path in paths:
            if not isinstance(find(model, path), Tensor):
                found = found or f"{path} is missing"
    if not isinstance(find(model, layout.head), nn.Module):
        found = found or f"{layout.head} is missing"
    for recorded in glue:
        found = found or _glue_obstacle(find(model, recorded.path), recorded)
    return found


def _glue_obstacle(module: Any, recorded: Glue) -> str | None:
    path = recorded.path
    if path and type(module) is not recorded.kind:
        return f"{path} was replaced"
    if path and fusing.is_hooked(module):  # the model's own hooks still fire
        return f"{path} {fusing.HOOKED}"
    for name, value in recorded.settings.items():
        now = getattr(module, name, None)
        if type(now) is not type(value) or now != value:
            return f"{path or 'model'}.{name} was changed"
    return None
