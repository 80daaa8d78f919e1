"""Lays out the stem's two factors for triton_kernels.py, and turns taps back into weights.

A program owns one tile of pixels to pack, or the taps of eight outputs to fold or unfold.

    taps[c, place, o] = Σ over filters f and the conv's taps t inside the image of
                        weight[o, 30·c + f, t] · filter f at (place − t)

Packing and folding share one launch, and leave the large product no borders or strides to handle.

Pixels are packed four channels wide inside a border of zeros, [B, groups, H+7, pitch], so that a
row of a window is 32 values in a line. uint8 pixels, less a whole number near their mean, are exact
in 16 bits. Their fourth channel is 1 inside the image, and its taps supply the rest of the mean.

Taps are [class, group, block of outputs, part, (row, column, channel), (down, output, across)].
fold.py explains the classes. The centre keeps its own value and not a difference, so its tap is the
sum of all taps, almost zero. Taps of no output stay unwritten.

FORM is (channels, outputs, SPAN, offsets, remainders, scales, the weight's strides, unit). A window
serves SPAN×SPAN pixels. The normalised pixel is ((x − offset)·unit + remainder)·scale.
"""

import triton
import triton.language as tl

from s2f_kernels.ops.tiles import at, factor, peel, product

CENTRE = tl.constexpr(3 * 8 + 3)  # of a window's 8×8 places: its first pixel


@triton.jit
def class_range(kind, size):
    """The start and length of the first (0), inner (1) or last (2) positions."""
    start = tl.where(kind == 2, size - 1, kind)
    return start, tl.where(
        kind == 0, 1, tl.where(kind == 1, tl.maximum(size - 2, 0), tl.minimum(size - 1, 1))
    )


@triton.jit
def column_of(o, down, across, SPAN: tl.constexpr):
    """Where the taps of a window's pixel lie, for output o of a block of 32."""
    return (down * 32 + o) * SPAN + across


@triton.jit
def _per_channel(c, FORM: tl.constexpr, FIELD: tl.constexpr, default):
    VALUES: tl.constexpr = FORM[FIELD]  # Triton 3.6 cannot pass a tuple's tuple as an argument
    result = tl.full(c.shape, default, tl.float32)
    for i in tl.static_range(len(VALUES)):
        result = tl.where(c == i, VALUES[i], result)
    return result


