"""What the Triton kernels share: the launch, 64-bit addressing, and BatchNorm's loads and sums."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.statistics import OutputGradient

# For kernels where ptxas, given no limit, spills a few registers to fit one more block.
NO_SPILLS = {"maxnreg": 255}

# What BatchNorm adds to a gradient is often less than half a step of bfloat16, so rounding the sum
# would give the gradient back unchanged. load_gradient scales it off that grid first, which makes
# the rounding unbiased. Whoever uses the result divides by this again.
DITHER = tl.constexpr(0.618034)


def launch(kernel: Any, programs: int, on: Tensor, *args: Any, **options: Any) -> None:
    """Runs on the current stream of `on`'s device. Grid x alone is used: y and z stop at 65,535."""
    with torch.cuda.device_of(on):
        kernel[(programs,)](*args, **options)


def gradient_arguments(gradient: OutputGradient) -> tuple[Any, ...]:
    """The five arguments that load_gradient takes first."""
    grad, y, grad_sums = gradient
    if y is None or grad_sums is None:
        return grad, grad.stride(), None, grad.stride(), None
    return grad, grad.stride(), y, y.stride(), grad_sums.contiguous()


@triton.jit
def peel(index, count):
    """Splits an index into its position among `count`, and what is left."""
    return index % count, index // count


@triton.jit
def at(pointer, strides, b, c, y, x):
    """Addresses in a [B,C,H,W] tensor. The indices broadcast against each other."""
    row = tl.cast(b, tl.int64) * strides[0] + tl.cast(y, tl.int64) * strides[2]
    return pointer + row + tl.cast(c, tl.int64) * strides[1] + tl.cast(x, tl.int64) * strides[3]


@triton.jit
def load(pointer, strides, b, c, y, x, mask):
    return tl.load(at(pointer, strides, b, c, y, x), mask, other=0).to(tl.float32)


@triton.jit
def load_gradient(grad, grad_strides, out, out_strides, grad_sums, channels, b, c, y, x, mask):
    """An OutputGradient times DITHER, in float32, and zero outside the mask."""
    total = load(grad, grad_strides, b, c, y, x, mask)
    if grad_sums is not None:
        constant = tl.load(grad_sums + c, c < channels, other=0).to(tl.float32)
        slope = 2 * tl.load(grad_sums + channels + c, c < channels, other=0).to(tl.float32)
        total += tl.where(mask, constant + slope * load(out, out_strides, b, c, y, x, mask), 0)
    return total * DITHER


@triton.jit
def store_sums(parts, part, channels, c, first, second):
    """Writes parts[part, :, c]. Adding the parts up afterwards, not atomically, is repeatable."""
    target = parts + tl.cast(part, tl.int64) * 2 * channels + c
    tl.store(target, first, c < channels)
    tl.store(target + channels, second, c < channels)
