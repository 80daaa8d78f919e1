"""Recognises LFA's calls in any order that gives the same numbers. Rules are as in layers.py."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from s2f_kernels.checks import NARROW
from s2f_kernels.fusion.rules.layers import LAYER_OUTPUTS
from s2f_kernels.fusion.rules.planes import Index, Rearranged, in_order, is_in_order
from s2f_kernels.fusion.tape.nodes import Kind, NearMiss, Node, blank, is_a
from s2f_kernels.patterns import is_channels_last

Call = Callable[..., Tensor]
SPECTRAL_ENERGY = torch.ops.s2f_kernels.spectral_energy.default


class Factor(NamedTuple):
    """A real tensor that multiplies. `places` says which of its planes or numbers goes where."""

    tensor: Tensor
    places: Index
    shifted: bool = True  # it met the spectrum after fftshift
    absolute: bool = False  # it met the spectrum before abs


class Spectrum(NamedTuple):
    """The axes that `places` leaves out hold the bins, or partial sums of them."""

    source: Any
    places: Index
    scale: float  # on top of norm="ortho"
    shifted: bool = False
    factor: Factor | None = None


class Gain(NamedTuple):
    """`places` counts spans of planes, whose energies have been added up."""

    spectrum: Spectrum
    places: Index
    span: int = 1
    scale: float = 1.0
    factor: Factor | None = None
    squash: str = ""  # "sigmoid" or "relu", once it has been applied


def fft2(input: Any, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Node | None:
    if s is not None or input.ndim < 3 or not _are_last_two(dim, input):
        return None
    if input.dtype != torch.float32 and not (
        input.dtype in NARROW and input.device.type == "cpu" and torch.is_autocast_enabled("cpu")
    ):
        return None
    scale = (
        input.shape[-2:].numel() ** {None: 0.5, "backward": 0.5, "ortho": 0, "forward": -0.5}[norm]
    )
    spectrum = Spectrum(input, in_order(input.shape[:-2]), scale)
    meta = blank(input.shape, torch.complex64)
    return Node(Kind.SPECTRUM, lambda x: torch.fft.fft2(x, norm=norm), [input], meta, spectrum)


def fftn(input: Any, s: Any = None, dim: Any = None, norm: str | None = None) -> Node | None:
    return fft2(input, s, dim, norm)


def _are_last_two(dim: Any, x: Any) -> bool:
    return dim is not None and sorted(d - x.ndim if d >= 0 else d for d in dim) == [-2, -1]


def _has_bins(x: Any) -> bool:
    return (
        is_a(x, Kind.SPECTRUM) and x.shape[x.meaning.places.ndim :] == x.meaning.source.shape[-2:]
    )


def fftshift(input: Any, dim: Any = None) -> Node | None:
    if not _has_bins(input) or input.meaning.shifted:
        return None
    if not _are_last_two(dim, input):
        raise NearMiss("fftshift shifts other axes than the last two")
    meaning = input.meaning._replace(shifted=True)
    return Node(
        Kind.SPECTRUM, lambda x: torch.fft.fftshift(x, (-2, -1)), [input], input.meta, meaning
    )


def magnitude(input: Any) -> Node | None:
    if not is_a(input, Kind.SPECTRUM) or not input.dtype.is_complex:
        return None
    meaning = input.meaning._replace(scale=abs(input.meaning.scale))
    return Node(Kind.SPECTRUM, torch.abs, [input], blank(input.shape, torch.float32), meaning)


def _is_open_gain(x: Any) -> bool:
    return is_a(x, Kind.ENERGY, Kind.GAIN) and not x.meaning.squash


def _followed_by(x: Node, call: Call, meta: Tensor, *others: Tensor, **changes: Any) -> Node:
    kind = Kind.GAIN if x.kind is Kind.ENERGY else x.kind
    return Node(kind, call, [x, *others], meta, x.meaning._replace(**changes))


def _scaled(x: Any, by: float, call: Call) -> Node | None:
    if not (is_a(x, Kind.SPECTRUM) or _is_open_gain(x)) or not 1e-20 < abs(by) < 1e20:
        return None
    return _followed_by(x, call, blank(x.shape, x.dtype), scale=x.meaning.scale * by)


def div(input: Any, other: Any) -> Node | None:
    if type(other) not in (int, float) or not other:
        return None
    return _scaled(input, 1 / other, lambda x: x / other)


def mul(input: Any, other: Any) -> Node | None:
    if type(other) in (int, float):
        return _scaled(input, other, lambda x: x * other)
    for x, y in ((input, other), (other, input)):
        if is_a(x, *LAYER_OUTPUTS) and is_a(y, Kind.GAIN):
            return _gated(x, y, x is input)
        if isinstance(x, Node) and isinstance(y, Tensor) and (factor := _factor(x, y)):
            return _followed_by(x, torch.mul, blank(x.shape, x.dtype), y, factor=factor)
    return None


def _factor(x: Node, tensor: Tensor) -> Factor | None:
    if not (_has_bins(x) or _is_open_gain(x)) or tensor.dtype not in NARROW:
        return None
    if x.meaning.factor is not None or np.broadcast_shapes(x.shape, tensor.shape) != x.shape:
        return None
    if x.kind is not Kind.SPECTRUM:
        return Factor(tensor, np.broadcast_to(in_order(tensor.shape), x.shape))
    if tensor.shape[-2:] != x.shape[-2:]:
        raise NearMiss("the spectrum's mask does not have a weight for each bin")
    index = np.broadcast_to(in_order(tensor.shape[:-2]), x.shape[:-2])
    return Factor(tensor, index, x.meaning.shifted, x.dtype.is_complex)


def _gated(x: Node, gain: Node, x_is_first: bool) -> Node | None:
    if (
        x.ndim < 4
        or gain.shape != (*gain.shape[:-2], 1, 1)
        or np.broadcast_shapes(x.shape, gain.shape) != x.shape
    ):
        return None
    last = x.ndim == 4 and is_channels_last(x)
    meta = blank(x.shape, x.dtype if x.dtype == gain.dtype else torch.float32, last)
    if meta.stride() != x.stride() or (
        last and not x_is_first
    ):  # the first factor sets the strides
        return None
    return Node(Kind.GATED, torch.mul, [x, gain], meta)


def total(input: Any, dim: Any = None, keepdim: bool = False, *, mean: bool = False) -> Node | None:
    if dim is None or not (is_a(input, Kind.SPECTRUM) or _is_open_gain(input)):
        return None
    listed = tuple(dim) if isinstance(dim, (tuple, list)) else (dim,)
    axes = {range(input.ndim)[axis] for axis in listed}
    if not axes or len(axes) != len(listed):
        return None

    def call(x: Tensor) -> Tensor:
        return (torch.mean if mean else torch.sum)(x, listed, keepdim)

    by = 1 / math.prod(input.shape[axis] for axis in axes) if mean else 1.0
    return _summed(input, input.meaning, axes, keepdim, by, call, [input])


def _summed(
    x: Node, meaning: Any, axes: set[int], keepdim: bool, by: float, call: Call, inputs: list[Any]
) -> Node | None:
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes]
    meta, leading, kind = blank(shape, x.dtype), meaning.places.ndim, Kind.GAIN
    meaning = meaning._replace(scale=meaning.scale * by)
    if x.dtype != torch.float32:
        return None
    if x.kind is Kind.SPECTRUM:
        if not axes >= {i for i in range(leading, x.ndim) if x.shape[i] > 1}:
            return Node(x.kind, call, inputs, meta, meaning) if min(axes) >= leading else None
        kind = Kind.ENERGY
        meaning = Gain(meaning, in_order(meaning.places.shape), scale=meaning.scale)
    planes = [i in axes for i in range(leading) if x.shape[i] > 1]
    count = meaning.spectrum.places.size // meaning.span
    if (
        planes != sorted(planes)
        or meaning.factor is not None
        or not is_in_order(meaning.places, count)
    ):
        return None
    span = meaning.span * count // meta.numel()
    return Node(kind, call, inputs, meta, meaning._replace(places=in_order(shape), span=span))


def einsum(equation: str, *operands: Any) -> Node | None:
    """The mask and the sum in one call, as in "bgchw,ghw->bgc"."""
    if len(operands) != 2 or "->" not in equation:
        return None
    terms, result = equation.replace(" ", "").split("->")
    pairs = sorted(
        zip(terms.split(","), operands, strict=True), key=lambda p: isinstance(p[1], Tensor)
    )
    (axes, x), (mask_axes, mask) = pairs
    if (
        not _has_bins(x)
        or not isinstance(mask, Tensor)
        or mask.dtype != x.dtype
        or x.modes.autocast
    ):
        return None
    in_sequence = all("".join(a for a in axes if a in some) == some for some in (mask_axes, result))
    if not in_sequence or not axes.isalpha() or len(set(axes)) != x.ndim or len(axes) != x.ndim:
        return None
    key = tuple(slice(None) if axis in mask_axes else None for axis in axes)
    if len(mask_axes) != mask.ndim or not (factor := _factor(x, mask[key])):
        return None

    def call(x: Tensor, mask: Tensor) -> Tensor:
        return torch.einsum(f"{axes},{mask_axes}->{result}", x, mask)

    summed = {i for i, axis in enumerate(axes) if axis not in result}
    return _summed(x, x.meaning._replace(factor=factor), summed, False, 1.0, call, [x, mask])


def spectral_energy(x: Any, weights: Any) -> Node | None:
    """Our own operator, so that it can become part of a gain."""
    if not is_a(x, *LAYER_OUTPUTS) or isinstance(weights, Node):
        return None
    places = in_order(x.shape[:2])
    groups = places % x.shape[1] // (x.shape[1] // len(weights))
    gain = Gain(Spectrum(x, places, 1.0, True, Factor(weights, groups)), places)
    return Node(
        Kind.ENERGY, SPECTRAL_ENERGY, [x, weights], blank(places.shape, torch.float32), gain
    )


def squashed(input: Any, name: str) -> Node | None:
    if not _is_open_gain(input):
        return None
    return _followed_by(input, getattr(torch, name), blank(input.shape, input.dtype), squash=name)


def rearranged(x: Node, how: Rearranged) -> Node | None:
    """A spectrum or a gain with its planes moved, or with the bins of each in one row."""
    meaning = x.meaning

    def follow(index: Index) -> Index | None:
        flattened = (
            _has_bins(x)
            and how.move is None
            and how.meta.shape == (*x.shape[:-2], x.shape[-2:].numel())
        )
        return index if flattened else how.follow(x, index)

    if (index := follow(meaning.places)) is None:
        return None
    factor = meaning.factor and meaning.factor._replace(places=follow(meaning.factor.places))
    node = _followed_by(x, how.call, how.meta, places=index, factor=factor)
    node.is_view = True
    return node
