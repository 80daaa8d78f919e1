"""Lays out the stem's two factors for triton_kernels.py, and turns taps back into weights.

Pixels are packed four channels wide inside a border of zeros, [B, groups, H+7, pitch], so that a
row of a window is 32 values in a line. uint8 pixels, less a whole number near their mean, are exact
in bfloat16. Their fourth channel is 1 inside the image, and its taps supply the rest of the mean.

Taps are [class, group, block of outputs, part, (row, column, channel), (output, pixel)]. fold.py
explains the classes. The window's eighth row is empty, so its difference from the centre is minus
the centre: the sum of the taps, almost zero, goes there.

FORM is (channels, outputs, SPAN, offsets, remainders, scales, the weight's strides). A window serves
SPAN pixels side by side. The normalised pixel is (x − offset + remainder)·scale.
"""

import triton
import triton.language as tl

from s2f_kernels.ops.tiles import at, factor, peel, product


@triton.jit
def class_range(kind, size):
    """The start and length of the first (0), inner (1) or last (2) positions."""
    start = tl.where(kind == 2, size - 1, kind)
    return start, tl.where(
        kind == 0, 1, tl.where(kind == 1, tl.maximum(size - 2, 0), tl.minimum(size - 1, 1))
    )


@triton.jit
def slot_class(slot):
    """Slots 0 to 7 serve the border's classes, and all later ones the inner class."""
    return tl.where(slot < 4, slot, tl.where(slot < 8, slot + 1, 4))


@triton.jit
def _per_channel(c, VALUES: tl.constexpr, default):
    result = tl.full(c.shape, default, tl.float32)
    for i in tl.static_range(len(VALUES)):
        result = tl.where(c == i, VALUES[i], result)
    return result


