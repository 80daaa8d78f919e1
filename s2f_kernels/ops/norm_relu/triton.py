"""BatchNorm's affine map, the activation and the pool on the GPU.

A program owns a tile of a few rows, 64 pixels and 32 channels. Every tensor is read or written
once, 16 bytes a thread; a planar input turns channels-last on the way, in shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.norm_relu.reference import Activated
from s2f_kernels.ops.tiles import NO_SPILLS, at, launch, load, peel, store_sums

ROWS, PIXELS, CHANNELS = tl.constexpr(8), tl.constexpr(64), tl.constexpr(32)
WARPS = 8


@triton.jit
def own_tile(channels, height, width):
    """Image, channels [32], first row, pixels [64], and the tile's number apart from channels."""
    block, part = peel(tl.program_id(0), tl.cdiv(channels, CHANNELS))
    across, rest = peel(part, tl.cdiv(width, PIXELS))
    down, b = peel(rest, tl.cdiv(height, ROWS))
    c, x = block * CHANNELS + tl.arange(0, CHANNELS), across * PIXELS + tl.arange(0, PIXELS)
    return b, c, down * ROWS, x, part


def tile_counts(x: Tensor) -> tuple[int, int]:
    """How many programs cover x, and how many of them share one image and channel."""
    per_image = triton.cdiv(x.shape[2], ROWS.value) * triton.cdiv(x.shape[3], PIXELS.value)
    return x.shape[0] * per_image * triton.cdiv(x.shape[1], CHANNELS.value), per_image


@triton.jit
def _load_affine(affine, strides, b, c, channels):
    scale = affine + b.to(tl.int64) * strides[0] + c * strides[2]
    mask = c < channels
    return tl.load(scale, mask, other=0), tl.load(scale + strides[1], mask, other=0)


@triton.jit
def _clamp(z, low, high):
    return tl.where(z < low, low, tl.where(z > high, high, z))  # keeps NaN


@triton.jit
def forward_kernel(
    raw, strides, affine, affine_strides, low, high, out, out_strides,
    channels, height, width, out_height, out_width, POOL: tl.constexpr,
):  # fmt: skip
    b, c, top, x, _ = own_tile(channels, out_height, out_width)
    c, x = c[None, :], x[:, None]
    scale, shift = _load_affine(affine, affine_strides, b, c, channels)
    mask = (c < channels) & (x < out_width)
    for y in range(top, tl.minimum(top + ROWS, out_height)):
        if POOL:
            result = tl.zeros((PIXELS, CHANNELS), tl.float32)
            for t in tl.static_range(9):
                v, u = 2 * y + (t // 3 - 1), 2 * x + (t % 3 - 1)
                inside = mask & (u >= 0) & (u < width) & (v >= 0) & (v < height)
                z = load(raw, strides, b, c, v, u, inside) * scale + shift
                result += tl.where(inside, _clamp(z, low, high), 0)
            result *= 1 / 9
        else:
            result = _clamp(load(raw, strides, b, c, y, x, mask) * scale + shift, low, high)
        tl.store(at(out, out_strides, b, c, y, x), result, mask)


@triton.jit
def backward_kernel(
    raw, strides, affine, affine_strides, low, high, grad, grad_strides, grad_x, grad_x_strides,
    parts, channels, height, width, out_height, out_width, factor, POOL: tl.constexpr,
):  # fmt: skip
    b, own_channels, top, x, part = own_tile(channels, height, width)
    c, x = own_channels[None, :], x[:, None]
    scale, shift = _load_affine(affine, affine_strides, b, c, channels)
    mask = (c < channels) & (x < width)
    by_scale = tl.zeros((PIXELS, CHANNELS), tl.float32)
    by_shift = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for y in range(top, tl.minimum(top + ROWS, height)):
        if POOL:  # an odd row or column lies in two windows, an even one in one
            spread = tl.zeros((PIXELS, CHANNELS), tl.float32)
            for t in tl.static_range(4):
                v, u = y // 2 + t // 2, x // 2 + t % 2
                inside = mask & (u < out_width) & (x % 2 >= t % 2)
                inside &= (v < out_height) & (y % 2 >= t // 2)
                spread += load(grad, grad_strides, b, c, v, u, inside)
        else:
            spread = load(grad, grad_strides, b, c, y, x, mask)
        value = load(raw, strides, b, c, y, x, mask)
        z = value * scale + shift
        passed = tl.where((z <= low) | (z >= high), 0, spread * factor)
        by_scale += passed * value
        by_shift += passed
        tl.store(at(grad_x, grad_x_strides, b, c, y, x), passed * scale, mask)
    store_sums(parts, part, channels, own_channels, tl.sum(by_scale, 0), tl.sum(by_shift, 0))


def _source_arguments(source: Activated) -> tuple[object, ...]:
    x, affine, low, high = source
    assert affine is not None
    return x, x.stride(), affine, affine.stride(), low, high


def forward(source: Activated, pool: bool, out: Tensor) -> None:
    sizes = *source.x.shape[1:], *out.shape[2:]
    arguments = *_source_arguments(source), out, out.stride(), *sizes
    launch(forward_kernel, tile_counts(out)[0], out, *arguments, POOL=pool, num_warps=WARPS)


def backward(
    source: Activated,
    pool: bool,
    grad: Tensor,
    grad_x: Tensor,
    grad_affine: Tensor,
    factor: float = 1.0,
) -> None:
    """Of `grad` times `factor`."""
    programs, per_image = tile_counts(grad_x)
    parts = grad_affine.new_empty(len(grad), per_image, *grad_affine.shape[1:])
    gradients = grad, grad.stride(), grad_x, grad_x.stride(), parts
    arguments = *_source_arguments(source), *gradients, *grad_x.shape[1:], *grad.shape[2:]
    factor = factor / 9 if pool else factor
    launch(
        backward_kernel, programs, grad, *arguments, factor, POOL=pool, num_warps=WARPS, **NO_SPILLS
    )
    torch.sum(parts, 1, out=grad_affine)
