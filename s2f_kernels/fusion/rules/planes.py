"""Follows whole H×W planes, or single numbers, through reshapes, slices and permutations.

An index is an array that has a tensor's leading axes, and says which plane lies at each place.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from s2f_kernels._torch import is_fake
from s2f_kernels.fusion.tape.nodes import Node, unrecorded

Index = np.ndarray

RESHAPES = ("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
MOVES: dict[str, Callable[..., Index]] = {
    "__getitem__": lambda index, shape, key: index[key],
    "permute": lambda index, shape, *axes, dims=None: index.transpose(*(axes or [dims])),
    "transpose": lambda index, shape, dim0, dim1: index.swapaxes(dim0, dim1),
    "expand": lambda index, shape, *_: np.broadcast_to(index, shape),
    "repeat_interleave": lambda index, shape, repeats, dim: index.repeat(repeats, dim),
}


class Rearranged(NamedTuple):
    """A call that only moves values about."""

    call: Callable[[Tensor], Tensor]
    meta: Tensor
    move: Callable[[Index], Index] | None  # None if the values keep their order

    @classmethod
    def of(cls, func: Any, x: Node, args: Any, kwargs: Any) -> "Rearranged | None":
        if not _is_plain((*args, *kwargs.values())):
            return None

        def call(value: Tensor) -> Tensor:
            return func(value, *args, **kwargs)

        with unrecorded():
            meta, move = call(x.meta), MOVES.get(func.__name__)
        if not meta.numel():
            return None
        return cls(call, meta, move and (lambda index: move(index, meta.shape, *args, **kwargs)))

    def follow(self, x: Node, index: Index) -> Index | None:
        """The result's index, or None if the axes that `index` leaves out do not stay whole."""
        tail = x.shape[index.ndim :]
        leading = self.meta.ndim - len(tail)
        if leading < 0 or self.meta.shape[leading:] != tail:
            return None
        if self.move is None:
            return index.reshape(self.meta.shape[:leading])
        if tail and self.meta.stride()[leading:] != x.stride()[index.ndim :]:
            return None
        spread = np.broadcast_to(index.reshape(index.shape + (1,) * len(tail)), x.shape)
        corner: Any = ..., *[0] * len(tail)
        return np.asarray(self.move(spread))[corner]


def _is_plain(value: Any) -> bool:
    """No tensor or list, which would select values by their position, or could change."""
    if isinstance(value, slice):
        return _is_plain((value.start, value.stop, value.step))
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or value is ... or type(value) in (int, torch.memory_format)


def in_order(shape: Any) -> Index:
    return np.arange(math.prod(shape)).reshape(tuple(shape))


def is_in_order(index: Index, count: int) -> bool:
    return np.array_equal(index.ravel(), np.arange(count))


@functools.cache  # a copy to a GPU waits for it, and a captured graph keeps the address
def _on_device(index: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(index, device=device)


def picked(x: Tensor, index: Index, axis: int = 0) -> Tensor:
    """x's entries along an axis, without a copy if they lie in a row."""
    flat = index.ravel()
    if not is_in_order(flat - flat[0], flat.size):
        make = _on_device.__wrapped__ if is_fake(x) else _on_device
        return x.index_select(axis, make(tuple(flat.tolist()), x.device))
    return x if flat.size == x.shape[axis] else x.narrow(axis, int(flat[0]), flat.size)
