"""Launches the 3×3 conv of triton_kernels.py, which has the formula, or else that of cudnn.py.

A program owns a run of pixels, a block of channels and a band of rows. tunings.py sizes the first
two. `_grid` sizes the band, so that the last wave of programs leaves few processors idle.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from s2f_kernels.ops.norm_conv import cudnn, tunings
from s2f_kernels.ops.norm_conv.triton_kernels import conv_backward_kernel, conv_kernel
from s2f_kernels.ops.norm_relu.triton import average
from s2f_kernels.ops.operands import Activated, OutputGradient, empty_channels_last
from s2f_kernels.ops.tiles import (
    affine_step,
    blocks,
    bounds_of,
    card,
    empty_moments,
    launch,
    padded,
    precision_of,
)
from s2f_kernels.ops.tuning import Launch, Tuning, alignments, first_fitting

WIDEST = 64  # beyond it, a layer's weights and their gradients cannot fit a processor
_SMALLEST_TILE = 16  # of tensor cores
_SET_UP_ROWS = 6  # what a program's two extra rows, its weights and its sums cost, in rows
_TALLEST_BAND = 256  # float32 sums stay short
_RESIDENT_WARPS = 8  # what a processor's 65,536 registers hold, at 255 a thread
_OVERHANG = 256  # pixels; more than any run reaches past a row's end, where offsets must still fit

Gradients = list[tuple[Tensor | None, Tensor | None]]


@functools.lru_cache(maxsize=1024)
def _grid(
    shape: torch.Size, channels: int, tuning: Tuning, processors: int
) -> tuple[int, int, int]:
    """Programs, rows in a band, and parts of an image. The last wave of programs ends soonest."""
    batch, _, height, width = shape
    runs, per_part = blocks(width, tuning.run), batch * blocks(channels, tuning.block)
    resident = processors * _RESIDENT_WARPS // tuning.warps

    def duration(rows: int) -> int:
        return blocks(per_part * runs * blocks(height, rows), resident) * (rows + _SET_UP_ROWS)

    rows = min(range(2, min(height + 1, _TALLEST_BAND) + 1, 2), key=duration)  # even, for the pool
    parts = runs * blocks(height, rows)
    return per_part * parts, rows, parts


def _dense(sources: list[Activated]) -> list[Activated]:
    """All planar or all channels-last. A caller's input, or a hook on saved tensors, may differ."""
    layout = torch.contiguous_format if sources[0].x.is_contiguous() else torch.channels_last
    if all(source.x.is_contiguous(memory_format=layout) for source in sources):
        return sources
    return [source._replace(x=source.x.contiguous(memory_format=layout)) for source in sources]


def _layer(source: Activated, weight: Tensor, dtype: torch.dtype) -> tuple[Any, ...] | None:
    """The kernels' constants, unless the layer is too large for them."""
    x = source.x
    (_, channels, _, width), steps, outputs = x.shape, x.stride()[1::2], weight.shape[0]
    if max(channels, outputs) > WIDEST or WIDEST * max(steps[0], width + _OVERHANG) >= 2**31:
        return None
    return channels, outputs, steps, weight.stride(), bounds_of(source), precision_of(dtype)


def _convolve(
    sources: list[Activated], weight: Tensor, out: Tensor, with_moments: bool, after: Activated
) -> tuple[bool, Tensor | None]:
    """Whether the layer fits, and then its moments."""
    sources = _dense(sources)
    x, layer = sources[0].x, _layer(sources[0], weight, out.dtype)
    if layer is None:
        return False, None
    shape, depth, (processors, hopper) = x.shape, padded(layer[0], _SMALLEST_TILE), card(x)
    batch, channels, height, width = shape

    def run(tuning: Tuning, launch: Launch) -> Tensor | None:
        programs, rows, parts = _grid(shape, layer[1], tuning, processors)
        moments = empty_moments(out, batch * parts) if with_moments else None
        earlier, together = None, 1 if tuning.apart else len(sources)
        for start in range(0, len(sources), together):
            own, results = sources[start : start + together], (out, moments, after.affine)
            if start + together < len(sources):
                results = empty_channels_last(out, batch, layer[1], height, width), None, None
            xs, affines, _, _ = zip(*own, strict=True)
            launch(
                conv_kernel, programs, x, xs, *x.stride()[::2], affines,
                tuple(map(affine_step, own)), weight, start * channels, earlier, *results,
                height, width, rows, batch * parts, layer, (*tuning[:2], depth), bounds_of(after),
                **tuning.options(),
            )  # fmt: skip
            earlier = results[0]
        return moments

    kind = layer, len(sources), with_moments, bounds_of(after), out.dtype, weight.dtype
    outputs = padded(layer[1], _SMALLEST_TILE)
    tuning = first_fitting(
        (conv_kernel, x.get_device(), alignments(x), kind),
        lambda: tunings.forward(layer[5], hopper, depth, outputs, len(sources)),
        run,
    )
    return (False, None) if tuning is None else (True, run(tuning, launch))


