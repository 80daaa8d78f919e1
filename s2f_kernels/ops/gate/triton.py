"""LFA's gain on the GPU. A program owns the channels that share one weight, in every image.

With E the spectral energy summed over those channels, and w their weight:

    gain = ReLU(w · E · per_energy)    in the paper's variant
    gain = sigmoid(w · E)              in the authors' code, where per_energy is None

A gain is never negative, so gain·ReLU(y·scale + shift) = ReLU(y·(gain·scale) + gain·shift). The
kernel therefore scales only BatchNorm's scale and shift, for each image, and touches no pixel.
A weight's gradient is summed within its one program, so it needs no atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.tiles import launch, load_affine, padded

_TILE = 128  # images × channels at a time: one for each thread of the default four warps
_PARTS_PER_STEP = 8  # partial sums that a thread loads together, so that their waits overlap


@triton.jit
def _gain(weight, per_energy, energy, at, mask):
    """The gain [images,1], its slope against weight·level, and the level."""
    level = tl.sum(tl.load(energy + at, mask, other=0), 1, keep_dims=True)
    if per_energy is None:
        gain = tl.sigmoid(level * weight)
        slope = gain * (1 - gain)
    else:
        level *= per_energy
        gain = tl.where(level * weight < 0, 0.0, level * weight)
        slope = tl.where(level * weight <= 0, 0.0, 1.0)
    return gain, slope, level


@triton.jit
def _own_channels(weights, sharing, affine, channels, SHARING: tl.constexpr):
    member = tl.arange(0, SHARING)[None, :]
    c = tl.program_id(0) * sharing + member
    scale, shift, centre = load_affine(affine, 0, 0, c, channels)
    weight = tl.load(weights + tl.program_id(0)).to(tl.float32)
    return c, member < sharing, weight, scale, shift, centre


@triton.jit(do_not_specialize=["batch"])
def gate_kernel(
    weights, sharing, per_energy, affine, energy, gated, batch, channels, IMAGES: tl.constexpr,
    SHARING: tl.constexpr,
):  # fmt: skip
    c, owned, weight, scale, shift, centre = _own_channels(
        weights, sharing, affine, channels, SHARING
    )
    for start in range(0, batch, IMAGES):
        b = (start + tl.arange(0, IMAGES)[:, None]).to(tl.int64)
        mask = owned & (b < batch)
        gain, _, _ = _gain(weight, per_energy, energy, b * channels + c, mask)
        target = gated + b * 3 * channels + c
        tl.store(target, scale * gain, mask)
        tl.store(target + channels, shift * gain, mask)
        tl.store(target + 2 * channels, centre, mask)


@triton.jit(do_not_specialize=["batch", "parts"])
def gate_backward_kernel(
    weights, sharing, per_energy, affine, energy, grad_sums, sums, grad_energy, grad_weights, batch,
    channels, parts, IMAGES: tl.constexpr, SHARING: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    c, owned, weight, scale, shift, centre = _own_channels(
        weights, sharing, affine, channels, SHARING
    )
    by_weight = tl.zeros((IMAGES, 1), tl.float32)
    for start in range(0, batch, IMAGES):
        b = (start + tl.arange(0, IMAGES)[:, None]).to(tl.int64)
        mask, row = owned & (b < batch), b * 2 * channels + c
        by_scale = tl.zeros((IMAGES, SHARING), tl.float32)
        by_shift = tl.zeros((IMAGES, SHARING), tl.float32)
        for first in range(0, parts, PARTS):
            part = first + tl.arange(0, PARTS)[None, None, :]
            source, present = (
                grad_sums + row[:, :, None] * parts + part,
                mask[:, :, None] & (part < parts),
            )
            by_scale += tl.sum(tl.load(source, present, other=0), 2)
            by_shift += tl.sum(tl.load(source + channels * parts, present, other=0), 2)
        gain, slope, level = _gain(weight, per_energy, energy, b * channels + c, mask)
        tl.store(sums + row, by_scale * gain, mask)
        tl.store(sums + row + channels, by_shift * gain, mask)
        by_gain = by_scale * scale + by_shift * (shift + centre * scale)
        passed = tl.sum(tl.where(mask, by_gain, 0), 1, keep_dims=True) * slope
        by_level = passed * weight * (1.0 if per_energy is None else per_energy)
        tl.store(grad_energy + b * channels + c, by_level, mask)
        by_weight += tl.where(b < batch, passed * level, 0)
    tl.store(grad_weights + tl.program_id(0), tl.sum(by_weight))


def _tile(sharing: int) -> tuple[int, int]:
    return max(_TILE // padded(sharing), 1), padded(sharing)


def forward(
    weights: Tensor,
    sharing: int,
    per_energy: float | None,
    affine: Tensor,
    energy: Tensor,
    gated: Tensor,
) -> None:
    arguments = weights, sharing, per_energy, affine, energy, gated, *energy.shape, *_tile(sharing)
    launch(gate_kernel, weights.shape[0], energy, *arguments)


def backward(
    weights: Tensor,
    sharing: int,
    per_energy: float | None,
    affine: Tensor,
    energy: Tensor,
    grad_sums: Tensor,
    *gradients: Tensor,
) -> None:
    arguments = weights, sharing, per_energy, affine, energy, grad_sums, *gradients
    sizes = *energy.shape, grad_sums.shape[3], *_tile(sharing), _PARTS_PER_STEP
    launch(gate_backward_kernel, weights.shape[0], energy, *arguments, *sizes)
