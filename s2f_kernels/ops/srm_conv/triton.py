"""Launches the stem, which is SRM and the 3×3 conv after it, as one 7×7 filter (see fold.py).

triton_taps.py packs the pixels and folds the weights, triton_kernels.py multiplies them, and
triton_input.py has the input's gradient. Each says what its programs own. This file chooses the
number formats, and deals out the tiles: every program gets the same *share* of one class's.
"""

import functools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.operands import OutputGradient
from s2f_kernels.ops.samples import Sampler
from s2f_kernels.ops.srm.reference import WEIGHT
from s2f_kernels.ops.srm_conv import op, tunings
from s2f_kernels.ops.srm_conv.triton_input import grad_input as grad_input
from s2f_kernels.ops.srm_conv.triton_kernels import (
    stem_add_shares_kernel,
    stem_grad_taps_kernel,
    stem_kernel,
)
from s2f_kernels.ops.srm_conv.triton_taps import stem_prepare_kernel, stem_unfold_kernel
from s2f_kernels.ops.tiles import (
    NO_SPILLS,
    blocks,
    card,
    empty_moments,
    gradient_arguments,
    launch,
    padded,
    precision_of,
)
from s2f_kernels.ops.tuning import Launch, Trial, Tuning, Work, chosen

_PACKED_TILE = 32, 32  # rows and columns of a program: a row is a warp's width
_BYTE_UNIT = 2**-6  # about one over a deviation, so that taps are about as large as the weights
_CLASSES = 9
_LARGEST_SHARE = 128  # tiles in one float32 sum on the tensor cores, which round towards zero
_ADDED = 512  # entries of the taps' gradient that one program adds up


class _Arithmetic(NamedTuple):
    span: int  # the side of the square of pixels that share a window
    packed: torch.dtype
    factors: torch.dtype
    parts: int
    precision: str


def _arithmetic(x: Tensor, mean: Sequence[float], dtype: torch.dtype, forward: bool) -> _Arithmetic:
    precision = precision_of(dtype)
    if x.dtype != torch.uint8 or x.shape[1] > 3 or not all(0 <= m <= 255 for m in mean):
        return _Arithmetic(1, torch.float32, dtype, 1, precision)
    if forward and precision != "exact":  # as fine as TF32, and wide enough for weights
        return _Arithmetic(2, torch.float16, torch.float16, 1, "half")
    parts = 1 if dtype == torch.bfloat16 else 3 if precision == "exact" else 2  # 8 bits each
    return _Arithmetic(2, torch.bfloat16, torch.bfloat16, parts, "half")


def _form(
    x: Tensor, mean: Sequence[float], std: Sequence[float], weight: Tensor, span: int
) -> tuple[Any, ...]:
    unit = _BYTE_UNIT if span == 2 else 1.0
    offsets = tuple(float(round(m) if span == 2 else m) for m in mean)
    remainders = tuple((offset - m) * unit for offset, m in zip(offsets, mean, strict=True))
    scales = tuple(1 / (unit * s) for s in std or [1.0] * (x.shape[1] if span == 2 else 0))
    return x.shape[1], weight.shape[0], span, offsets, remainders, scales, weight.stride(), unit


@functools.cache
def _host_bank(pinned: bool) -> Tensor:
    taps = WEIGHT.flatten(1)
    bank = torch.cat([taps, taps.double().sum(1, keepdim=True).float()], dim=1)
    return bank.pin_memory() if pinned else bank


def _bank(x: Tensor) -> Tensor:
    """[30,26]: each filter's taps, and their sum."""
    # Copied on every call: a tensor kept on the GPU could land in a CUDA graph's private pool.
    return _host_bank(x.is_cuda).to(x.device, non_blocking=True, copy=True)