def forward(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, with_moments: bool
) -> tuple[Tensor, Tensor | None]:
    batch, _, height, width = sources[0].x.shape
    y = empty_channels_last(weight, batch, weight.shape[0], height, width, dtype=dtype)
    fits, moments = _convolve(sources, weight, y, with_moments, Activated(y))
    return (y, moments) if fits else cudnn.forward(sources, weight, dtype, with_moments)


def forward_pooled(
    sources: list[Activated], weight: Tensor, after: tuple[Tensor, float, float], out: Tensor
) -> None:
    """The conv pools down the columns, which halves what it writes. norm_relu pools across."""
    half = empty_channels_last(out, *out.shape[:3], sources[0].x.shape[3])
    if _convolve(sources, weight, half, False, Activated(half, *after))[0]:
        average(Activated(half), (1, 3), out)
    else:
        average(Activated(forward(sources, weight, out.dtype, False)[0], *after), (3, 3), out)


def backward(
    sources: list[Activated],
    weight: Tensor,
    gradient: OutputGradient,
    needs_sources: bool,
    grad_weight: Tensor | None,
) -> Gradients:
    sources, (grad, y, terms) = _dense(sources), gradient
    first, layer = sources[0].x, _layer(sources[0], weight, grad.dtype)
    if layer is None:
        return cudnn.backward(sources, weight, gradient, needs_sources, grad_weight)
    shape, depth, (processors, hopper) = first.shape, padded(layer[1], _SMALLEST_TILE), card(first)
    batch, channels, height, width = shape
    inputs, layout = channels * len(sources), torch.channels_last
    grad = grad.contiguous(memory_format=layout)
    y = None if y is None else y.contiguous(memory_format=layout)

    def run(tuning: Tuning, launch: Launch) -> tuple[Gradients, Tensor | None]:
        programs, rows, parts = _grid(shape, channels, tuning, processors)
        results, weight_parts = [], None
        if grad_weight is not None:
            weight_parts = grad_weight.new_empty((batch * parts, 3, 3, layer[1], inputs))
        for index, source in enumerate(sources):
            x, affine = source[:2]
            grad_x = torch.empty_like(x) if needs_sources else None
            sums = None
            if needs_sources and affine is not None:
                sums = affine.new_empty((batch, 2, channels, parts))
            results.append((grad_x, sums))
            launches = [(grad_x, sums, weight_parts)]
            if tuning.apart and grad_x is not None and weight_parts is not None:
                launches = [(grad_x, sums, None), (None, None, weight_parts)]
            for outputs in launches:
                launch(
                    conv_backward_kernel, programs, x, x, *x.stride()[::2], affine,
                    affine_step(source), weight, index * channels, grad, y, terms, *outputs,
                    height, width, rows, layer, (*tuning[:2], depth), inputs,
                    **tuning.options(),
                )  # fmt: skip
        return results, weight_parts

    kind = layer, inputs, y is None, needs_sources, grad_weight is None, grad.dtype, weight.dtype
    tuning = first_fitting(
        (conv_backward_kernel, first.get_device(), alignments(first), kind),
        lambda: tunings.backward(layer[5], hopper, depth, padded(channels, _SMALLEST_TILE)),
        run,
    )
    if tuning is None:
        return cudnn.backward(sources, weight, gradient, needs_sources, grad_weight)
    results, weight_parts = run(tuning, launch)
    if grad_weight is not None and weight_parts is not None:
        torch.sum(weight_parts, 0, out=grad_weight.permute(2, 3, 0, 1))
    return results
