"""Launches the stem, which is SRM and the 3×3 conv after it, as one 7×7 filter (see fold.py).

triton_taps.py packs the pixels and folds the weights, triton_kernels.py multiplies them, and
triton_input.py has the input's gradient. Each says what its programs own. This file chooses the
number formats, and deals out the programs: each *slot* serves one class of pixels with `shares`
programs. The four sides and four corners have a slot each, and the inner pixels have the rest.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.operands import OutputGradient
from s2f_kernels.ops.srm.reference import WEIGHT
from s2f_kernels.ops.srm_conv.triton_input import grad_input as grad_input
from s2f_kernels.ops.srm_conv.triton_kernels import stem_grad_taps_kernel, stem_kernel
from s2f_kernels.ops.srm_conv.triton_taps import stem_prepare_kernel, stem_unfold_kernel
from s2f_kernels.ops.tiles import (
    NO_SPILLS,
    blocks,
    card,
    empty_moments,
    gradient_arguments,
    launch,
    precision_of,
)
from s2f_kernels.ops.tuning import Launch, Tuning, alignments, first_fitting

_PACKED_TILE = 32, 32  # rows and columns of a program: a row is a warp's width
_BYTE_UNIT = 2**-6  # about one over a deviation, so that taps are about as large as the weights
_BORDER_SLOTS = 8  # four sides and four corners
_PROCESSORS_PER_SHARE = 8
# These fill each processor with inner programs: four forward, and two of the larger backward ones.
_FORWARD_SLOTS = _BORDER_SLOTS + 4 * _PROCESSORS_PER_SHARE
_GRADIENT_SLOTS = _BORDER_SLOTS + 2 * _PROCESSORS_PER_SHARE
_MOST_TILES = 128  # in one float32 sum on the tensor cores, which round towards zero

# Best first: a longer run of windows shares each load of the taps, and needs more registers.
# `block` counts a window's entries; backward holds all 256. The first of each list is for uint8
# pixels: forward in long rows, and backward in bfloat16.
_FORWARD = [
    Tuning(run=128, block=32, warps=4, stages=3),
    Tuning(run=64, block=32, warps=4, stages=3),
    Tuning(run=64, block=32, warps=4, stages=2),
    Tuning(run=32, block=32, warps=4, stages=1),
]
_GRADIENT = [
    Tuning(run=64, block=256, warps=8, stages=2),
    Tuning(run=32, block=256, warps=8, stages=2),
    Tuning(run=16, block=256, warps=8, stages=1),
]


class _Arithmetic(NamedTuple):
    span: int  # pixels that share a window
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
    bank = torch.cat([taps, -taps.double().sum(1, keepdim=True).float()], dim=1)
    return bank.pin_memory() if pinned else bank


def _bank(x: Tensor) -> Tensor:
    """[30,26]: each filter's taps, and minus their sum."""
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
        folds, bank = 9 * groups * blocks(form[1], 8) * span, _bank(x)
        taps = x.new_empty((matrices, arithmetic.parts, 256, 32 * span), dtype=arithmetic.factors)
    launch(
        stem_prepare_kernel, folds + batch * groups * tiles, x,
        x, x.stride(), packed, weight, bank, taps, height, width, pitch, folds, form,
        *arithmetic[3:], _PACKED_TILE, num_stages=1, **NO_SPILLS,
    )  # fmt: skip
    return packed, taps


def _shares(x: Tensor, span: int, run: int, slots: int) -> int:
    batch, _, height, width = x.shape
    per_slot = blocks(batch * height * blocks(width, span * run), slots - _BORDER_SLOTS)
    filling = card(x).processors // _PROCESSORS_PER_SHARE
    return max(min(filling, per_slot), blocks(per_slot, _MOST_TILES), 1)


def _first_fitting(key: tuple[Any, ...], tunings: list[Tuning], run: Any) -> Tuning:
    """If none does, the last one runs with its spills."""
    return first_fitting(key, lambda: tunings, run) or tunings[-1]


def forward(
    x: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    with_moments: bool,
) -> Tensor | None:
    arithmetic = _arithmetic(x, mean, y.dtype, forward=True)
    form = _form(x, mean, std, weight, arithmetic.span)
    packed, taps = _prepare(x, form, arithmetic, weight)
    batch, outputs, height, width = y.shape

    def run(tuning: Tuning, launch: Launch) -> Tensor | None:
        shares = _shares(x, arithmetic.span, tuning.run, _FORWARD_SLOTS)
        moments = empty_moments(y, _FORWARD_SLOTS * shares) if with_moments else None
        launch(
            stem_kernel, _FORWARD_SLOTS * shares * blocks(outputs, 32), x, packed, taps, bias,
            y, y.stride(), moments, batch, height, width, packed.shape[3], shares, form,
            *arithmetic[3:], _FORWARD_SLOTS, *tuning[:2], **tuning.options(),
        )  # fmt: skip
        return moments

    wide = width > _FORWARD[1].run * arithmetic.span + 2 * arithmetic.span and arithmetic.span == 2
    kind = form, arithmetic, y.dtype, bias is None, with_moments, wide, alignments(y)
    key = stem_kernel, x.get_device(), kind
    return run(_first_fitting(key, _FORWARD if wide else _FORWARD[1:], run), launch)


def grad_weight(
    x: Tensor, mean: Sequence[float], std: Sequence[float], gradient: OutputGradient, out: Tensor
) -> None:
    grad = gradient.grad
    arithmetic = _arithmetic(x, mean, grad.dtype, forward=False)
    form = _form(x, mean, std, out, arithmetic.span)
    packed, _ = _prepare(x, form, arithmetic, None)
    batch, outputs, height, width = grad.shape
    matrices = packed.shape[1] * blocks(outputs, 32)

    def run(tuning: Tuning, launch: Launch) -> Tensor:
        shares = _shares(x, arithmetic.span, tuning.run, _GRADIENT_SLOTS)
        by_share = out.new_empty((shares, _GRADIENT_SLOTS, matrices, 256, 32 * arithmetic.span))
        launch(
            stem_grad_taps_kernel, shares * _GRADIENT_SLOTS * matrices, x, packed,
            *gradient_arguments(gradient), by_share, batch, height, width, packed.shape[3], shares,
            form, *arithmetic[3:], _GRADIENT_SLOTS, tuning.run, **tuning.options(),
        )  # fmt: skip
        return by_share

    kind = form, arithmetic, grad.dtype, gradient.y is None, alignments(grad)
    tunings = _GRADIENT if (arithmetic.span, arithmetic.parts) == (2, 1) else _GRADIENT[1:]
    by_share = run(
        _first_fitting((stem_grad_taps_kernel, x.get_device(), kind), tunings, run), launch
    )
    arguments = by_share.sum(0), _bank(x), out, height, width, form, _GRADIENT_SLOTS
    launch(
        stem_unfold_kernel,
        9 * packed.shape[1] * blocks(outputs, 8),
        x,
        *arguments,
        num_stages=1,
        **NO_SPILLS,
    )
