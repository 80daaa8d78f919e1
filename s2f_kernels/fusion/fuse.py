"""`fuse`: gives a model a subclass of its own class, which watches the model's own forward.

A class, unlike a function stored on the instance, follows the model into deep copies and
DataParallel's replicas, and leaves its modules, parameters and keys as they are.
"""

import copyreg
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from s2f_kernels.fusion.boundaries import needs_no_tape
from s2f_kernels.fusion.graphs import compiled, tensors_of
from s2f_kernels.fusion.watching import Experience, warn_of_no_match, watched
from s2f_kernels.modules import unwrapped
from s2fnet.models.detector import Detector
from s2fnet.models.layouts import layout_of
from s2fnet.models.pixels import Normalising, views_among
from s2fnet.models.unfused import WITH_KERNELS
from s2fnet.runtime.forks import protect_forked_children


def fuse[Model: nn.Module](model: Model) -> Model:
    """Makes a model run whatever we recognise in it on our kernels, in place, and returns it.

    The model's own forward still decides the result, on every call. `model` may be a wrapper.
    """
    check_model(model)
    protect_forked_children()
    detectors = [module for module in model.modules() if isinstance(module, Detector)]
    for detector in detectors:
        detector.fused = True
        for module in detector.modules():
            module.__class__ = WITH_KERNELS.get(type(module), type(module))
    entries = _entries(model) + [module for module in model.modules() if layout_of(module)]
    for module in entries:
        _experience_of(module)  # now, so that DataParallel's replicas share it
        if not isinstance(module, _Fused):
            own: Any = type(module)
            module.__class__ = _fused_class(own)
            if "forward" in vars(module):
                module.forward = module.forward
    if detectors or not (entries and _has_images(model)):  # no call need tell whether to warn
        if not detectors and all(_experience_of(module).may_warn for module in entries):
            warn_of_no_match(model)
        for module in entries:
            _experience_of(module).may_warn = False
    return model


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _entries(module: nn.Module) -> list[Any]:
    """The modules whose forward a program calls."""
    wraps = unwrapped(module) is not module
    own = [] if wraps or type(module).forward is nn.Module.forward else [module]
    if own and not hasattr(module, "training_step"):  # Lightning's, which may call its children
        return own
    children = [child for child in module.children() if _has_images(child)]
    return own + [entry for child in children for entry in _entries(child)]


def _has_images(module: nn.Module) -> bool:
    """Whether it holds anything like a conv's weight or a mask."""
    return any(nn.parameter.is_lazy(x) or x.ndim > 2 for x in tensors_of(module))


def with_pixels(model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    views = views_among((*args, *kwargs.values()))
    if not views or (layout := layout_of(model)) is None:
        return forward(*args, **kwargs)
    with Normalising(views, layout, model.get_submodule(layout.srm).weight.dtype):  # type: ignore[arg-type]
        return forward(*args, **kwargs)


def _experience_of(model: nn.Module) -> Experience:
    return vars(model).get("_s2f_experience") or vars(model).setdefault(
        "_s2f_experience", Experience()
    )


def _call(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def call() -> Any:
        return with_pixels(model, forward, args, kwargs)

    def eager() -> Any:
        return watched(model, _experience_of(model), call, (args, kwargs))

    if needs_no_tape(model):
        return call()
    return compiled(model, call, eager) if torch.compiler.is_dynamo_compiling() else eager()


class _Fused(nn.Module):
    _s2f_own_class: type[nn.Module]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" and getattr(value, "func", None) is not _call:  # it would hide ours
            value = functools.partial(_call, self, value)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # pickle finds classes by name, and ours has none. It can find the model's own.
        reduced: Any = super().__reduce_ex__(2)
        make, arguments, *rest = reduced
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new_fused, (self._s2f_own_class,), *rest
        return make, arguments, *rest

    def __getstate__(self) -> Any:
        state = super().__getstate__()
        if isinstance(state, dict):
            return {name: value for name, value in state.items() if name != "_s2f_experience"}
        return state

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        vars(self).pop("_s2f_glue", None)  # from the first release


@functools.cache
def _fused_class(own: Any) -> type[_Fused]:
    # `save` takes another forward on one of our own models for an edit.
    name = "_call_impl" if issubclass(own, Detector) else "forward"

    @functools.wraps(getattr(own, name), assigned=("__doc__",))
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(self, getattr(super(fused, self), name), *args, **kwargs)

    members = {"_s2f_own_class": own, name: forward}
    fused: Any = type(own)(f"Fused{own.__name__}", (_Fused, own), members)
    return fused


def _new_fused(own: Any, _layout_name: str = "") -> _Fused:
    """Pickles of fused models name this function, the first release's with a layout's name."""
    return object.__new__(_fused_class(own))
