"""Normalises uint8 views at the moment when a public model's own forward would fail on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from s2f_kernels._torch import constant_under_compile
from s2f_kernels.fusion.tape.effects import is_in_place
from s2f_kernels.fusion.tape.lazy import replaced, tensors_in
from s2f_kernels.reference import normalise
from s2fnet.models.detector import normalisation_of
from s2fnet.models.layouts import layout_of


class _Made(NamedTuple):
    """A uint8 tensor, and the call that made it from the views."""

    pixels: Tensor
    func: Any = None
    args: Any = ()
    kwargs: Any = None
    place: int = 0  # among that call's results


def with_pixels(model: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Stored pickles of fused public models name this function, so its path must stay."""
    views = [x for x in (*args, *kwargs.values()) if _are_views(x)]
    if not views or (layout := layout_of(model)) is None:
        return forward(*args, **kwargs)
    srm = model.get_submodule(layout.bank_key.removesuffix(".weight"))
    with _Normalising(views, *normalisation_of(layout.ours, views[0]), srm.weight.dtype):
        return forward(*args, **kwargs)


def _are_views(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.uint8 and x.ndim == 5 and x.shape[2] == 3


class _Normalising(TorchFunctionMode):
    """The forward runs once, on the views as they came, and this notes how it cuts them up.

    If a call then fails on a part, that part and all later ones are cut from normalised views.
    A forward that has computed something from the bytes knows of them, and keeps its error.
    """

    def __init__(self, views: list[Tensor], *normalisation: Any) -> None:
        super().__init__()
        self.made, self.normalisation = [_Made(x) for x in views], normalisation
        self.floating: dict[int, Any] = {}
        self.has_failed = self.knows_bytes = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, func = kwargs or {}, _unflatten if func is Tensor.unflatten else func
        if self.knows_bytes or all(self._find(x) is None for x in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        if not self.has_failed and not _is_floating_conv(func, args):
            try:
                return self._noted(func, args, kwargs)
            except RuntimeError:
                pass  # if the bytes are not to blame, it fails again
        self.has_failed = True
        return self._on_floating(func, args, kwargs)

    def _noted(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        self.knows_bytes = func is Tensor.__setitem__
        for place, x in enumerate(tensors_in([result])):
            if x.dtype != torch.uint8:
                self.knows_bytes = self.knows_bytes or not _ignores_values(_name_of(func))
            elif self._find(x) is not None:
                self.knows_bytes = self.knows_bytes or is_in_place(_name_of(func))
            else:
                self.made.append(_Made(x, func, args, kwargs, place))
        return result

    def _find(self, x: Tensor) -> int | None:
        for number, made in enumerate(self.made):
            if made.pixels is x:
                return number
        return None

    def _on_floating(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = replaced((args, kwargs), self._floating, Tensor)
        return func(*args, **kwargs)

    def _floating(self, x: Tensor) -> Tensor:
        if (number := self._find(x)) is None:
            return x
        if number not in self.floating:
            _, func, args, kwargs, place = self.made[number]
            if func is None:
                self.floating[number] = normalise(x, *self.normalisation)
            else:
                self.floating[number] = tensors_in([self._on_floating(func, args, kwargs)])[place]
        return self.floating[number]


def _unflatten(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Before torch 2.14, Dynamo can follow this one only as a method."""
    return x.unflatten(*args, **kwargs)


@constant_under_compile
def _name_of(func: Any) -> str:
    return getattr(func, "__name__", "")


def _ignores_values(name: str) -> bool:
    return name.startswith("new_") or name.endswith("_like")


def _is_floating_conv(func: Any, args: Any) -> bool:
    """The usual failure, known beforehand, since torch.compile cannot try a call."""
    return func is torch.conv2d and len(args) > 1 and args[1].is_floating_point()
