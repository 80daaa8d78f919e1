"""The folded 7×7 filter and its weight gradient, as matrix products on the tensor cores.

A program owns a block of outputs, and a share of the tiles of one class of taps: the inner pixels,
a side or a corner. A tile is the class's next RUN windows, across rows and images.

    out[o, p] = Σ over k of (window at p − its centre)[k] · taps[k, o]
    grad_taps[k, o] = Σ over p of (window at p − its centre)[k] · grad[o, p]

A window is 8×8 packed pixels of 4 channels (see triton_taps.py), so k has 256 values. Taking the
centre off means that smooth images lose no digits. With uint8 pixels those differences are exact in
16 bits, and the other factor is split into as many 16-bit parts as the result's precision needs.

It is fast because SRM's 90 channels are never written and the taps stay on the chip, and because
with uint8 pixels the products are 16-bit and a window serves 2×2 pixels, which quarters the loads.
"""

import triton
import triton.language as tl

from s2f_kernels.ops.srm_conv.triton_taps import CENTRE, class_range, column_of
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
def _class_of(kind, images, height, width, SPAN: tl.constexpr):
    """Its first window's row and column, its rows and columns in an image, and all its windows."""
    top, rows = class_range(kind // 3, tl.cdiv(height, SPAN))
    left, columns = class_range(kind % 3, tl.cdiv(width, SPAN))
    return top, left, tl.maximum(rows, 1), tl.maximum(columns, 1), images * rows * columns


@triton.jit
def _shares_before(kind, images, height, width, share, SPAN: tl.constexpr, RUN: tl.constexpr):
    earlier = tl.arange(0, 16)
    windows = _class_of(earlier, images, height, width, SPAN)[4]
    return tl.sum(tl.where(earlier < kind, tl.cdiv(windows, RUN * share), 0))


@triton.jit
def _own_tiles(number, images, height, width, share, SPAN: tl.constexpr, RUN: tl.constexpr):
    """Of the share with this number: its class, that class's layout, and its first and end tile."""
    kind, first = number * 0, number.to(images.dtype)
    for earlier in tl.static_range(8):
        windows = _class_of(tl.cast(earlier, tl.int32), images, height, width, SPAN)[4]
        shares = tl.cdiv(windows, RUN * share)
        is_past = (kind == earlier) & (first >= shares)
        kind, first = tl.where(is_past, kind + 1, kind), tl.where(is_past, first - shares, first)
    layout = _class_of(kind, images, height, width, SPAN)
    return kind, layout, first * share, tl.minimum((first + 1) * share, tl.cdiv(layout[4], RUN))


@triton.jit
def _advanced(start, steps, count, RUN: tl.constexpr):
    """peel(start + steps, count) for fewer than RUN ≤ 128 steps, by a product and no division."""
    divisor = tl.minimum(count, RUN)
    laps = tl.maximum(start + (divisor - count) + steps, 0) * (65536 // divisor + 1) >> 16
    return start + steps - laps * count, laps


@triton.jit
def _place(tile, m, layout, SPAN: tl.constexpr, RUN: tl.constexpr):
    """The image, row and column of the first pixel of a tile's window m, and whether it exists."""
    top, left, rows, columns, windows = layout
    j, rest = peel(tile * RUN, columns)
    i, b = peel(rest, rows)
    j, lower = _advanced(j.to(tl.int32), m, columns, RUN)
    i, later = _advanced(i.to(tl.int32), lower, rows, RUN)
    return b + later, (top + i) * SPAN, (left + j) * SPAN, m < windows - tile * RUN


@triton.jit
def _starts(packed, place, group, height, pitch, FORM: tl.constexpr):
    b, y, x, _ = place
    plane = b.to(tl.int64) * ((FORM[0] + 3) // 4) + group
    return packed + ((plane * (height + 7) + y) * pitch + x) * 4


@triton.jit
def _centre(starts, exists, pitch, RUN: tl.constexpr, ENTRIES: tl.constexpr):
    pixel = tl.load(starts + (3 * pitch + 3) * 4 + tl.arange(0, 4)[None, :], exists, other=0)
    return tl.reshape(tl.broadcast_to(pixel[:, None, :], (RUN, ENTRIES // 4, 4)), (RUN, ENTRIES))


@triton.jit
def _differences(starts, exists, centre, k, pitch, SPAN: tl.constexpr, dtype, PRECISION):
    """Entries k of the windows, less their centre. A zero tap must not meet a NaN."""
    row, column = k // 32, k % 32
    used = exists if SPAN == 2 else exists & (row < 7) & (column < 4 * 7)
    value = tl.load(starts + (row * pitch * 4 + column), used, other=0)
    value -= tl.where(k // 4 == CENTRE, 0, centre)
    return value if SPAN == 2 else factor(value, dtype, PRECISION)


@triton.jit
def _results(first, BLOCK: tl.constexpr, SPAN: tl.constexpr):
    """The output, and the pixel's row and column in its window, for each column of a product."""
    across, rest = peel(tl.arange(0, SPAN * BLOCK * SPAN)[None, :], SPAN)
    o, down = peel(rest, BLOCK)
    return first + o, down, across


@triton.jit
def _pixels(
    strides, tile, layout, first, height, width, FORM: tl.constexpr, RUN: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Offsets [(down, output), (window, across)] of a tile's pixels, and which of them exist."""
    SPAN: tl.constexpr = FORM[2]
    o, down = peel(tl.arange(0, SPAN * BLOCK)[:, None], BLOCK)
    across, m = peel(tl.arange(0, RUN * SPAN)[None, :], SPAN)
    b, y, x, exists = _place(tile, m, layout, SPAN, RUN)
    offsets = at(0, strides, b, 0, y, x + across) + at(0, strides, 0, first + o, down, 0)
    exists &= (x + across < width) & (down < height - y)
    return offsets, exists if FORM[1] % BLOCK == 0 else exists & (first + o < FORM[1])


@triton.jit
def _over_a_window(values, RUN: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr):
    """Adds up a window's pixels, which one thread holds."""
    return tl.sum(tl.sum(tl.reshape(values, (RUN, SPAN, BLOCK, SPAN)), 3), 1)


@triton.jit
def _load_taps(taps, matrix, columns, PARTS: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr):
    """By step of DEPTH entries, and by part."""
    k, found = tl.arange(0, DEPTH)[:, None], ()
    for i in tl.static_range(256 // DEPTH * PARTS):
        row = (matrix * PARTS + i % PARTS) * 256 + i // PARTS * DEPTH + k
        found += (tl.load(taps + row * (32 * SPAN * SPAN) + columns),)
    return found


@triton.jit(do_not_specialize=["shares", "batch", "height", "share", "pixels"])
def stem_kernel(
    packed, taps, bias, out, out_strides, moments, shares, batch, height, width, pitch, share,
    pixels, FORM: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr, RUN: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = FORM[1]
    SPAN: tl.constexpr = FORM[2]
    GROUPS: tl.constexpr = (FORM[0] + 3) // 4
    BLOCKS: tl.constexpr = (OUTPUTS + 31) // 32
    DEPTH: tl.constexpr = 32 * SPAN
    dtype: tl.constexpr = out.dtype.element_ty
    block, number = peel(tl.program_id(0), (OUTPUTS + BLOCK - 1) // BLOCK)
    images, first = batch.to(pixels.dtype), block * BLOCK
    kind, layout, start, end = _own_tiles(number, images, height, width, share, SPAN, RUN)
    o, down, across = _results(first, BLOCK, SPAN)
    columns, matrix = column_of(o % 32, down, across, SPAN), kind * GROUPS * BLOCKS + first // 32
    if GROUPS == 1:
        own = _load_taps(taps, matrix, columns, PARTS, SPAN, DEPTH)
    if dtype == tl.float32:
        count = tl.zeros((1, BLOCK), tl.float64)
    else:  # a mean that cost these short sums digits would leave none in a half-precision output
        count = tl.zeros((RUN, 1), tl.float32)
    total = tl.zeros((count.shape[0], BLOCK), count.dtype)
    squares = total
    for tile in range(start, end):
        place = _place(tile, tl.arange(0, RUN)[:, None], layout, SPAN, RUN)
        sums = tl.zeros((RUN, SPAN * BLOCK * SPAN), tl.float32)
        for group in range(GROUPS):
            starts = _starts(packed, place, group, height, pitch, FORM)
            centre = _centre(starts, place[3], pitch, RUN, DEPTH)
            if GROUPS > 1:
                own = _load_taps(taps, matrix + group * BLOCKS, columns, PARTS, SPAN, DEPTH)
            for step in tl.static_range(256 // DEPTH):
                k = step * DEPTH + tl.arange(0, DEPTH)[None, :]
                values = _differences(
                    starts, place[3], centre, k, pitch, SPAN, taps.dtype.element_ty, PRECISION
                )
                for part in tl.static_range(PARTS):
                    sums = product(values, own[step * PARTS + part], sums, PRECISION)
        if bias is not None:
            sums += tl.load(bias + o, o < OUTPUTS, other=0).to(tl.float32)
        result = tl.permute(tl.reshape(sums.to(dtype), (RUN, SPAN * BLOCK, SPAN)), 1, 0, 2)
        offsets, exists = _pixels(out_strides, tile, layout, first, height, width, FORM, RUN, BLOCK)
        tl.store(out + offsets, tl.reshape(result, (SPAN * BLOCK, RUN * SPAN)), exists)
        if moments is not None:
            rows, wide = tl.minimum(height - place[1], SPAN), tl.minimum(width - place[2], SPAN)
            valid = place[3] & (down < rows) & (across < wide)
            served = tl.where(place[3], rows * wide, 0).to(tl.float32)
            own_total = _over_a_window(tl.where(valid, sums, 0), RUN, BLOCK, SPAN)
            if dtype == tl.float32:
                mean = own_total / tl.maximum(served, 1)
                centred = tl.reshape(sums, (RUN, SPAN, BLOCK, SPAN)) - mean[:, None, :, None]
                centred = tl.where(valid, tl.reshape(centred, sums.shape), 0)
                own_squares = _over_a_window(centred * centred, RUN, BLOCK, SPAN)
                more = moments_along(0, mean, own_squares, served)
            else:
                own_squares = _over_a_window(tl.where(valid, sums * sums, 0), RUN, BLOCK, SPAN)
                more = served, own_total, own_squares
            count, total, squares = count + more[0], total + more[1], squares + more[2]
    if moments is not None:
        total = tl.sum(total.to(tl.float64), 0, keep_dims=True)
        count = tl.sum(count.to(tl.float64), 0, keep_dims=True) + tl.zeros_like(total)
        found = count, total, tl.sum(squares.to(tl.float64), 0, keep_dims=True)
        store_parts(moments, found, first + tl.arange(0, BLOCK)[None, :], OUTPUTS, number, shares)


@triton.jit(do_not_specialize=["batch", "height", "share", "pixels"])
def stem_grad_taps_kernel(
    packed, grad, grad_strides, out, out_strides, terms, by_share, batch, height, width, pitch,
    share, pixels, FORM: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr,
    RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program keeps all taps of one group and block of outputs in registers."""
    OUTPUTS: tl.constexpr = FORM[1]
    SPAN: tl.constexpr = FORM[2]
    GROUPS: tl.constexpr = (FORM[0] + 3) // 4
    BLOCKS: tl.constexpr = (OUTPUTS + 31) // 32
    dtype: tl.constexpr = tl.bfloat16 if SPAN == 2 else grad.dtype.element_ty
    block, rest = peel(tl.program_id(0), (OUTPUTS + BLOCK - 1) // BLOCK)
    group, number = peel(rest, GROUPS)
    images, first = batch.to(pixels.dtype), block * BLOCK
    _kind, layout, start, end = _own_tiles(number, images, height, width, share, SPAN, RUN)
    k = tl.arange(0, 256)
    constant, slope = load_terms(
        terms, first + tl.arange(0, SPAN * BLOCK)[:, None] % BLOCK, OUTPUTS
    )
    total = tl.zeros((256, SPAN * BLOCK * SPAN), tl.float32)
    for tile in range(start, end):
        place = _place(tile, tl.arange(0, RUN)[:, None], layout, SPAN, RUN)
        starts = _starts(packed, place, group, height, pitch, FORM)
        centre = _centre(starts, place[3], pitch, RUN, 256)
        values = _differences(starts, place[3], centre, k[None, :], pitch, SPAN, dtype, PRECISION)
        offsets, exists = _pixels(
            grad_strides, tile, layout, first, height, width, FORM, RUN, BLOCK
        )
        out_offsets, _ = _pixels(out_strides, tile, layout, first, height, width, FORM, RUN, BLOCK)
        grads = whole_gradient(grad, out, offsets, out_offsets, constant, slope, exists)
        grads = tl.permute(tl.reshape(grads, (SPAN * BLOCK, RUN, SPAN)), 1, 0, 2)
        grads = tl.reshape(grads, (RUN, SPAN * BLOCK * SPAN))
        for _part in tl.static_range(PARTS):
            rounded = factor(grads, dtype, PRECISION)
            grads -= rounded.to(tl.float32)
            total = product(tl.trans(values), rounded, total, PRECISION)
    o, down, across = _results(first, BLOCK, SPAN)
    row = ((number.to(tl.int64) * GROUPS + group) * BLOCKS + first // 32) * 256 + k[:, None]
    target = by_share + row * (32 * SPAN * SPAN) + column_of(o % 32, down, across, SPAN)
    tl.store(target, total / DITHER)


@triton.jit(do_not_specialize=["batch", "height", "width", "pitch", "share", "pixels"])
def stem_add_shares_kernel(
    by_share, by_class, batch, height, width, pitch, share, pixels, SPAN: tl.constexpr,
    RUN: tl.constexpr, ENTRIES: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    """A program owns a few entries of one class, and adds its shares up in a fixed order."""
    piece, kind = peel(tl.program_id(0), ENTRIES // OWN)
    images, entries = batch.to(pixels.dtype), piece * OWN + tl.arange(0, OWN)
    start = _shares_before(kind, images, height, width, share, SPAN, RUN)
    end = _shares_before(kind + 1, images, height, width, share, SPAN, RUN)
    total = tl.zeros((16, OWN), tl.float32)
    for first in range(start, end, 16):
        number = (first + tl.arange(0, 16)[:, None]).to(tl.int64)
        total += tl.load(by_share + number * ENTRIES + entries[None, :], number < end, other=0)
    tl.store(by_class + kind * ENTRIES + entries, tl.sum(total, 0))