@triton.jit
def _first_pixel(kind, height, width, SPAN: tl.constexpr):
    """Of this class's first window."""
    row = class_range(kind // 3, tl.cdiv(height, SPAN))[0]
    return row * SPAN, class_range(kind % 3, tl.cdiv(width, SPAN))[0] * SPAN


@triton.jit
def _is_inside(first, tap, h, height, width):
    """Whether a tap of the 3×3 conv lies in the image, for pixel h of a class's windows."""
    y, x = first[0] + h // 2 + tap // 3 - 1, first[1] + h % 2 + tap % 3 - 1
    return (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit
def _filters(bank, tap, h, place, f):
    """Filters f over the 8×8 places of a window, as a tap of the conv for its pixel h sees them."""
    u, v = place // 8 - h // 2 - tap // 3, place % 8 - h % 2 - tap % 3
    covered = (u >= 0) & (u < 5) & (v >= 0) & (v < 5)
    entry = tl.where(place == CENTRE, 25, u * 5 + v)
    return tl.load(bank + f * 26 + entry, (covered | (place == CENTRE)) & (f < 30), other=0)


@triton.jit
def _weight_offsets(group, block, tap, FORM: tl.constexpr):
    """[32 filters, 4 channels × 8 outputs], and which of them exist."""
    STRIDES: tl.constexpr = FORM[6]
    f = tl.arange(0, 32)[:, None]
    o, c = peel(tl.arange(0, 32)[None, :], 8)
    o, c = block * 8 + o, group * 4 + c
    offsets = (
        o * STRIDES[0] + (c * 30 + f) * STRIDES[1] + tap // 3 * STRIDES[2] + tap % 3 * STRIDES[3]
    )
    return offsets, (f < 30) & (c < FORM[0]) & (o < FORM[1])


@triton.jit
def _fold(job, weight, bank, taps, height, width, FORM, PARTS, PRECISION):
    """A job is eight outputs of one class, group and pixel."""
    SPAN: tl.constexpr = FORM[2]
    GROUPS: tl.constexpr = (FORM[0] + 3) // 4
    h, rest = peel(job, SPAN * SPAN)
    block, rest = peel(rest, (FORM[1] + 7) // 8)
    group, kind = peel(rest, GROUPS)
    total, first = tl.zeros((64, 32), tl.float32), _first_pixel(kind, height, width, SPAN)
    for tap in range(9):
        offsets, exists = _weight_offsets(group, block, tap, FORM)
        exists &= _is_inside(first, tap, h, height, width)
        filters = _filters(bank, tap, h, tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :])
        own = tl.load(weight + offsets, exists, other=0).to(tl.float32)
        total = product(filters, own, total, "exact")
    c = tl.arange(0, 4)[None, :, None]
    result = tl.reshape(total, (64, 4, 8)) * _per_channel(group * 4 + c, FORM, 5, 1.0)
    if SPAN == 2:
        rest_of_mean = tl.sum(result * _per_channel(c, FORM, 4, 0.0), 1, keep_dims=True)
        result = tl.where(c == 3, rest_of_mean, result)
    matrix = ((kind * GROUPS + group) * ((FORM[1] + 31) // 32) + block // 4) * PARTS
    k, o = tl.arange(0, 64)[:, None, None] * 4 + c, block % 4 * 8 + tl.arange(0, 8)[None, None, :]
    for part in tl.static_range(PARTS):
        rounded = factor(result, taps.dtype.element_ty, PRECISION)
        row = ((matrix + part) * 256 + k) * (32 * SPAN * SPAN)
        tl.store(taps + row + column_of(o, h // 2, h % 2, SPAN), rounded)
        result -= rounded.to(tl.float32)


@triton.jit
def _pack(job, image, strides, packed, height, width, pitch, FORM, TILE: tl.constexpr):
    """A job is a tile of one packed plane."""
    run, rest = peel(job, tl.cdiv(pitch, TILE[1]))
    band, plane = peel(rest, tl.cdiv(height + 7, TILE[0]))
    group, b = peel(plane, (FORM[0] + 3) // 4)
    row = band * TILE[0] + tl.arange(0, TILE[0])[:, None]
    column = run * TILE[1] + tl.arange(0, TILE[1])[None, :]
    inside = (row >= 3) & (row < height + 3) & (column >= 3) & (column < width + 3)
    source, values = at(image, strides, b, group * 4, row - 3, column - 3), ()
    for member in tl.static_range(4):
        value = tl.where(inside, 1.0 if FORM[2] == 2 and member == 3 else 0.0, 0.0)
        if member < FORM[0]:
            c = tl.full((1, 1), member, tl.int32) + (group * 4 if FORM[0] > 4 else 0)
            present = inside & (c < FORM[0])
            pixel = tl.load(source + tl.cast(strides[1], tl.int64) * member, present)
            centred = pixel.to(tl.float32) - _per_channel(c, FORM, 3, 0.0)
            value = tl.where(present, centred * FORM[7], 0)
        values += (value.to(packed.dtype.element_ty),)
    pixels = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    entry = run * TILE[1] * 4 + tl.arange(0, TILE[1] * 4)[None, :]
    target = packed + (plane.to(tl.int64) * (height + 7) + row) * pitch * 4 + entry
    exists = (row < height + 7) & (entry < pitch * 4)
    tl.store(target, tl.reshape(pixels, (TILE[0], TILE[1] * 4)), exists)


@triton.jit(do_not_specialize=["height", "width", "folds"])
def stem_prepare_kernel(
    image, strides, packed, weight, bank, taps, height, width, pitch, folds, FORM: tl.constexpr,
    PARTS: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The first `folds` programs make taps, and the others pack pixels."""
    job = tl.program_id(0)
    if job >= folds:
        _pack(job - folds, image, strides, packed, height, width, pitch, FORM, TILE)
    elif taps is not None:
        _fold(job, weight, bank, taps, height, width, FORM, PARTS, PRECISION)


@triton.jit(do_not_specialize=["height", "width"])
def stem_unfold_kernel(by_class, bank, grad_weight, height, width, FORM: tl.constexpr):
    """The transpose of _fold. A program owns eight outputs of one group and tap of the conv."""
    SPAN: tl.constexpr = FORM[2]
    GROUPS: tl.constexpr = (FORM[0] + 3) // 4
    BLOCKS: tl.constexpr = (FORM[1] + 31) // 32
    tap, rest = peel(tl.program_id(0), 9)
    block, group = peel(rest, (FORM[1] + 7) // 8)
    c = tl.arange(0, 4)[None, :, None]
    k, o = tl.arange(0, 64)[:, None, None] * 4 + c, block % 4 * 8 + tl.arange(0, 8)[None, None, :]
    total = tl.zeros((32, 32), tl.float32)
    MATRIX: tl.constexpr = 256 * 32 * SPAN * SPAN
    entries = by_class + ((group * BLOCKS + block // 4) * 256 + k) * (32 * SPAN * SPAN)
    for h in range(SPAN * SPAN):
        by_tap, own = tl.zeros((64, 4, 8), tl.float32), entries + column_of(o, h // 2, h % 2, SPAN)
        for kind in range(9):
            first = _first_pixel(tl.cast(kind, tl.int32), height, width, SPAN)
            counts = _is_inside(first, tap, h, height, width)
            by_tap += tl.load(own + kind * (GROUPS * BLOCKS * MATRIX), counts, other=0)
        if SPAN == 2:
            by_mean = tl.sum(tl.where(c == 3, by_tap, 0), 1, keep_dims=True)
            by_tap += by_mean * _per_channel(c, FORM, 4, 0.0)
        by_tap *= _per_channel(group * 4 + c, FORM, 5, 1.0)
        filters = _filters(bank, tap, h, tl.arange(0, 64)[None, :], tl.arange(0, 32)[:, None])
        total = product(filters, tl.reshape(by_tap, (64, 32)), total, "exact")
    offsets, exists = _weight_offsets(group, block, tap, FORM)
    tl.store(grad_weight + offsets, total, exists)
