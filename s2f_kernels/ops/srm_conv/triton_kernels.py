"""The folded 7×7 filter and its weight gradient, as matrix products on the tensor cores.

A program owns 32 outputs and one class of taps: the inner pixels, a side or a corner. It takes
every `shares`th tile of that class, where a tile is RUN windows along a row, or down a side.

    out[o, p] = Σ over k of (window at p − its centre)[k] · taps[k, o]
    grad_taps[k, o] = Σ over p of (window at p − its centre)[k] · grad[o, p]

A window is 8×8 packed pixels of 4 channels (see triton_taps.py), so k has 256 values. Taking the
centre off means that smooth images lose no digits. With uint8 pixels those differences are exact in
16 bits, and the other factor is split into as many 16-bit parts as the result's precision needs.

It is fast because SRM's 90 channels are never written, and because with uint8 pixels the products
are 16-bit and a window serves two pixels side by side, which halves the loads.
"""

import triton
import triton.language as tl

from s2f_kernels.ops.srm_conv.triton_taps import class_range, slot_class
from s2f_kernels.ops.tiles import (
    DITHER,
    at,
    factor,
    load_terms,
    moments_along,
    peel,
    product,
    store_parts,
    whole_gradient,
)


@triton.jit
def _own_tiles(rest, shares, SLOTS: tl.constexpr, batch, height, width, SPAN, RUN):
    """The slot, the range of tiles, and their layout. Inner slots come first: they take longest."""
    share, slot = peel(rest, shares)
    slot = SLOTS - 1 - slot
    kind = slot_class(slot)
    top, rows = class_range(kind // 3, height)
    left, columns = class_range(kind % 3, tl.cdiv(width, SPAN))
    down = (kind % 3 != 1).to(tl.int32)
    lines, length = tl.where(down == 1, columns, rows), tl.where(down == 1, rows, columns)
    runs = tl.cdiv(length, RUN)
    first = tl.where(slot < 8, share, (slot - 8) * shares + share)
    stride = tl.where(slot < 8, shares, (SLOTS - 8) * shares)
    return slot, first, batch * lines * runs, stride, (top, left, down, lines, length, runs)


@triton.jit
def _start(tile, layout, RUN):
    """The image, row and number of a tile's first window, and how many windows follow in line."""
    top, left, down, lines, length, runs = layout
    run, rest = peel(tile, runs)
    line, b = peel(rest, lines)
    along = run * RUN
    return b, top + line + along * down, left + along * (1 - down), length - along


@triton.jit
def _windows(packed, start, down, group, height, pitch, FORM, RUN: tl.constexpr):
    """The addresses [RUN,1] of a tile's windows, and which of them exist."""
    b, y, j, remaining = start
    plane, m = b.to(tl.int64) * ((FORM[0] + 3) // 4) + group, tl.arange(0, RUN)[:, None]
    first = packed + ((plane * (height + 7) + y) * pitch + j * FORM[2]) * 4
    return first + m * tl.where(down == 1, pitch * 4, FORM[2] * 4), m < remaining


@triton.jit
def _differences(starts, exists, centre, k, pitch, SPAN, dtype, PRECISION):
    """Entries k of the windows, less their centre. A zero tap must not meet a NaN."""
    row, column = k // 32, k % 32
    used = exists & (row < 7) & (column < 4 * (6 + SPAN))
    value = tl.load(starts + (row * pitch * 4 + column), used, other=0) - centre
    return value if SPAN == 2 else factor(value, dtype, PRECISION)


@triton.jit
def _centre(starts, exists, pitch, RUN: tl.constexpr, ENTRIES: tl.constexpr):
    pixel = tl.load(starts + (3 * pitch + 3) * 4 + tl.arange(0, 4)[None, :], exists, other=0)
    return tl.reshape(tl.broadcast_to(pixel[:, None, :], (RUN, ENTRIES // 4, 4)), (RUN, ENTRIES))


@triton.jit
def _pixels(strides, start, down, o, width, SPAN: tl.constexpr, RUN: tl.constexpr):
    """The offsets [32, RUN·SPAN] of a tile's pixels in an image, and which of them exist."""
    b, y, j, remaining = start
    h, m = peel(tl.arange(0, RUN * SPAN)[None, :], SPAN)
    x = m * (1 - down) * SPAN + h
    offsets = at(0, strides, b, 0, y, j * SPAN) + at(0, strides, 0, o, m * down, x)
    return offsets, (m < remaining) & (x < width - j * SPAN)


@triton.jit
def _tile_moments(result, valid, dtype: tl.constexpr):
    if dtype == tl.float32:
        return moments_along(1, result, None, 1, valid)
    else:  # a mean that cost these short sums digits would leave none in a half-precision output
        result = tl.where(valid, result, 0)
        count = tl.sum(valid.to(tl.float32), 1, keep_dims=True)
        return count, tl.sum(result, 1, keep_dims=True), tl.sum(result * result, 1, keep_dims=True)


@triton.jit(do_not_specialize=["batch", "height", "shares"])
def stem_kernel(
    packed, taps, bias, out, out_strides, moments, batch, height, width, pitch, shares,
    FORM: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr, SLOTS: tl.constexpr,
    RUN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    SPAN: tl.constexpr = FORM[2]
    GROUPS: tl.constexpr = (FORM[0] + 3) // 4
    BLOCKS: tl.constexpr = (FORM[1] + 31) // 32
    block, rest = peel(tl.program_id(0), BLOCKS)
    slot, first, tiles, stride, layout = _own_tiles(
        rest, shares, SLOTS, batch, height, width, SPAN, RUN
    )
    o, k = block * 32 + tl.arange(0, 32)[:, None], tl.arange(0, DEPTH)
    own_taps = taps + k[:, None] * (32 * SPAN) + tl.arange(0, 32 * SPAN)[None, :]
    count = tl.zeros((32, 1), tl.float64)
    total, squares = count, count
    for tile in range(first, tiles, stride):
        start = _start(tile, layout, RUN)
        sums = tl.zeros((RUN, 32 * SPAN), tl.float32)
        for group in range(GROUPS):
            starts, exists = _windows(packed, start, layout[2], group, height, pitch, FORM, RUN)
            centre = _centre(starts, exists, pitch, RUN, DEPTH)
            matrix = ((slot_class(slot) * GROUPS + group) * BLOCKS + block) * PARTS
            for step in range(256 // DEPTH):
                values = _differences(
                    starts, exists, centre, step * DEPTH + k[None, :], pitch, SPAN,
                    taps.dtype.element_ty, PRECISION,
                )  # fmt: skip
                for part in tl.static_range(PARTS):
                    own = tl.load(own_taps + ((matrix + part) * 256 + step * DEPTH) * (32 * SPAN))
                    sums = product(values, own, sums, PRECISION)
        result = tl.reshape(
            tl.permute(tl.reshape(sums, (RUN, 32, SPAN)), 1, 0, 2), (32, RUN * SPAN)
        )
        if bias is not None:
            result += tl.load(bias + o, o < FORM[1], other=0).to(tl.float32)
        offsets, valid = _pixels(out_strides, start, layout[2], o, width, SPAN, RUN)
        tl.store(out + offsets, result, valid & (o < FORM[1]))
        if moments is not None:
            more = _tile_moments(result, valid, out.dtype.element_ty)
            count, total, squares = count + more[0], total + more[1], squares + more[2]
    if moments is not None:
        store_parts(moments, (count, total, squares), o, FORM[1], rest, SLOTS * shares)


@triton.jit(do_not_specialize=["batch", "height", "shares"])
def stem_grad_taps_kernel(
    packed, grad, grad_strides, out, out_strides, terms, by_share, batch, height, width, pitch,
    shares, FORM: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr, SLOTS: tl.constexpr,
    RUN: tl.constexpr,
):  # fmt: skip
    """A program keeps all taps of one group and block of outputs in registers."""
    SPAN: tl.constexpr = FORM[2]
    GROUPS: tl.constexpr = (FORM[0] + 3) // 4
    BLOCKS: tl.constexpr = (FORM[1] + 31) // 32
    dtype: tl.constexpr = tl.bfloat16 if SPAN == 2 else grad.dtype.element_ty
    matrix, rest = peel(tl.program_id(0), GROUPS * BLOCKS)
    block, group = peel(matrix, BLOCKS)
    slot, first, tiles, stride, layout = _own_tiles(
        rest, shares, SLOTS, batch, height, width, SPAN, RUN
    )
    o, k = block * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 256)
    constant, slope = load_terms(terms, o, FORM[1])
    total = tl.zeros((256, 32 * SPAN), tl.float32)
    for tile in range(first, tiles, stride):
        start = _start(tile, layout, RUN)
        starts, exists = _windows(packed, start, layout[2], group, height, pitch, FORM, RUN)
        centre = _centre(starts, exists, pitch, RUN, 256)
        values = _differences(starts, exists, centre, k[None, :], pitch, SPAN, dtype, PRECISION)
        offsets, valid = _pixels(grad_strides, start, layout[2], o, width, SPAN, RUN)
        out_offsets, _ = _pixels(out_strides, start, layout[2], o, width, SPAN, RUN)
        valid &= o < FORM[1]
        grads = whole_gradient(grad, out, offsets, out_offsets, constant, slope, valid)
        grads = tl.permute(tl.reshape(grads, (32, RUN, SPAN)), 1, 0, 2)
        grads = tl.reshape(grads, (RUN, 32 * SPAN))
        for _part in tl.static_range(PARTS):
            rounded = factor(grads, dtype, PRECISION)
            grads -= rounded.to(tl.float32)
            total = product(tl.trans(values), rounded, total, PRECISION)
    own = ((rest % shares) * SLOTS + slot).to(tl.int64) * (GROUPS * BLOCKS) + matrix
    entries = k[:, None] * (32 * SPAN) + tl.arange(0, 32 * SPAN)[None, :]
    tl.store(by_share + own * (256 * 32 * SPAN) + entries, total / DITHER)
