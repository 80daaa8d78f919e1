"""Launches triton_kernels.py, or hands wide layers to cudnn.py."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.norm_conv import cudnn
from s2f_kernels.ops.norm_conv.triton_kernels import backward_kernel, forward_kernel
from s2f_kernels.ops.norm_relu.triton import average
from s2f_kernels.ops.operands import Activated, OutputGradient, empty_channels_last
from s2f_kernels.ops.tiles import (
    NO_SPILLS,
    affine_step,
    blocks,
    bounds_of,
    card,
    empty_moments,
    launch,
    padded,
    precision_of,
)

WIDEST = 64  # beyond it, a layer's weights and their gradients do not fit a processor
_SET_UP_ROWS = 6  # what a program's two extra rows, its weights and its sums cost, in rows
_TALLEST_BAND = 256  # float32 sums stay short


class Tuning(NamedTuple):
    run: int  # pixels
    block: int  # channels that a program writes
    warps: int
    stages: int  # rows in flight


def _forward_tuning(
    precision: str, depth: int, sources: int, regular: bool, hopper: bool
) -> Tuning:
    return Tuning(64, 32, 4, 3)


def _backward_tunings(precision: str, depth: int, regular: bool, hopper: bool) -> list[Tuning]:
    return [Tuning(64, 32, 8, 2)]


@functools.lru_cache(maxsize=1024)
def _band_rows(columns: int, height: int, resident: int) -> int:
    """The even band height at which the last wave of `resident` programs ends soonest."""

    def duration(rows: int) -> int:
        return blocks(columns * blocks(height, rows), resident) * (rows + _SET_UP_ROWS)

    return min(range(2, min(height + 1, _TALLEST_BAND) + 1, 2), key=duration)


def _grid(x: Tensor, channels: int, tuning: Tuning) -> tuple[int, int, int]:
    """Programs, rows in a band, and parts of an image."""
    batch, _, height, width = x.shape
    runs, per_run = blocks(width, tuning.run), batch * blocks(channels, tuning.block)
    resident = card(x).processors * 8 // tuning.warps  # registers allow eight warps each
    rows = _band_rows(runs * per_run, height, resident)
    parts = runs * blocks(height, rows)
    return per_run * parts, rows, parts


def _options(tuning: Tuning) -> dict[str, int]:
    return {"num_warps": tuning.warps, "num_stages": tuning.stages, **NO_SPILLS}


def _layer(source: Activated, weight: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    x = source.x
    shape = x.shape[1], weight.shape[0], x.stride()[1::2], weight.stride()
    return *shape, bounds_of(source), precision_of(dtype)


def _dense(sources: list[Activated]) -> list[Activated]:
    """All planar or all channels-last, as the fused pass makes them."""
    layout = torch.contiguous_format if sources[0].x.is_contiguous() else torch.channels_last
    return [Activated(source.x.contiguous(memory_format=layout), *source[1:]) for source in sources]


def _is_wide(sources: list[Activated], weight: Tensor) -> bool:
    return max(sources[0].x.shape[1], weight.shape[0]) > WIDEST


def _convolve(
    sources: list[Activated], weight: Tensor, out: Tensor, with_moments: bool, after: Activated
) -> Tensor | None:
    sources = _dense(sources)
    x, layer = sources[0].x, _layer(sources[0], weight, out.dtype)
    depth = padded(layer[0], 16)
    regular = layer[2][0] == 1 and layer[0] % 8 == 0
    tuning = _forward_tuning(layer[5], depth, len(sources), regular, card(x).hopper)
    programs, rows, parts = _grid(x, layer[1], tuning)
    batch, _, height, width = x.shape
    moments = empty_moments(out, batch * parts) if with_moments else None
    xs, affines, *_ = zip(*sources, strict=True)
    launch(
        forward_kernel, programs, x, xs, *x.stride()[::2], affines, tuple(map(affine_step, sources)),
        weight, out, moments, after.affine, height, width, rows, batch * parts,
        layer, (*tuning[:2], depth), bounds_of(after), **_options(tuning),
    )  # fmt: skip
    return moments


def forward(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, with_moments: bool
) -> tuple[Tensor, Tensor | None]:
    if _is_wide(sources, weight):
        return cudnn.forward(sources, weight, dtype, with_moments)
    batch, _, height, width = sources[0].x.shape
    y = empty_channels_last(weight, batch, weight.shape[0], height, width, dtype=dtype)
    return y, _convolve(sources, weight, y, with_moments, Activated(y))


def forward_pooled(
    sources: list[Activated], weight: Tensor, after: tuple[Tensor, float, float], out: Tensor
) -> None:
    """The conv pools down the columns, which halves what it writes. norm_relu pools across."""
    if _is_wide(sources, weight):
        y, _ = cudnn.forward(sources, weight, out.dtype, False)
        average(Activated(y, *after), (3, 3), out)
    else:
        half = empty_channels_last(out, *out.shape[:3], sources[0].x.shape[3])
        _convolve(sources, weight, half, False, Activated(half, *after))
        average(Activated(half), (1, 3), out)


def backward(
    sources: list[Activated],
    weight: Tensor,
    gradient: OutputGradient,
    needs_sources: bool,
    grad_weight: Tensor | None,
) -> list[tuple[Tensor | None, Tensor | None]]:
    if _is_wide(sources, weight):
        return cudnn.backward(sources, weight, gradient, needs_sources, grad_weight)
    sources, grad = _dense(sources), gradient.grad.contiguous(memory_format=torch.channels_last)
    first, layer = sources[0].x, _layer(sources[0], weight, grad.dtype)
    (batch, channels, height, width), depth = first.shape, padded(layer[1], 16)
    regular = layer[0] % 8 == 0 and layer[1] % 8 == 0 and width % 16 == 0
    tunings = _backward_tunings(layer[5], depth, regular, card(first).hopper)
    inputs, results = channels * len(sources), [(None, None)] * len(sources)
    for index, tuning in enumerate(tunings):
        for_sources = needs_sources and index == 0
        for_weight = grad_weight is not None and index == len(tunings) - 1
        programs, rows, parts = _grid(first, channels, tuning)
        shape = batch * parts, 3, 3, layer[1], inputs
        weight_parts = first.new_empty(shape, dtype=torch.float32) if for_weight else None
        for i, source in enumerate(sources if for_sources or for_weight else ()):
            x, grad_x, sums = source.x, None, None
            if for_sources:
                grad_x = torch.empty_like(x)
                if source.affine is not None:
                    sums = source.affine.new_empty((batch, 2, channels, parts))
                results[i] = grad_x, sums
            launch(
                backward_kernel, programs, x, x, *x.stride()[::2], source.affine,
                affine_step(source), weight, i * channels, grad, *gradient[1:], grad_x, sums,
                weight_parts, height, width, rows, layer, (*tuning[:2], depth), inputs,
                **_options(tuning),
            )  # fmt: skip
        if weight_parts is not None and grad_weight is not None:
            torch.sum(weight_parts, 0, out=grad_weight.permute(2, 3, 0, 1))
    return results
