"""Which rule answers for which torch function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.checks import NARROW
from s2f_kernels.fusion.rules import layers, lfa
from s2f_kernels.fusion.rules.planes import MOVES, RESHAPES, Rearranged
from s2f_kernels.fusion.rules.synchronised import shared_batch_norm
from s2f_kernels.fusion.tape.nodes import Kind, Node, is_a, unrecorded

Rule = Callable[..., Node | None]


def _rearranged(func: Any, x: Any, *args: Any, **kwargs: Any) -> Node | None:
    if not isinstance(x, Node):
        return None
    if func.__name__ != "__getitem__":
        args = tuple(tuple(value) if isinstance(value, list) else value for value in args)
    if (how := Rearranged.of(func, x, args, kwargs)) is None:
        return None
    if x.kind in (Kind.SPECTRUM, Kind.ENERGY, Kind.GAIN):
        return lfa.rearranged(x, how)
    if how.meta is x.meta:
        return x
    if x.kind is Kind.RESIDUALS and (index := how.follow(x, x.meaning.places)) is not None:
        return Node(x.kind, how.call, [x], how.meta, x.meaning._replace(places=index), is_view=True)
    whole = how.move is None and how.meta.ndim > 3 and how.meta.shape[-2:] == x.shape[-2:]
    if x.kind in layers.LAYER_OUTPUTS and whole:
        return Node(Kind.VIEW, how.call, [x], how.meta, is_view=True)
    return None


def _cast(x: Any, dtype: Any = None, *others: Any, **options: Any) -> Node | None:
    if not isinstance(x, Node) or others or options:
        return None
    if dtype is x.dtype or (isinstance(dtype, torch.device) and dtype == x.device):
        return x
    if dtype not in NARROW:
        return None

    def call(value: Tensor) -> Tensor:
        return value.to(dtype)

    with unrecorded():
        meta = torch.empty_like(x.meta, dtype=dtype)
    if is_a(x, Kind.GAIN) and x.meaning.squash:
        return Node(Kind.GAIN, call, [x], meta, x.meaning)
    if x.kind in layers.LAYER_OUTPUTS and dtype == torch.float32:
        return Node(Kind.VIEW, call, [x], meta)
    return None


def _like(name: str, x: Any, other: Any) -> Node | None:
    if name == "type_as":
        return _cast(x, other.dtype)
    return _rearranged(getattr(Tensor, name.removesuffix("_as")), x, tuple(other.shape))


def _relu(input: Any, inplace: bool = False) -> Node | None:
    return layers.relu(input, inplace) or (None if inplace else lfa.squashed(input, "relu"))


def _dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Node | None:
    return input if isinstance(input, Node) and 0 <= p <= 1 and not (training and p) else None


def _spellings(*names: str) -> list[Any]:
    return [
        getattr(home, name)
        for home in (torch, Tensor, F)
        for name in names
        if hasattr(home, name) and callable(getattr(home, name))
    ]


_BY_NAME: dict[tuple[str, ...], Rule] = {
    ("conv2d",): layers.conv2d,
    ("relu",): _relu,
    ("relu_",): partial(layers.relu, inplace=True),
    ("hardtanh",): layers.hardtanh,
    ("hardtanh_",): partial(layers.hardtanh, inplace=True),
    ("relu6",): lambda input, inplace=False: layers.hardtanh(input, 0, 6, inplace),
    ("avg_pool2d",): layers.avg_pool2d,
    ("cat", "concat", "concatenate"): layers.cat,
    ("sub", "subtract", "__sub__"): layers.sub,
    ("abs", "absolute", "__abs__"): lfa.magnitude,
    ("mul", "multiply", "__mul__", "__rmul__"): lfa.mul,
    ("div", "divide", "true_divide", "__truediv__"): lfa.div,
    ("sum",): lfa.total,
    ("mean",): partial(lfa.total, mean=True),
    ("einsum",): lfa.einsum,
    ("sigmoid",): partial(lfa.squashed, name="sigmoid"),
    ("to",): _cast,
    ("float",): partial(_cast, dtype=torch.float32),
    **{(name,): partial(_like, name) for name in ("type_as", "view_as", "reshape_as")},
}

RULES: dict[Any, Rule] = {
    **{func: rule for names, rule in _BY_NAME.items() for func in _spellings(*names)},
    **{func: partial(_rearranged, func) for func in _spellings(*RESHAPES, *MOVES)},
    F.batch_norm: layers.batch_norm,
    shared_batch_norm: layers.batch_norm,
    layers.SRM_CONV: layers.srm_conv,
    lfa.SPECTRAL_ENERGY: lfa.spectral_energy,
    F.dropout: _dropout,
    F.dropout2d: _dropout,
    torch.fft.fft2: lfa.fft2,
    torch.fft.fftn: lfa.fftn,
    torch.fft.fftshift: lfa.fftshift,
}

#: Only these rules can begin with real tensors.
OPENERS = layers.conv2d, layers.srm_conv, lfa.fft2, lfa.fftn
