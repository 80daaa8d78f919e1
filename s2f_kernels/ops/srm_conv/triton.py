"""Launches the stem's kernels: triton_taps.py, triton_kernels.py and triton_input.py."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.operands import OutputGradient
from s2f_kernels.ops.srm.reference import WEIGHT
from s2f_kernels.ops.srm_conv.triton_input import grad_input as grad_input
from s2f_kernels.ops.srm_conv.triton_kernels import forward_kernel, grad_taps_kernel
from s2f_kernels.ops.srm_conv.triton_taps import prepare_kernel, unfold_kernel
from s2f_kernels.ops.tiles import (
    NO_SPILLS,
    blocks,
    card,
    empty_moments,
    gradient_arguments,
    launch,
    precision_of,
)

_PACKED_PIXELS = 1024  # per program
_BORDER_SLOTS = 8
# With a share for every eighth processor, these fill each processor with inner programs.
_FORWARD_SLOTS, _GRADIENT_SLOTS = _BORDER_SLOTS + 32, _BORDER_SLOTS + 16
_MOST_TILES = 128  # in one float32 sum on the tensor cores, which round towards zero


class _Arithmetic(NamedTuple):
    span: int  # pixels that share a window
    packed: torch.dtype
    factors: torch.dtype
    parts: int
    precision: str


def _arithmetic(x: Tensor, mean: Sequence[float], dtype: torch.dtype) -> _Arithmetic:
    precision = precision_of(dtype)
    if x.dtype == torch.uint8 and x.shape[1] <= 3 and all(0 <= m <= 255 for m in mean):
        parts = 1 if dtype == torch.bfloat16 else 3 if precision == "exact" else 2  # 8 bits each
        return _Arithmetic(2, torch.bfloat16, torch.bfloat16, parts, "half")
    return _Arithmetic(1, torch.float32, dtype, 1, precision)


def _form(
    x: Tensor, mean: Sequence[float], std: Sequence[float], weight: Tensor, span: int
) -> tuple[Any, ...]:
    offsets = tuple(float(round(m) if span == 2 else m) for m in mean)
    remainders = tuple(offset - m for offset, m in zip(offsets, mean, strict=True))
    normalisation = offsets, remainders, tuple(1 / s for s in std)
    return x.shape[1], weight.shape[0], span, *normalisation, weight.stride()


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
    folds, bank, taps = 0, None, None
    if weight is not None:
        matrices = 9 * groups * blocks(form[1], 32)
        folds, bank = matrices * 4 * span, _bank(x)
        taps = x.new_empty((matrices, arithmetic.parts, 256, 32 * span), dtype=arithmetic.factors)
    launch(
        prepare_kernel, folds + batch * groups * blocks((height + 7) * pitch, _PACKED_PIXELS), x,
        x, x.stride(), packed, weight, bank, taps, height, width, pitch, folds, form,
        *arithmetic[3:], _PACKED_PIXELS, num_stages=1, **NO_SPILLS,
    )  # fmt: skip
    return packed, taps


def _shares(x: Tensor, span: int, run: int, slots: int) -> int:
    batch, _, height, width = x.shape
    per_slot = blocks(batch * height * blocks(width, span * run), slots - _BORDER_SLOTS)
    return max(min(card(x).processors // 8, per_slot), blocks(per_slot, _MOST_TILES), 1)


def _forward_tuning(arithmetic: _Arithmetic, x: Tensor) -> tuple[int, int, dict[str, int]]:
    """Windows in a tile, their entries in a step, and the compiler's options."""
    return 128, 32, {"num_warps": 4, "num_stages": 3}


def _gradient_tuning(arithmetic: _Arithmetic, x: Tensor) -> tuple[int, dict[str, int]]:
    return 64, {"num_warps": 8, "num_stages": 2}


def forward(
    x: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    with_moments: bool,
) -> Tensor | None:
    arithmetic = _arithmetic(x, mean, y.dtype)
    form = _form(x, mean, std, weight, arithmetic.span)
    packed, taps = _prepare(x, form, arithmetic, weight)
    run, depth, options = _forward_tuning(arithmetic, x)
    batch, outputs, height, width = y.shape
    shares = _shares(x, arithmetic.span, run, _FORWARD_SLOTS)
    moments = empty_moments(y, _FORWARD_SLOTS * shares) if with_moments else None
    launch(
        forward_kernel, _FORWARD_SLOTS * shares * blocks(outputs, 32), x, packed, taps, bias,
        y, y.stride(), moments, batch, height, width, packed.shape[3], shares, form,
        *arithmetic[3:], _FORWARD_SLOTS, run, depth, **options, **NO_SPILLS,
    )  # fmt: skip
    return moments


def grad_weight(
    x: Tensor, mean: Sequence[float], std: Sequence[float], gradient: OutputGradient, out: Tensor
) -> None:
    arithmetic = _arithmetic(x, mean, gradient.grad.dtype)
    form = _form(x, mean, std, out, arithmetic.span)
    packed, _ = _prepare(x, form, arithmetic, None)
    run, options = _gradient_tuning(arithmetic, x)
    batch, outputs, height, width = gradient.grad.shape
    shares = _shares(x, arithmetic.span, run, _GRADIENT_SLOTS)
    matrices = packed.shape[1] * blocks(outputs, 32)
    by_share = out.new_empty((shares, _GRADIENT_SLOTS, matrices, 256, 32 * arithmetic.span))
    launch(
        grad_taps_kernel, shares * _GRADIENT_SLOTS * matrices, x, packed,
        *gradient_arguments(gradient), by_share, batch, height, width, packed.shape[3], shares,
        form, *arithmetic[3:], _GRADIENT_SLOTS, run, **options, **NO_SPILLS,
    )  # fmt: skip
    arguments = by_share.sum(0), _bank(x), out, height, width, form, _GRADIENT_SLOTS
    launch(unfold_kernel, 9 * 4 * matrices, x, *arguments, num_stages=1, **NO_SPILLS)
