"""The stem's gradient for its input, which saliency maps ask for and training does not.

A program owns a run of pixels in one row, and gathers what the 49 outputs around each send back:

    grad_x[c, p] = Σ over outputs o and the 7×7 offsets t of taps[class of p − t][c, t, o]
                   · grad[o, p − t]

fold.py explains the classes of taps. Each offset is a matrix product on the tensor cores. The 30
residuals per channel never exist, and gathering needs no atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.operands import OutputGradient
from s2f_kernels.ops.tiles import (
    DITHER,
    at,
    blocks,
    gradient_arguments,
    launch,
    load_gradient,
    peel,
    product,
)

_RUN, _WARPS = 64, 8  # pixels of a program, and warps enough to leave a thread only four sums
_INPUTS = 16  # the narrowest tile of the tensor cores, since images have few channels
_OUTPUTS = 32  # the paper's width, which then takes one product for each offset


@triton.jit
def _edge_class(i, size):
    """0 at the first position, 2 at the last, and 1 between."""
    return tl.where(i == 0, 0, tl.where(i == size - 1, 2, 1))


@triton.jit
def stem_grad_input_kernel(
    grad, grad_strides, out, out_strides, terms, taps, grad_x, grad_x_strides, channels, outputs,
    height, width, RUN: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = grad.dtype.element_ty
    block, rest = peel(tl.program_id(0), tl.cdiv(channels, INPUTS))
    run, rest = peel(rest, tl.cdiv(width, RUN))
    y, b = peel(rest, height)
    c = (block * INPUTS + tl.arange(0, INPUTS))[None, :]
    x = (run * RUN + tl.arange(0, RUN))[:, None]
    total = tl.zeros((RUN, INPUTS), tl.float32)
    for step in range(tl.cdiv(outputs, OUTPUTS) * 49):
        t, output_block = peel(tl.cast(step, tl.int32), 49)
        o = output_block * OUTPUTS + tl.arange(0, OUTPUTS)
        v, shift = y - (t // 7 - 3), t % 7 - 3
        u = x - shift
        inside = (u >= 0) & (u < width) & (o < outputs)[None, :] & (v >= 0) & (v < height)
        grads = load_gradient(
            grad, grad_strides, out, out_strides, terms, outputs, b, o[None, :], v, u, inside
        )
        start, stop = run * RUN - shift, (run + 1) * RUN - shift
        for side in range(tl.where(start <= 0, 0, 1), tl.where(stop >= width, 3, 2)):
            row = ((_edge_class(v, height) * 3 + side) * channels + c) * 49 + t
            mask = (c < channels) & (o < outputs)[:, None]
            own = tl.load(taps + row * outputs + o[:, None], mask, other=0)
            pixels = tl.where(_edge_class(u, width) == side, grads, 0)
            total = product(pixels.to(dtype), own.to(dtype), total, "exact")
    tl.store(at(grad_x, grad_x_strides, b, c, y, x), total / DITHER, (c < channels) & (x < width))


def grad_input(gradient: OutputGradient, taps: Tensor, grad_x: Tensor) -> None:
    batch, channels, height, width = grad_x.shape
    sizes = channels, *gradient.grad.shape[1:], _RUN, _INPUTS, _OUTPUTS
    arguments = *gradient_arguments(gradient), taps, grad_x, grad_x.stride(), *sizes
    programs = batch * height * blocks(width, _RUN) * blocks(channels, _INPUTS)
    launch(stem_grad_input_kernel, programs, grad_x, *arguments, num_warps=_WARPS, num_stages=1)
