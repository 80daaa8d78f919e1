"""BatchNorm's scale and shift, the activation and the pool on the GPU.

A program owns a tile of 8 rows, 64 pixels and 32 channels of what it writes.

    out = mean over the pool's window of clamp(x·scale + shift, low, high)

Without a pool the window is one pixel. Backward, p is the gradient spread over the window, and zero
where the clamp held. Then grad_x = p·scale plus BatchNorm's terms, and the same loop sums
Σp·(x − centre) and Σp for BatchNorm's own gradient.

It is fast because three layers make one pass: every tensor is read or written once, 16 bytes a
thread. A planar input turns channels-last on the way, in shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.operands import Activated
from s2f_kernels.ops.tiles import (
    NO_SPILLS,
    activate,
    affine_step,
    at,
    blocks,
    bounds_of,
    launch,
    load,
    load_affine,
    load_row,
    peel,
    store_parts,
    unless_clamped,
)

_ROWS = 8  # share one load of the scales and one reduction of the sums
_CHANNELS = 32  # the paper's width, so that a row of a channels-last tile is contiguous
_PIXELS, _WARPS = 64, 8  # eight values a thread, which is 16 bytes in half precision
TILE = {"TILE": (_ROWS, _PIXELS, _CHANNELS), "num_warps": _WARPS}


@triton.jit
def own_tile(channels, height, width, TILE: tl.constexpr):
    """Image, channels [1,32], first and end row, pixels [64,1], and the part of its image."""
    block, rest = peel(tl.program_id(0), tl.cdiv(channels, TILE[2]))
    runs = tl.cdiv(width, TILE[1])
    parts = runs * tl.cdiv(height, TILE[0])
    part, b = peel(rest, parts)
    run, band = peel(part, runs)
    c, x = block * TILE[2] + tl.arange(0, TILE[2]), run * TILE[1] + tl.arange(0, TILE[1])
    top = band * TILE[0]
    return b, c[None, :], top, tl.minimum(top + TILE[0], height), x[:, None], part, parts


def tile_counts(x: Tensor) -> tuple[int, int]:
    """How many programs cover x, and how many of them share one image and channel."""
    batch, channels, height, width = x.shape
    per_image = blocks(height, _ROWS) * blocks(width, _PIXELS)
    return batch * per_image * blocks(channels, _CHANNELS), per_image


@triton.jit
def norm_relu_kernel(
    raw, strides, affine, affine_step, out, out_strides, channels, height, width,
    BOUNDS: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """WINDOW is 3 along an axis that is pooled, and else 1."""
    ROWS: tl.constexpr = WINDOW[0]
    COLUMNS: tl.constexpr = WINDOW[1]
    out_height, out_width = tl.cdiv(height, ROWS // 2 + 1), tl.cdiv(width, COLUMNS // 2 + 1)
    b, c, top, end, x, _, _ = own_tile(channels, out_height, out_width, TILE)
    scale, shift, _ = load_affine(affine, affine_step, b, c, channels)
    mask = (c < channels) & (x < (width if COLUMNS == 1 else out_width))
    for y in range(top, end):
        total = tl.full((TILE[1], TILE[2]), 0, tl.float32)
        for t in tl.static_range(ROWS * COLUMNS):
            v = y if ROWS == 1 else 2 * y + (t // COLUMNS - 1)
            u = x if COLUMNS == 1 else 2 * x + (t % COLUMNS - 1)
            inside = mask & (u >= 0) & (u < width) & (v >= 0) & (v < height)
            value = activate(load(raw, strides, b, c, v, u, inside), scale, shift, BOUNDS)
            total += tl.where(inside, value, 0)
        tl.store(at(out, out_strides, b, c, y, x), total * (1 / (ROWS * COLUMNS)), mask)


@triton.jit
def norm_relu_backward_kernel(
    raw, strides, affine, affine_step, grad, grad_strides, terms, grad_x, grad_x_strides, sums,
    channels, height, width, factor, BOUNDS: tl.constexpr, POOL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    b, c, top, end, x, part, parts = own_tile(channels, height, width, TILE)
    scale, shift, centre = load_affine(affine, affine_step, b, c, channels)
    mask = (c < channels) & (x < width)
    by_scale = tl.full((TILE[1], TILE[2]), 0, tl.float32)
    by_shift = tl.full((TILE[1], TILE[2]), 0, tl.float32)
    for y in range(top, end):
        if POOL:  # an odd row or column lies in two windows, an even one in one
            spread = tl.full((TILE[1], TILE[2]), 0, tl.float32)
            for t in tl.static_range(4):
                v, u = y // 2 + t // 2, x // 2 + t % 2
                inside = mask & (2 * u < width) & (x % 2 >= t % 2)
                inside &= (2 * v < height) & (y % 2 >= t // 2)
                spread += load(grad, grad_strides, b, c, v, u, inside)
        else:
            spread = load(grad, grad_strides, b, c, y, x, mask)
        value = load(raw, strides, b, c, y, x, mask)
        passed = unless_clamped(spread * factor, value, scale, shift, BOUNDS)
        by_scale += passed * (value - centre)
        by_shift += passed
        if grad_x is not None:
            result = passed * scale
            if terms is not None:
                result += load_row(terms, 0, c, channels) + load_row(terms, 1, c, channels) * value
            tl.store(at(grad_x, grad_x_strides, b, c, y, x), result, mask)
    if sums is not None:
        rows = tl.sum(by_scale, 0, keep_dims=True), tl.sum(by_shift, 0, keep_dims=True)
        store_parts(sums + b.to(tl.int64) * 2 * channels * parts, rows, c, channels, part, parts)


def average(source: Activated, window: tuple[int, int], out: Tensor) -> None:
    x = source.x
    arguments = x, x.stride(), source.affine, affine_step(source), out, out.stride(), *x.shape[1:]
    launch(norm_relu_kernel, tile_counts(out)[0], x, *arguments, bounds_of(source), window, **TILE)


def forward(source: Activated, pool: bool, out: Tensor) -> None:
    average(source, (3, 3) if pool else (1, 1), out)


def backward(
    source: Activated,
    pool: bool,
    grad: Tensor,
    terms: Tensor | None,
    grad_x: Tensor | None,
    with_sums: bool,
    factor: float = 1.0,
) -> Tensor | None:
    """Of `grad` times `factor`."""
    x = source.x
    shape, (programs, parts) = x.shape, tile_counts(x)
    sums = x.new_empty((shape[0], 2, shape[1], parts), dtype=torch.float32) if with_sums else None
    launch(
        norm_relu_backward_kernel, programs, x, x, x.stride(), source.affine, affine_step(source),
        grad, grad.stride(), terms, grad_x, None if grad_x is None else grad_x.stride(), sums,
        *shape[1:], factor / 9 if pool else factor, bounds_of(source), pool, **TILE, **NO_SPILLS,
    )  # fmt: skip
    return sums
