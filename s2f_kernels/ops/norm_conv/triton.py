"""Launches the 3×3 conv of triton_kernels.py, which has the formula, or else that of cudnn.py.

A program owns a run of pixels, a block of channels and a band of rows. tunings.py sizes the first
two. `_grid` sizes the band, so that the last wave of programs leaves few processors idle.
"""

import functools
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.norm_conv import cudnn, op, tunings
from s2f_kernels.ops.norm_conv.triton_kernels import conv_backward_kernel, conv_kernel
from s2f_kernels.ops.norm_relu.triton import average
from s2f_kernels.ops.operands import Activated, OutputGradient, empty_channels_last
from s2f_kernels.ops.samples import Sampler
from s2f_kernels.ops.tiles import (
    Card,
    affine_step,
    blocks,
    bounds_of,
    card,
    empty_moments,
    launch,
    padded,
    precision_of,
)
from s2f_kernels.ops.tuning import Launch, Trial, Tuning, Work, chosen

WIDEST = 64  # beyond it, a layer's weights and their gradients cannot fit a processor
_SMALLEST_TILE = 16  # of tensor cores
_SET_UP_ROWS = 6  # what a program's two extra rows, its weights and its sums cost, in rows
_TALLEST_BAND = 256  # float32 sums stay short
_OVERHANG = 256  # pixels; no run reaches further past a row's end, where offsets must still fit
_LARGEST_GROUP = 4
_WIDEST_CLASS = 256  # pixels; longer rows run as these do

Gradients = list[tuple[Tensor | None, Tensor | None]]


class _Grid(NamedTuple):
    programs: int
    rows: int  # of a band
    span: int  # a run's pixels in one image
    parts: int  # of an image
    teams: int  # of images that share their programs


def _span(run: int, height: int, width: int) -> int:
    """The longest that leaves few lanes idle. Offsets from image to image must fit 32 bits."""
    if run * WIDEST * height * (width + _OVERHANG) >= 2**31:
        return run
    shortest = min(padded(width), _SMALLEST_TILE)
    spans = [run >> shift for shift in range(run.bit_length()) if run >> shift >= shortest]
    return next((s for s in spans if width >= 0.85 * s * blocks(width, s)), spans[-1])


