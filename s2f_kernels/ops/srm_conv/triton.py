"""The folded 7×7 filter on the GPU, as matrix products on the tensor cores.

A program owns a run of pixels in one row. Per input channel it gathers their 49 differences, padded
to 64, in float32, and only then rounds them for the product. A run that holds a row's first or last
pixel takes one more product, with that pixel's own taps. float32 uses three TF32 products each.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.srm_conv import fold
from s2f_kernels.ops.statistics import OutputGradient
from s2f_kernels.ops.tiles import (
    DITHER,
    NO_SPILLS,
    at,
    gradient_arguments,
    launch,
    load_gradient,
    peel,
    store_sums,
)

TAPS, SLOTS = tl.constexpr(fold.TAPS), tl.constexpr(64)
OUTPUTS, INPUTS = tl.constexpr(32), tl.constexpr(16)  # channels per program
FIRST, INNER, LAST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _edge_class(i, size):
    return tl.where(i == 0, FIRST, tl.where(i == size - 1, LAST, INNER))


@triton.jit
def _sides(start, stop, width):
    """The range of edge classes that pixels start to stop may have."""
    return tl.where(start <= 0, FIRST, INNER), tl.where(stop >= width, LAST, INNER) + 1


@triton.jit
def _product(a, b, total, dtype: tl.constexpr):
    if dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a.to(dtype), b.to(dtype), total)


@triton.jit
def _differences(image, strides, b, c, y, x, slot, height, width, MEAN, STD):
    """For slots and pixels x, which broadcast: the normalised neighbour less the centre."""
    mean, scale = 0.0, 1.0
    for i in tl.static_range(len(MEAN)):
        mean, scale = tl.where(c == i, MEAN[i], mean), tl.where(c == i, 1 / STD[i], scale)
    dy, dx = slot // 8 - 3, slot % 8 - 3
    row_inside = (dy <= 3) & (y + dy >= 0) & (y + dy < height)
    inside = row_inside & ((dx <= 3) & (x < width) & (x + dx >= 0) & (x + dx < width))
    pixel = at(image, strides, b, c, y, x)
    centre = tl.load(pixel, x < width, other=0).to(tl.float32)
    address = pixel + dy.to(tl.int64) * strides[2] + dx.to(tl.int64) * strides[3]
    # Padding is zero after normalisation, so the mean before it.
    neighbour = tl.where(inside, tl.load(address, inside).to(tl.float32), mean)
    difference = neighbour - tl.where((dy == 0) & (dx == 0), mean, centre)
    return tl.where(x < width, difference * scale, 0)


@triton.jit
def _tap_in(slot):
    """Taps lie in an 8×8 grid of slots, which makes their addresses linear. Also: is it a tap?"""
    return slot // 8 * 7 + slot % 8, (slot // 8 < 7) & (slot % 8 < 7)


@triton.jit
def forward_kernel(
    image, strides, taps, bias, out, out_strides, parts, channels, outputs, height, width,
    MEAN: tl.constexpr, STD: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    block, part = peel(tl.program_id(0), tl.cdiv(outputs, OUTPUTS))
    run, rest = peel(part, tl.cdiv(width, RUN))
    y, b = peel(rest, height)
    own_outputs, slot = block * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, SLOTS)
    t, is_tap = _tap_in(slot[:, None])
    o, x = own_outputs[None, :], (run * RUN + tl.arange(0, RUN))[:, None]
    total = tl.zeros((RUN, OUTPUTS), tl.float32)
    for c in range(channels):
        values = _differences(image, strides, b, c, y, x, slot[None, :], height, width, MEAN, STD)
        first_side, end_side = _sides(run * RUN, (run + 1) * RUN, width)
        for side in range(first_side, end_side):
            row = ((_edge_class(y, height) * 3 + side) * channels + c) * TAPS + t
            own = tl.load(taps + row * outputs + o, is_tap & (o < outputs), other=0)
            pixels = tl.where(_edge_class(x, width) == side, values, 0)
            total = _product(pixels, own, total, out.dtype.element_ty)
    if bias is not None:
        total += tl.load(bias + o, o < outputs, other=0)
    tl.store(at(out, out_strides, b, o, y, x), total, (o < outputs) & (x < width))
    if parts is not None:  # there is no bias then, so pixels past the row's end are zero
        store_sums(parts, part, outputs, own_outputs, tl.sum(total, 0), tl.sum(total * total, 0))


@triton.jit(do_not_specialize=["bands", "band_rows"])
def grad_taps_kernel(
    image, strides, grad, grad_strides, out, out_strides, grad_sums, parts, channels, outputs,
    height, width, bands, band_rows, MEAN: tl.constexpr, STD: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """A program owns one input channel in a band: the first row, the last, or some inner ones."""
    c, rest = peel(tl.program_id(0), channels)
    block, part = peel(rest, tl.cdiv(outputs, OUTPUTS))
    band, b = peel(part, bands)
    inner_top = 1 + (band - 2) * band_rows
    top = tl.where(band == 0, 0, tl.where(band == 1, tl.maximum(height - 1, 1), inner_top))
    inner_end = tl.minimum(top + band_rows, height - 1)
    end = tl.where(band == 0, 1, tl.where(band == 1, height, inner_end))
    o, slot = (block * OUTPUTS + tl.arange(0, OUTPUTS))[None, :], tl.arange(0, SLOTS)[:, None]
    t, is_tap = _tap_in(slot)
    runs = tl.cdiv(width, RUN)
    for side in tl.static_range(3):
        # Inner pixels go run by run along each row; those of an end, RUN rows at a time.
        total = tl.zeros((SLOTS, OUTPUTS), tl.float32)
        for step in range((end - top) * runs if side == INNER else tl.cdiv(end - top, RUN)):
            if side == INNER:
                y, x = top + step // runs, step % runs * RUN + tl.arange(0, RUN)
                wanted = (x > 0) & (x < width - 1)
                rows, row_of_column, columns = y, y, x
            else:
                y = top + step * RUN + tl.arange(0, RUN)
                column = tl.full((RUN,), 0, tl.int32) + (0 if side == FIRST else width - 1)
                wanted = (y < end) & (_edge_class(column, width) == side)
                rows, row_of_column = y[None, :], y[:, None]
                columns = tl.where(wanted, column, width)
            values = _differences(
                image, strides, b, c, rows, columns[None, :], slot, height, width, MEAN, STD
            )
            mask = (columns < width)[:, None] & (o < outputs)
            grads = load_gradient(
                grad, grad_strides, out, out_strides, grad_sums, outputs,
                b, o, row_of_column, columns[:, None], mask,
            )  # fmt: skip
            grads = tl.where(wanted[:, None], grads, 0)
            total = _product(values, grads, total, grad.dtype.element_ty)
        row = ((part.to(tl.int64) * 3 + side) * channels + c) * TAPS + t
        tl.store(parts + row * outputs + o, total / DITHER, is_tap & (o < outputs))


@triton.jit
def grad_input_kernel(
    grad, grad_strides, out, out_strides, grad_sums, taps, grad_x, grad_x_strides, channels,
    outputs, height, width, RUN: tl.constexpr,
):  # fmt: skip
    """A program gathers what the 49 outputs around each of its pixels send back."""
    block, rest = peel(tl.program_id(0), tl.cdiv(channels, INPUTS))
    run, rest = peel(rest, tl.cdiv(width, RUN))
    y, b = peel(rest, height)
    c = (block * INPUTS + tl.arange(0, INPUTS))[None, :]
    x = (run * RUN + tl.arange(0, RUN))[:, None]
    total = tl.zeros((RUN, INPUTS), tl.float32)
    for step in range(tl.cdiv(outputs, OUTPUTS) * TAPS):
        t, output_block = peel(tl.cast(step, tl.int32), TAPS)
        o = output_block * OUTPUTS + tl.arange(0, OUTPUTS)
        v, shift = y - (t // 7 - 3), t % 7 - 3
        u = x - shift
        inside = (u >= 0) & (u < width) & (o < outputs)[None, :] & (v >= 0) & (v < height)
        grads = load_gradient(
            grad, grad_strides, out, out_strides, grad_sums, outputs, b, o[None, :], v, u, inside
        )
        first_side, end_side = _sides(run * RUN - shift, (run + 1) * RUN - shift, width)
        for side in range(first_side, end_side):
            row = ((_edge_class(v, height) * 3 + side) * channels + c) * TAPS + t
            mask = (c < channels) & (o < outputs)[:, None]
            own = tl.load(taps + row * outputs + o[:, None], mask, other=0)
            pixels = tl.where(_edge_class(u, width) == side, grads, 0)
            total = _product(pixels, own, total, grad.dtype.element_ty)
    tl.store(at(grad_x, grad_x_strides, b, c, y, x), total / DITHER, (c < channels) & (x < width))


# Pixels and warps per program: the most work per thread that compiles without spills. float32
# needs more registers, since it holds each factor as a TF32 value and its remainder.
FORWARD = {"RUN": 64, "num_warps": 4, "num_stages": 1, **NO_SPILLS}
FORWARD_FLOAT32 = GRAD_INPUT = {"RUN": 64, "num_warps": 8, "num_stages": 1}
GRAD_TAPS = {"RUN": 32, "num_warps": 8, "num_stages": 1, **NO_SPILLS}


def forward(
    x: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    taps: Tensor,
    bias: Tensor | None,
    y: Tensor,
    sums: Tensor | None,
) -> None:
    batch, outputs, height, width = y.shape
    options = FORWARD_FLOAT32 if y.dtype == torch.float32 else FORWARD
    runs = batch * height * triton.cdiv(width, options["RUN"])
    parts = None if sums is None else taps.new_empty(runs, *sums.shape)
    arguments = x, x.stride(), taps, bias, y, y.stride(), parts, x.shape[1], *y.shape[1:]
    programs = runs * triton.cdiv(outputs, OUTPUTS.value)
    launch(forward_kernel, programs, x, *arguments, MEAN=tuple(mean), STD=tuple(std), **options)
    if parts is not None:
        torch.sum(parts, 0, dtype=torch.float64, out=sums)


def grad_taps(
    x: Tensor, mean: Sequence[float], std: Sequence[float], gradient: OutputGradient
) -> Tensor:
    batch, outputs, height, _ = gradient.grad.shape
    channels = x.shape[1]
    band_rows = min(max(batch * height // 256, 4), 32)  # enough programs, but few partial sums
    bands = 2 + triton.cdiv(max(height - 2, 0), band_rows)
    parts = x.new_empty(batch, bands, 3, channels * fold.TAPS, outputs, dtype=torch.float32)
    sizes = channels, *gradient.grad.shape[1:], bands, band_rows
    arguments = x, x.stride(), *gradient_arguments(gradient), parts, *sizes
    programs = batch * bands * channels * triton.cdiv(outputs, OUTPUTS.value)
    launch(grad_taps_kernel, programs, x, *arguments, MEAN=tuple(mean), STD=tuple(std), **GRAD_TAPS)
    by_band = parts.sum(0)
    return torch.stack([by_band[0], by_band[2:].sum(0), by_band[1]])


def grad_input(gradient: OutputGradient, taps: Tensor, grad_x: Tensor) -> None:
    batch, channels, height, width = grad_x.shape
    sizes = channels, *gradient.grad.shape[1:]
    arguments = *gradient_arguments(gradient), taps, grad_x, grad_x.stride(), *sizes
    runs = batch * height * triton.cdiv(width, GRAD_INPUT["RUN"])
    programs = runs * triton.cdiv(channels, INPUTS.value)
    launch(grad_input_kernel, programs, grad_x, *arguments, **GRAD_INPUT)
