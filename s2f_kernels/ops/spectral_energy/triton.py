"""What library_fft.py does to cuFFT's half spectra X on the GPU, in one pass for each direction.

Forward, a program owns a plane. Backward, it owns a few bins in all planes of a group. Real input
has |X[k]| = |X[−k]|, so with the mask's weights w folded to w[k] + w[−k], half the bins suffice:

    energy = scale · Σ over k of |X[k]| · folded[k]
    X[k] ← grad · scale · folded[k] / 2 · X[k] / |X[k]|, whose inverse FFT is the input's gradient
    grad_w[k] = grad_w[−k] = scale · Σ over the group's planes of grad · |X[k]|

It is fast because the shift is done in the addresses, no magnitude is stored, and the gradient
overwrites the spectrum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.tiles import at, blocks, launch, peel

_BINS = 1024  # at a time, of one plane: eight for each thread of the default four warps
# As many backward, but few of each plane: one program sums a weight's gradient, without atomics.
_PLANES, _BINS_ACROSS_PLANES = 16, 64


@triton.jit
def _bins(index, weights, height, width):
    """Row and column, the places of k and −k in a centred mask, and the sum of their weights."""
    v, u = peel(index, width // 2 + 1)
    own = (u + height // 2) % height * width + (v + width // 2) % width
    mirror = (height - u + height // 2) % height * width + (width - v + width // 2) % width
    folded = tl.load(weights + own, u < height, other=0) + tl.load(
        weights + mirror, u < height, other=0
    )
    return u, v, own, mirror, folded


@triton.jit
def _load(address, mask):
    real, imaginary = tl.load(address, mask, other=0), tl.load(address + 1, mask, other=0)
    return real, imaginary, tl.sqrt(real * real + imaginary * imaginary)


@triton.jit
def spectrum_weigh_kernel(
    half, strides, weights, scale, energy, channels, per_group, height, width, BINS: tl.constexpr
):
    """A program owns a plane."""
    c, b = peel(tl.program_id(0), channels)
    weights += (c // per_group).to(tl.int64) * height * width
    total = tl.zeros((BINS,), tl.float32)
    for start in range(0, height * (width // 2 + 1), BINS):
        u, v, _, _, folded = _bins(start + tl.arange(0, BINS), weights, height, width)
        magnitude = _load(at(half, strides, b, c, u, v), u < height)[2]
        # A column that is its own mirror image holds both bins of each pair.
        total += magnitude * folded * tl.where(2 * v % width == 0, 0.5, 1.0)
    tl.store(energy + tl.program_id(0), tl.sum(total) * scale)


@triton.jit(do_not_specialize=["batch"])
def spectrum_phases_kernel(
    half, strides, weights, scale, grad, grad_weights, batch, channels, per_group, height, width,
    PLANES: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    """A program owns a few bins in all planes of a group, and turns each into its gradient."""
    chunk, group = peel(tl.program_id(0), tl.cdiv(height * (width // 2 + 1), BINS))
    start = group.to(tl.int64) * height * width
    index = chunk * BINS + tl.arange(0, BINS)[None, :]
    u, v, own, mirror, folded = _bins(index, weights + start, height, width)
    total = tl.zeros((PLANES, BINS), tl.float32)
    for first in range(0, batch * per_group, PLANES):
        member, b = peel(first + tl.arange(0, PLANES)[:, None], per_group)
        c, mask = group * per_group + member, (b < batch) & (u < height)
        factor = tl.load(grad + b.to(tl.int64) * channels + c, b < batch, other=0) * scale
        address = at(half, strides, b, c, u, v)
        real, imaginary, magnitude = _load(address, mask)
        total += factor * magnitude
        weight = tl.where(magnitude == 0, 0, factor * folded * 0.5 / magnitude)
        tl.debug_barrier()  # other threads may load the bins that this one overwrites
        tl.store(address, real * weight, mask)
        tl.store(address + 1, imaginary * weight, mask)
    if grad_weights is not None:
        sums = tl.sum(total, 0, keep_dims=True)
        tl.store(grad_weights + start + own, sums, u < height)
        tl.store(grad_weights + start + mirror, sums, (u < height) & (2 * v % width != 0))


def _common(
    half: Tensor, weights: Tensor, scale: float
) -> tuple[tuple[object, ...], tuple[int, ...]]:
    parts, (groups, height, width) = torch.view_as_real(half), weights.shape
    channels = half.shape[1]
    return (parts, parts.stride()[:4], weights, scale), (
        channels,
        channels // groups,
        height,
        width,
    )


def weigh(half: Tensor, weights: Tensor, scale: float) -> Tensor:
    energy, (inputs, sizes) = weights.new_empty(half.shape[:2]), _common(half, weights, scale)
    launch(spectrum_weigh_kernel, energy.numel(), weights, *inputs, energy, *sizes, _BINS)
    return energy


def to_phases(
    half: Tensor, weights: Tensor, scale: float, grad: Tensor, needs_weights: bool
) -> Tensor | None:
    inputs, sizes = _common(half, weights, scale)
    grad_weights = torch.empty_like(weights) if needs_weights else None
    programs = len(weights) * blocks(half.shape[2] * half.shape[3], _BINS_ACROSS_PLANES)
    arguments = *inputs, grad.contiguous(), grad_weights, len(half), *sizes
    launch(spectrum_phases_kernel, programs, weights, *arguments, _PLANES, _BINS_ACROSS_PLANES)
    return grad_weights