@functools.lru_cache(maxsize=1024)
def _grid(shape: torch.Size, channels: int, tuning: Tuning, card: Card) -> _Grid:
    """With the band at which the last wave of programs ends soonest."""
    batch, _, height, width = shape
    span = _span(tuning.run, height, width)
    runs, teams = blocks(width, span), blocks(batch, tuning.run // span)
    per_part = teams * blocks(channels, tuning.block)
    resident = tuning.resident(card)

    def duration(rows: int) -> int:
        return blocks(per_part * runs * blocks(height, rows), resident) * (rows + _SET_UP_ROWS)

    rows = min(range(2, min(height + 1, _TALLEST_BAND) + 1, 2), key=duration)  # even, for the pool
    parts = runs * blocks(height, rows)
    return _Grid(per_part * parts, rows, span, parts, teams)


def _dense(sources: list[Activated]) -> list[Activated]:
    """All planar or all channels-last. A caller's input, or a hook on saved tensors, may differ."""
    layout = torch.contiguous_format if sources[0].x.is_contiguous() else torch.channels_last
    if all(source.x.is_contiguous(memory_format=layout) for source in sources):
        return sources
    return [source._replace(x=source.x.contiguous(memory_format=layout)) for source in sources]


def _is_too_large(x: Tensor, weight: Tensor) -> bool:
    reach = max(x.stride(1), x.shape[3] + _OVERHANG)
    return max(x.shape[1], weight.shape[0]) > WIDEST or WIDEST * reach >= 2**31


def _constants(
    source: Activated, weight: Tensor, precision: str, tuning: Tuning, depth: int, grid: _Grid
) -> tuple[tuple[Any, ...], ...]:
    """LAYER and SHAPE."""
    x, precision = source.x, "split" if tuning.split else precision
    sizes = x.shape[1], weight.shape[0], x.stride()[1::2], weight.stride()
    shape = tuning.run, tuning.block, padded(depth, _SMALLEST_TILE), grid.span, tuning.wide
    return (*sizes, bounds_of(source), precision), (*shape, tuning.stages)


def _work(
    step: str, sources: list[Activated], weight: Tensor, dtype: torch.dtype, **traits: bool
) -> Work:
    x = sources[0].x
    _, channels, _, width = x.shape
    sizes = {"sources": len(sources), "channels": channels, "outputs": weight.shape[0]}
    sizes["width"] = min(padded(width), _WIDEST_CLASS)
    traits |= {"planar": x.stride(1) != 1, "ragged": width % 16 != 0, "cast": x.dtype != dtype}
    traits["activated"] = sources[0].affine is not None
    return Work(step, dtype, precision_of(dtype), (*sizes.items(),), (*traits.items(),))


def _group(x: Tensor, depth: int, tuning: Tuning, span: int) -> int:
    """The neighbours that a thread loads: as many as its share of a run holds, at 16 bytes each."""
    share = tuning.run * depth * x.element_size() // (16 * 32 * tuning.warps)
    return max(min(share, _LARGEST_GROUP, span), 1) if x.stride(1) == 1 else 1


def _loading(x: Tensor, depth: int, tuning: Tuning, span: int) -> tuple[int, bool]:
    """GROUP and IN_PLANES."""
    pixels = 16 // x.element_size()
    if x.stride(3) == 1 and x.shape[3] % 16 == 0 and span >= pixels:
        return pixels, True
    return _group(x, depth, tuning, span), False


def _convolve(
    sources: list[Activated], weight: Tensor, out: Tensor, with_moments: bool, after: Activated
) -> tuple[bool, Tensor | None]:
    """Whether our own conv did it, and then its moments."""
    sources = _dense(sources)
    x, outputs = sources[0].x, weight.shape[0]
    if _is_too_large(x, weight):
        return False, None
    batch, channels, height, width = shape = x.shape
    pooled = after.affine is not None
    work = _work("conv", sources, weight, out.dtype, sums=with_moments, pooled=pooled)

    def run(tuning: Tuning, launch: Launch) -> Tensor | None:
        grid = _grid(shape, outputs, tuning, card(x))
        constants = _constants(sources[0], weight, work.precision, tuning, channels, grid)
        parts = grid.teams * grid.parts
        moments = empty_moments(out, parts) if with_moments else None
        paired = len(sources) == 2 and (x.data_ptr() - sources[1].x.data_ptr()) % 16 == 0
        earlier, together = None, 2 if paired and not tuning.apart else 1
        loading = _loading(x, together * padded(channels, _SMALLEST_TILE), tuning, grid.span)
        for start in range(0, len(sources), together):
            own, results = sources[start : start + together], (out, moments, after.affine)
            if start + together < len(sources):
                results = empty_channels_last(out, batch, outputs, height, width), None, None
            xs, affines, _, _ = zip(*own, strict=True)
            launch(
                conv_kernel, grid.programs, x, xs, *x.stride()[::2], affines,
                tuple([affine_step(source) or None for source in own]), weight, start * channels,
                earlier, *results, batch, height, width, grid.rows, parts, *constants,
                *loading, bounds_of(after), **tuning.options(),
            )  # fmt: skip
            earlier = results[0]
        return moments

    def call(like: Sampler) -> Any:
        operands = [*map(like.source, sources)], like.values(weight), out.dtype
        if after.affine is None:
            return partial(op.norm_conv, *operands, with_moments)
        return partial(op.norm_conv_pooled, *operands, (like.affine(after.affine), *after[2:]))

    def trial() -> Trial[Tuning | str]:
        sizes = padded(channels, _SMALLEST_TILE), padded(outputs, _SMALLEST_TILE), len(sources)
        return Trial(tunings.forward(card(x), work.precision, *sizes), call, run)

    tuning = chosen(work, x, trial)
    return (True, run(tuning, launch)) if isinstance(tuning, Tuning) else (False, None)


def forward(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, with_moments: bool
) -> tuple[Tensor, Tensor | None]:
    batch, _, height, width = sources[0].x.shape
    y = empty_channels_last(weight, batch, weight.shape[0], height, width, dtype=dtype)
    done, moments = _convolve(sources, weight, y, with_moments, Activated(y))
    return (y, moments) if done else cudnn.forward(sources, weight, dtype, with_moments)


def forward_pooled(
    sources: list[Activated], weight: Tensor, after: tuple[Tensor, float, float], out: Tensor
) -> None:
    """The conv pools down the columns, which halves what it writes. norm_relu pools across."""
    half = empty_channels_last(out, *out.shape[:3], sources[0].x.shape[3])
    if _convolve(sources, weight, half, False, Activated(half, *after))[0]:
        average(Activated(half), (1, 3), out)
    else:
        y, _ = cudnn.forward(sources, weight, out.dtype, False)
        average(Activated(y, *after), (3, 3), out)


def backward(
    sources: list[Activated],
    weight: Tensor,
    gradient: OutputGradient,
    needs_sources: bool,
    grad_weight: Tensor | None,
) -> Gradients:
    sources, (grad, y, terms) = _dense(sources), gradient
    first, outputs = sources[0].x, weight.shape[0]
    if _is_too_large(first, weight):
        return cudnn.backward(sources, weight, gradient, needs_sources, grad_weight)
    batch, channels, height, width = shape = first.shape
    inputs, layout = channels * len(sources), torch.channels_last
    grad = grad.contiguous(memory_format=layout)
    y = None if y is None else y.contiguous(memory_format=layout)
    needs = {"dx": needs_sources, "dw": grad_weight is not None}
    work = _work("conv backward", sources, weight, grad.dtype, terms=y is not None, **needs)

    def run(tuning: Tuning, launch: Launch) -> tuple[Gradients, Tensor | None]:
        grid = _grid(shape, channels, tuning, card(first))
        constants = _constants(sources[0], weight, work.precision, tuning, outputs, grid)
        group = _group(grad, padded(outputs, _SMALLEST_TILE), tuning, grid.span)
        results, weight_parts = [], None
        if grad_weight is not None:
            weight_parts = grad_weight.new_empty((grid.teams * grid.parts, 3, 3, outputs, inputs))
        for index, source in enumerate(sources):
            x, affine = source[:2]
            grad_x = torch.empty_like(x) if needs_sources else None
            sums = None
            if needs_sources and affine is not None:
                sums = affine.new_empty((batch, 2, channels, grid.parts))
            results.append((grad_x, sums))
            launches = [(grad_x, sums, weight_parts)]
            if tuning.apart and grad_x is not None and weight_parts is not None:
                launches = [(grad_x, sums, None), (None, None, weight_parts)]
            for targets in launches:
                launch(
                    conv_backward_kernel, grid.programs, x, x, *x.stride()[::2], affine,
                    affine_step(source) or None, weight, index * channels, grad, y, terms, *targets,
                    batch, height, width, grid.rows, *constants, group, inputs, **tuning.options(),
                )  # fmt: skip
        return results, weight_parts

    def call(like: Sampler) -> Any:
        operands = [*map(like.source, sources)], like.values(weight)
        sample = like.gradient(OutputGradient(grad, y, terms))
        return partial(op.norm_conv_backward, *operands, sample, *needs.values())

    def trial() -> Trial[Tuning | str]:
        sizes = (padded(size, _SMALLEST_TILE) for size in (outputs, channels))
        return Trial(tunings.backward(card(first), work.precision, *sizes), call, run)

    if not isinstance(tuning := chosen(work, first, trial), Tuning):
        return cudnn.backward(sources, weight, gradient, needs_sources, grad_weight)
    results, weight_parts = run(tuning, launch)
    if grad_weight is not None and weight_parts is not None:
        torch.sum(weight_parts, 0, out=grad_weight.permute(2, 3, 0, 1))
    return results
