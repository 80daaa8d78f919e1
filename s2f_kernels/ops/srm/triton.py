"""The 30 SRM residuals on the GPU. A program owns a run of one plane's pixels.

    out[30·c + k, p] = Σ over the 5×5 offsets t of filter k at t · x[c, p + t]
    grad_x[c, p] = Σ over k and t of filter k at t · grad[30·c + k, p − t]

It loads a pixel's 25 neighbours once, through L1, and writes 30 contiguous runs, so the kernel is
bound by its output. The bank is unrolled at compile time, and only non-zero taps cost anything.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.srm import bank
from s2f_kernels.ops.tiles import at, launch, load, peel

FILTERS = tl.constexpr(bank.FILTERS)
TAPS = tl.constexpr(sum(bank.BANK, ()))
# What each filter makes of a constant image: zero, but for the rounding of its taps.
FLAT_RESPONSES = tl.constexpr(tuple(sum(taps) for taps in bank.BANK))
CENTRE = tl.constexpr(12)  # of the 25 taps

_FORWARD_RUN = 256  # two pixels a thread: the 25 differences of four would spill
_BACKWARD_RUN = 128  # one pixel a thread, which already has a load for every non-zero tap


@triton.jit
def _pixels(channels, height, width, RUN: tl.constexpr):
    area = tl.cast(height, tl.int64) * width
    run, plane = peel(tl.program_id(0).to(tl.int64), tl.cdiv(area, RUN))
    c, b = peel(plane, channels)
    # One wide division per program; the pixels' own are 32-bit.
    first_x, first_y = peel(run * RUN, width)
    x, rows_on = peel(first_x.to(tl.int32) + tl.arange(0, RUN), width)
    return b, c, first_y.to(tl.int32) + rows_on, x, plane, area, run * RUN + tl.arange(0, RUN)


@triton.jit
def _inside(y, x, height, width):
    return (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit
def srm_kernel(image, strides, out, channels, height, width, RUN: tl.constexpr):
    b, c, y, x, plane, area, pixel = _pixels(channels, height, width, RUN)
    centre = load(image, strides, b, c, y, x, y < height)
    # Filters multiply differences from the centre, so that smooth regions lose no digits.
    differences, total = (), tl.zeros((RUN,), tl.float32)
    for t in tl.static_range(25):
        v, u = y + (t // 5 - 2), x + (t % 5 - 2)
        difference = load(image, strides, b, c, v, u, _inside(v, u, height, width)) - centre
        differences += (difference,)  # type: ignore[assignment]
        total += difference
    # A dense conv multiplies a NaN by its zero taps too. This is 0 or NaN, and does the same.
    poison = total * 0.0
    for k in tl.static_range(FILTERS):
        residual = poison + FLAT_RESPONSES[k] * centre
        for t in tl.static_range(25):
            if t != CENTRE and TAPS[k * 25 + t] != 0:
                residual += TAPS[k * 25 + t] * differences[t]
        tl.store(out + (plane * FILTERS + k) * area + pixel, residual, pixel < area)


@triton.jit
def srm_backward_kernel(grad, strides, grad_x, poison, channels, height, width, RUN: tl.constexpr):
    b, c, y, x, plane, area, pixel = _pixels(channels, height, width, RUN)
    first = at(grad, strides, b, c * FILTERS, y, x)
    by_filter, by_row = tl.cast(strides[1], tl.int64), tl.cast(strides[2], tl.int64)
    total, at_centre = tl.zeros((RUN,), tl.float32), tl.zeros((RUN,), tl.float32)
    for t in tl.static_range(25):
        inside = _inside(y - (t // 5 - 2), x - (t % 5 - 2), height, width)
        source = first - (t // 5 - 2) * by_row - (t % 5 - 2) * tl.cast(strides[3], tl.int64)
        for k in tl.static_range(FILTERS):
            if TAPS[k * 25 + t] != 0:
                value = tl.load(source + k * by_filter, inside, other=0).to(tl.float32)
                total += TAPS[k * 25 + t] * value
                if t == CENTRE:
                    at_centre += value
    tl.store(grad_x + plane * area + pixel, total, pixel < area)
    tl.store(poison + plane * area + pixel, at_centre * 0.0, pixel < area)


def _programs(x: Tensor, run: int) -> int:
    return x.shape[0] * x.shape[1] * triton.cdiv(x.shape[2] * x.shape[3], run)


def forward(x: Tensor, out: Tensor) -> None:
    run = _FORWARD_RUN
    launch(srm_kernel, _programs(x, run), x, x, x.stride(), out, *x.shape[1:], RUN=run)


def backward(grad: Tensor, grad_x: Tensor) -> None:
    run, poison = _BACKWARD_RUN, grad_x.new_empty(grad_x.shape)
    arguments = grad, grad.stride(), grad_x, poison, *grad_x.shape[1:]
    launch(srm_backward_kernel, _programs(grad_x, run), grad, *arguments, RUN=run)
    # A NaN reaches all 5×5 pixels, as in a dense conv, without loading 572 zero taps.
    grad_x += F.avg_pool2d(poison, 5, stride=1, padding=2)