@triton.jit
def _is_inside(kind, tap, h, height, width, SPAN: tl.constexpr):
    """Whether a tap of the 3×3 conv lies in the image, for pixel h of this class's windows."""
    y = class_range(kind // 3, height)[0] + tap // 3 - 1
    x = class_range(kind % 3, tl.cdiv(width, SPAN))[0] * SPAN + h + tap % 3 - 1
    return (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit
def _filters(bank, tap, h, place, f):
    """Filters f over the 8×8 places of a window, as a tap of the conv for its pixel h sees them."""
    u, v = place // 8 - tap // 3, place % 8 - h - tap % 3
    covered = (u >= 0) & (u < 5) & (v >= 0) & (v < 5)
    entry = tl.where(covered, u * 5 + v, 25)
    return tl.load(bank + f * 26 + entry, (covered | (place == 7 * 8 + 3)) & (f < 30), other=0)


@triton.jit
def _weight_offsets(group, block, tap, FORM: tl.constexpr):
    """[32 filters, 4 channels × 8 outputs], and which of them exist."""
    STRIDES: tl.constexpr = FORM[6]
    f, (o, c) = tl.arange(0, 32)[:, None], peel(tl.arange(0, 32)[None, :], 8)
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
    h, rest = peel(job, SPAN)
    block, rest = peel(rest, (FORM[1] + 31) // 32 * 4)
    group, kind = peel(rest, GROUPS)
    total = tl.zeros((64, 32), tl.float32)
    for tap in range(9):
        offsets, exists = _weight_offsets(group, block, tap, FORM)
        exists &= _is_inside(kind, tap, h, height, width, SPAN)
        filters = _filters(bank, tap, h, tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :])
        own = tl.load(weight + offsets, exists, other=0).to(tl.float32)
        total = product(filters, own, total, "exact")
    c = tl.arange(0, 4)[None, :, None]
    result = tl.reshape(total, (64, 4, 8)) * _per_channel(group * 4 + c, FORM[5], 1.0)
    if SPAN == 2:
        rest_of_mean = tl.sum(result * _per_channel(c, FORM[4], 0.0), 1, keep_dims=True)
        result = tl.where(c == 3, rest_of_mean, result)
    matrix = ((kind * GROUPS + group) * ((FORM[1] + 31) // 32) + block // 4) * PARTS
    k, o = tl.arange(0, 64)[:, None, None] * 4 + c, block % 4 * 8 + tl.arange(0, 8)[None, None, :]
    for part in tl.static_range(PARTS):
        rounded = factor(result, taps.dtype.element_ty, PRECISION)
        tl.store(taps + (((matrix + part) * 256 + k) * 32 + o) * SPAN + h, rounded)
        result -= rounded.to(tl.float32)


@triton.jit
def _pack(job, image, strides, packed, height, width, pitch, FORM, PIXELS: tl.constexpr):
    """A job is PIXELS packed pixels in a line."""
    GROUPS: tl.constexpr = (FORM[0] + 3) // 4
    size = tl.cast(height + 7, tl.int64) * pitch
    chunk, plane = peel(job, tl.cdiv(size, PIXELS).to(tl.int32))
    group, b = peel(plane, GROUPS)
    left, top = peel(chunk.to(tl.int64) * PIXELS, pitch)
    index, member = tl.arange(0, PIXELS)[:, None], tl.arange(0, 4)[None, :]
    x, down = peel(left.to(tl.int32) + index, pitch)
    x, y, c = x - 3, top.to(tl.int32) + down - 3, group * 4 + member
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    value = tl.load(at(image, strides, b, c, y, x), inside & (c < FORM[0]), other=0).to(tl.float32)
    value -= _per_channel(c, FORM[3], 0.0)
    if FORM[2] == 2:
        value = tl.where(member == 3, 1.0, value)
    target = packed + (plane * size + chunk.to(tl.int64) * PIXELS) * 4 + (index * 4 + member)
    tl.store(target, tl.where(inside, value, 0), y < height + 4)


@triton.jit(do_not_specialize=["height", "width", "folds"])
def prepare_kernel(
    image, strides, packed, weight, bank, taps, height, width, pitch, folds, FORM: tl.constexpr,
    PARTS: tl.constexpr, PRECISION: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    """The first `folds` programs make taps, and the others pack pixels."""
    job = tl.program_id(0)
    if job >= folds:
        _pack(job - folds, image, strides, packed, height, width, pitch, FORM, PIXELS)
    elif taps is not None:
        _fold(job, weight, bank, taps, height, width, FORM, PARTS, PRECISION)


@triton.jit(do_not_specialize=["height", "width"])
def unfold_kernel(
    by_slot, bank, grad_weight, height, width, FORM: tl.constexpr, SLOTS: tl.constexpr
):
    """The transpose of _fold. A program owns eight outputs of one group and tap of the conv."""
    SPAN: tl.constexpr = FORM[2]
    GROUPS: tl.constexpr = (FORM[0] + 3) // 4
    BLOCKS: tl.constexpr = (FORM[1] + 31) // 32
    tap, rest = peel(tl.program_id(0), 9)
    block, group = peel(rest, BLOCKS * 4)
    c = tl.arange(0, 4)[None, :, None]
    k, o = tl.arange(0, 64)[:, None, None] * 4 + c, block % 4 * 8 + tl.arange(0, 8)[None, None, :]
    total = tl.zeros((32, 32), tl.float32)
    for h in range(SPAN):
        by_tap = tl.zeros((64, 4, 8), tl.float32)
        for slot in tl.range(SLOTS, loop_unroll_factor=4):
            matrix = (slot * GROUPS + group) * BLOCKS + block // 4
            counts = _is_inside(slot_class(slot), tap, h, height, width, SPAN)
            by_tap += tl.load(by_slot + ((matrix * 256 + k) * 32 + o) * SPAN + h, counts, other=0)
        if SPAN == 2:
            by_mean = tl.sum(tl.where(c == 3, by_tap, 0), 1, keep_dims=True)
            by_tap += by_mean * _per_channel(c, FORM[4], 0.0)
        by_tap *= _per_channel(group * 4 + c, FORM[5], 1.0)
        filters = _filters(bank, tap, h, tl.arange(0, 64)[None, :], tl.arange(0, 32)[:, None])
        total = product(filters, tl.reshape(by_tap, (64, 32)), total, "exact")
    offsets, exists = _weight_offsets(group, block, tap, FORM)
    tl.store(grad_weight + offsets, total, exists)
