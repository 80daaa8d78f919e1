"""`fuse`: gives a model a subclass of its own class, whose forward runs on the fused kernels.

A class, unlike a function stored on the instance, follows the model into deep copies and
DataParallel's replicas, and leaves its modules, parameters and keys as they are.
"""

import functools
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from s2f_kernels.checks import PIXELS, check_tensor
from s2f_kernels.reference import normalise
from s2fnet.models.detector import Detector
from s2fnet.models.fusing import NO_KERNELS
from s2fnet.models.layouts import LAYOUTS, Layout, is_standard_bank, layout_of
from s2fnet.runtime.forks import protect_forked_children
from s2fnet.swap.checks import FuseError, Glue, obstacle
from s2fnet.swap.parts import find, fused_forward, normalisation
from s2fnet.swap.probe import probe

Model = TypeVar("Model", bound=nn.Module)

_ADVICE = "The model is unchanged. To speed up its parts one by one, see s2f_kernels.nn."


def fuse(model: Model) -> Model:
    """Swaps our kernels into the authors' S²F-Net or PatchCraft, in place, and returns the model.

    `model` may be a wrapper that holds one or more of them. Each is probed first: if any would
    compute something else, FuseError names the part, and none is changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    protect_forked_children()
    layouts = {module: layout_of(module) for module in model.modules()}
    targets = {module: layout for module, layout in layouts.items() if layout is not None}
    if not targets and not any(isinstance(m, Detector) and m.fused for m in layouts):
        stems = " or ".join(f"{layout.stems[0]} ({layout.name})" for layout in LAYOUTS)
        raise FuseError(
            f"cannot fuse {type(model).__name__}: no module in it has a child {stems}. "
            f"Our own models are fused by fused=True. {_ADVICE}"
        )
    approved = {}
    for module, layout in targets.items():
        try:
            approved[module] = _approve(module, layout)
        except FuseError as error:
            message = f"cannot fuse {type(module).__name__}: {error}. {_ADVICE}"
            raise FuseError(message) from error.__cause__
    for module, glue in approved.items():
        module.__class__ = _fused_class(_own_class(module), targets[module].name)
        vars(module)["_s2f_glue"] = glue
    return model


def _approve(model: nn.Module, layout: Layout) -> tuple[Glue, ...]:
    if found := obstacle(model, layout):
        raise FuseError(found)
    bank = find(model, layout.bank_key)
    if bank.is_meta:
        raise FuseError("it is on the meta device, so its SRM bank has no values yet")
    if not is_standard_bank(bank):
        raise FuseError(f"{layout.bank_key} is not the standard SRM bank")
    if (
        isinstance(model, _Fused)
        and model._s2f_glue
        and not obstacle(model, layout, model._s2f_glue)
    ):
        return model._s2f_glue
    if "forward" in vars(model):
        raise FuseError("its forward is set on the instance, and would hide ours: fuse it first")
    called = probe(model, layout, _own_class(model).forward)
    glue = tuple(Glue.of(model, path) for path in ("", *sorted(called)))
    if found := obstacle(model, layout, glue):
        raise FuseError(found)
    return glue


class _Fused(nn.Module):
    _s2f_own_class: type[nn.Module]
    _s2f_layout: Layout
    _s2f_glue: tuple[Glue, ...] = ()  # empty in an instance that was never probed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layout, arguments = self._s2f_layout, [*args, *kwargs.values()]
        if not self._s2f_glue:
            found: str | None = "this instance was not passed to s2fnet.fuse"
        elif len(arguments) != 1:
            found = "the fused pass takes the views and no other argument"
        else:
            found = obstacle(self, layout, self._s2f_glue, getattr(arguments[0], "device", None))
        if found is None:
            check_tensor("views", arguments[0], ("B", 2, 3, "H", "W"), PIXELS)
            torch._assert_async(
                is_standard_bank(find(self, layout.bank_key)),
                "the SRM bank was changed after s2fnet.fuse, and the fused kernels would ignore it",
            )
            return fused_forward(self, layout, arguments[0])
        if found != NO_KERNELS and not torch.compiler.is_compiling():
            warnings.warn(f"running the model's own, slower forward: {found}", stacklevel=2)
        args = tuple(_as_floating(self, layout, value) for value in args)
        kwargs = {name: _as_floating(self, layout, value) for name, value in kwargs.items()}
        return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle finds classes by name, and ours has none. It can find the model's own.
        return _new_fused, (self._s2f_own_class, self._s2f_layout.name), self.__getstate__()


def _as_floating(model: nn.Module, layout: Layout, value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype != torch.uint8 or value.ndim != 5:
        return value
    dtype = getattr(find(model, layout.bank_key), "dtype", torch.float32)
    return normalise(value, *normalisation(layout, value), dtype)


def _own_class(model: nn.Module) -> Any:
    return model._s2f_own_class if isinstance(model, _Fused) else type(model)


@functools.cache
def _fused_class(own: type[nn.Module], layout_name: str) -> type[_Fused]:
    layout = next(layout for layout in LAYOUTS if layout.name == layout_name)
    members = {"_s2f_own_class": own, "_s2f_layout": layout}
    return type(f"Fused{own.__name__}", (_Fused, own), members)


def _new_fused(own: Any, layout_name: str) -> _Fused:
    """Pickles of fused models name this function: it must stay here."""
    return object.__new__(_fused_class(own, layout_name))
