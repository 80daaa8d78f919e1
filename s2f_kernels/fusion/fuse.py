"""`fuse`: gives a model a subclass of its own class, which watches the model's own forward.

A class, unlike a function stored on the instance, follows the model into deep copies and
DataParallel's replicas, and leaves its modules, parameters and keys as they are.
"""

import copyreg
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from s2f_kernels.fused import SelfFusing
from s2f_kernels.fusion.boundaries import needs_no_tape
from s2f_kernels.fusion.graphs import compiled, tensors_of
from s2f_kernels.fusion.subclass import quietly, unnoticed
from s2f_kernels.fusion.watching import Experience, warn_of_no_match, watched
from s2f_kernels.modules import unwrapped

#: Makes the call in a model's place. It is given the model, its forward, `args` and `kwargs`.
Adapter = Callable[[Any, Callable[..., Any], Any, Any], Any]
#: Which adapter a module needs, if any.
Adapters = Callable[[nn.Module], Adapter | None]

_EXPERIENCE = "_s2f_experience"


def fuse[Model: nn.Module](model: Model) -> Model:
    """Makes a model run whatever we recognise in it on our kernels, in place, and returns it.

    The model's own forward still decides the result, on every call. `model` may be a wrapper.
    """
    return fuse_with(model, lambda _: None)


def fuse_with[Model: nn.Module](model: Model, adapters: Adapters) -> Model:
    check_model(model)
    entries = _entries(model) + adapt(model, adapters)
    for module in entries:
        _watch(module, None)
    matches = any(isinstance(module, SelfFusing) for module in model.modules())
    if matches or not (entries and _has_images(model)):  # no call need tell whether to warn
        if not matches and all(_experience_of(module).may_warn for module in entries):
            warn_of_no_match(model)
        for module in entries:
            _experience_of(module).may_warn = False
    return model


def adapt(model: nn.Module, adapters: Adapters) -> list[nn.Module]:
    """Gives each module the adapter that it needs, and returns those that got one."""
    adapted = [module for module in model.modules() if adapters(module)]
    for module in adapted:
        _watch(module, adapters(module))
    return adapted


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def own_class(model: Any) -> type:
    """The class that it had before `fuse`."""
    return getattr(type(model), "_s2f_own_class", type(model))


def new_fused(own: type, adapter: Adapter | None = None) -> Any:
    """Stored pickles name this function, so its path and its arguments must stay as they are."""
    return object.__new__(_fused_class(own, adapter))


def _entries(module: nn.Module) -> list[nn.Module]:
    """The modules whose forward a program calls."""
    wraps = unwrapped(module) is not module
    is_lazy = getattr(module, "cls_to_become", None)  # its first call would undo our class
    own = [] if wraps or is_lazy or type(module).forward is nn.Module.forward else [module]
    if own and not hasattr(module, "training_step"):  # Lightning's, which may call its children
        return own
    children = [child for child in module.children() if _has_images(child)]
    return own + [entry for child in children for entry in _entries(child)]


def _has_images(module: nn.Module) -> bool:
    """Whether it holds anything like a conv's weight or a mask."""
    return any(nn.parameter.is_lazy(x) or x.ndim > 2 for x in tensors_of(module))


def _watch(module: Any, adapter: Adapter | None) -> None:
    _experience_of(module)  # now, so that DataParallel's replicas share it
    if own_class(module) is type(module) or (adapter and not module._s2f_adapter):
        module.__class__ = _fused_class(own_class(module), adapter)
        if "forward" in vars(module):
            module.forward = module.forward


def _experience_of(model: nn.Module) -> Experience:
    return vars(model).get(_EXPERIENCE) or vars(model).setdefault(_EXPERIENCE, Experience())


def _call(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def call() -> Any:
        adapter = model._s2f_adapter
        return adapter(model, forward, args, kwargs) if adapter else forward(*args, **kwargs)

    def eager() -> Any:
        return watched(model, _experience_of(model), call, (args, kwargs))

    if needs_no_tape(model):
        return call()
    return compiled(model, call, eager) if torch.compiler.is_dynamo_compiling() else eager()


def _watching(model: Any, forward: Any) -> Any:
    """For a forward on the instance. A method stays one, since Accelerate wraps its function."""
    if not (isinstance(forward, MethodType) and forward.__self__ is model):
        is_ours = getattr(forward, "func", None) is _call
        return forward if is_ours else functools.partial(_call, model, forward)
    function: Any = forward.__func__

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(self, functools.partial(function, self), *args, **kwargs)

    is_ours = getattr(function, "__code__", None) is method.__code__
    return forward if is_ours else MethodType(functools.update_wrapper(method, function), model)


@functools.cache
def _fused_class(own: Any, adapter: Adapter | None) -> Any:
    class Fused(own, metaclass=quietly):  # type: ignore[metaclass]
        _s2f_own_class, _s2f_adapter = own, adapter and staticmethod(adapter)

        @functools.wraps(own.forward, assigned=("__doc__",))
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return _call(self, super().forward, *args, **kwargs)

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, _watching(self, value) if name == "forward" else value)

        def __reduce_ex__(self, protocol: Any) -> Any:
            # pickle finds classes by name, and that leads to the model's own.
            make, arguments, *rest = super().__reduce_ex__(2)
            if make is copyreg.__newobj__:  # type: ignore[attr-defined]
                return new_fused, (own, adapter), *rest
            return make, arguments, *rest

        def __getstate__(self) -> Any:
            state = super().__getstate__()
            return _without_ours(state) if isinstance(state, dict) else state

        def __setstate__(self, state: Any) -> None:
            super().__setstate__(state)
            if "forward" in vars(self):
                self.__setattr__("forward", vars(self)["forward"])

    return unnoticed(Fused)


def _without_ours(state: dict[str, Any]) -> dict[str, Any]:
    """Or the names of our helpers would become part of a stored format."""
    if getattr(state.get("forward"), "func", None) is _call:
        state = state | {"forward": state["forward"].args[1]}
    return {name: value for name, value in state.items() if name != _EXPERIENCE}