def _prepare(
    x: Tensor, form: tuple[Any, ...], arithmetic: _Arithmetic, weight: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The packed pixels, and the taps if there is a weight."""
    (batch, channels, height, width), span = x.shape, arithmetic.span
    groups, pitch = blocks(channels, 4), blocks(width + 8, 16) * 16
    packed = x.new_empty((batch, groups, height + 7, pitch, 4), dtype=arithmetic.packed)
    tiles = blocks(height + 7, _PACKED_TILE[0]) * blocks(pitch, _PACKED_TILE[1])
    folds, bank, taps = 0, None, None
    if weight is not None:
        matrices = 9 * groups * blocks(form[1], 32)
        folds, bank = 9 * groups * blocks(form[1], 8) * span**2, _bank(x)
        shape = matrices, arithmetic.parts, 256, 32 * span**2
        taps = x.new_empty(shape, dtype=arithmetic.factors)
    launch(
        stem_prepare_kernel, folds + batch * groups * tiles, x,
        x, x.stride(), packed, weight, bank, taps, height, width, pitch, folds, form,
        *arithmetic[3:], _PACKED_TILE, num_stages=1, **NO_SPILLS,
    )  # fmt: skip
    return packed, taps


@functools.lru_cache(maxsize=256)
def _deal(shape: torch.Size, span: int, run: int, resident: int) -> tuple[int, int]:
    """The tiles in a share, and the shares: no more than run at once, if they may be that large."""
    rows, columns = (
        (1, max(side - 2, 0), min(side - 1, 1)) for side in (blocks(n, span) for n in shape[2:])
    )
    tiles = [blocks(shape[0] * down * across, run) for down in rows for across in columns]
    share = min(max(blocks(sum(tiles), max(resident - _CLASSES, 1)), 1), _LARGEST_SHARE)
    return share, sum(blocks(count, share) for count in tiles)


def _geometry(x: Tensor, packed: Tensor, share: int) -> tuple[int, ...]:
    """Triton gives a number 64 bits where it needs them, and indices take the last one's type."""
    batch, _, height, width = x.shape
    return batch, height, width, packed.shape[3], share, 2 * batch * height * width


def _work(step: str, x: Tensor, y: Tensor, arithmetic: _Arithmetic, **traits: bool) -> Work:
    sizes = ("channels", x.shape[1]), ("outputs", y.shape[1])
    traits |= {"bytes": arithmetic.span == 2, "ragged": x.shape[3] % 16 != 0}
    return Work(step, y.dtype, precision_of(y.dtype), sizes, (*traits.items(),))


def forward(
    x: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    with_moments: bool,
) -> Tensor | None:
    arithmetic, outputs = _arithmetic(x, mean, y.dtype, forward=True), y.shape[1]
    form = _form(x, mean, std, weight, arithmetic.span)
    packed, taps = _prepare(x, form, arithmetic, weight)

    def run(tuning: Tuning, launch: Launch) -> Tensor | None:
        teams = blocks(outputs, tuning.block)
        share, shares = _deal(x.shape, form[2], tuning.run, tuning.resident(card(x)) // teams)
        moments = empty_moments(y, shares) if with_moments else None
        launch(
            stem_kernel, shares * teams, x, packed, taps, bias, y, y.stride(), moments, shares,
            *_geometry(x, packed, share), form, *arithmetic[3:], *tuning[:2], **tuning.options(),
        )  # fmt: skip
        return moments

    def call(like: Sampler) -> Any:
        parameters = like.values(weight), None if bias is None else like.values(bias)
        return partial(op.stem, like.image(x), mean, std, *parameters, y.dtype, with_moments)

    def trial() -> Trial[Tuning]:
        tap_bytes = arithmetic.parts * arithmetic.factors.itemsize
        return Trial(tunings.forward(card(x), form[2], tap_bytes, padded(outputs)), call, run)

    return run(chosen(_work("stem", x, y, arithmetic, sums=with_moments), x, trial), launch)


def grad_weight(
    x: Tensor, mean: Sequence[float], std: Sequence[float], gradient: OutputGradient, out: Tensor
) -> None:
    grad, outputs = gradient.grad, out.shape[0]
    arithmetic = _arithmetic(x, mean, grad.dtype, forward=False)
    form = _form(x, mean, std, out, arithmetic.span)
    packed, _ = _prepare(x, form, arithmetic, None)
    groups = packed.shape[1]
    entries = groups * blocks(outputs, 32) * 256 * 32 * arithmetic.span**2

    def run(tuning: Tuning, launch: Launch) -> Tensor:
        teams = groups * blocks(outputs, tuning.block)
        share, shares = _deal(x.shape, form[2], tuning.run, tuning.resident(card(x)) // teams)
        by_share, by_class = out.new_empty((shares, entries)), out.new_empty((_CLASSES, entries))
        geometry = _geometry(x, packed, share)
        launch(
            stem_grad_taps_kernel, shares * teams, x, packed, *gradient_arguments(gradient),
            by_share, *geometry, form, *arithmetic[3:], *tuning[:2], **tuning.options(),
        )  # fmt: skip
        launch(
            stem_add_shares_kernel, _CLASSES * entries // _ADDED, x, by_share, by_class, *geometry,
            form[2], tuning.run, entries, _ADDED,
        )  # fmt: skip
        return by_class

    def call(like: Sampler) -> Any:
        operands = like.image(x), mean, std, like.values(out), like.gradient(gradient)
        return partial(op.stem_backward, *operands, False, True)

    def trial() -> Trial[Tuning]:
        return Trial(tunings.gradient(card(x), form[2], padded(outputs)), call, run)

    work = _work("stem backward", x, grad, arithmetic, terms=gradient.y is not None)
    by_class = run(chosen(work, x, trial), launch)
    launch(
        stem_unfold_kernel, 9 * groups * blocks(outputs, 8), x, by_class, _bank(x), out,
        *x.shape[2:], form, num_stages=1, **NO_SPILLS,
    )  # fmt: skip
