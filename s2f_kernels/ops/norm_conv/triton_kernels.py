"""The 3×3 conv on the tensor cores, with the BatchNorm before it and the sums for the next.

A program owns a run of pixels and a block of channels, and walks down a band of rows.

    a = clamp(source·scale + shift, low, high), and 0 outside the image
    out[o, y, x] = Σ over c, dy, dx of weight[o, c, dy, dx] · a[c, y + dy − 1, x + dx − 1]

It takes a row at three offsets and activates it. That row adds to three rows of the result, and
each step finishes the oldest. The weights stay in shared memory. The backward kernel walks the same
way over the output's gradient, which feeds the input's gradient and the weight's at once. That is
why it is fast: `a` is never stored, and each tensor passes through memory once in either direction.

triton_rows.py has the step, and describes LAYER and SHAPE.
"""

import triton
import triton.language as tl

from s2f_kernels.ops.norm_conv.triton_rows import (
    activated,
    add_row,
    at_three_offsets,
    lanes,
    load_taps,
    moved,
    own_affine,
    own_band,
    side_by_side,
)
from s2f_kernels.ops.tiles import (
    DITHER,
    activate,
    add_to_moments,
    factor,
    load_affine,
    load_terms,
    moments_along,
    peel,
    product,
    store_parts,
    unless_clamped,
    whole_gradient,
)


@triton.jit
def _of_source(values, source):
    """Of one or two sources."""
    return values[0] if len(values) == 1 else tl.where(source == 0, values[0], values[-1])


@triton.jit
def _start_of(sources, source):
    """By steps of 16 bytes from the first, since Triton forgets a selected address's alignment."""
    STEP: tl.constexpr = 128 // sources[0].dtype.element_ty.primitive_bitwidth
    steps = (sources[-1].to(tl.int64) - sources[0].to(tl.int64)) // 16
    return sources[0] + source * steps * STEP


@triton.jit
def _row_of_pixels(row, x, limit, present, affine, dtype, LAYER: tl.constexpr, GROUP: tl.constexpr):
    """An activated row [run, channels] at its three offsets. x are its groups' first columns."""
    members = ()
    for i in tl.static_range(-1, GROUP + 1):
        inside = (x + i >= 0) & (x + i < limit)
        raw = tl.load(row + i * LAYER[2][1], inside & present, other=0)
        members += (activated(raw, inside, affine, dtype, LAYER),)
    return at_three_offsets(members)


@triton.jit
def _piece(
    row, image_step, place, has_row, present, affine, dtype, LAYER: tl.constexpr,
    SHAPE: tl.constexpr, GROUP: tl.constexpr, FIRST: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Activated pixels [channels, groups, SIZE], from the FIRST of each group on."""
    GROUPS: tl.constexpr = SHAPE[0] // GROUP
    member, group = peel(tl.arange(0, GROUPS * SIZE)[None, :], SIZE)
    image, x, limit = lanes(place, group * GROUP, SHAPE)
    inside = (x + FIRST >= 0) & (x + FIRST < limit * has_row)
    raw = tl.load(row + (image * image_step + x + FIRST + member), inside & present, other=0)
    raw = tl.reshape(raw, (raw.shape[0], GROUPS, SIZE))
    return activated(raw, tl.reshape(inside, (1, GROUPS, SIZE)), affine, dtype, LAYER)


@triton.jit
def _row_of_planes(
    row, step, place, has_row, present, affine, dtype, LAYER: tl.constexpr, SHAPE: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """The same from planes, where only the middle offset is aligned.

    A thread loads a group's 16 bytes and the pair of pixels on either side, and moves them itself.
    """
    FLAT: tl.constexpr = (row.shape[0], SHAPE[0])
    own = _piece(row, step, place, has_row, present, affine, dtype, LAYER, SHAPE, GROUP, 0, GROUP)
    before = _piece(row, step, place, has_row, present, affine, dtype, LAYER, SHAPE, GROUP, -2, 2)
    after = _piece(row, step, place, has_row, present, affine, dtype, LAYER, SHAPE, GROUP, GROUP, 2)
    left = tl.reshape(moved(own, tl.split(before)[1][:, :, None], True), FLAT)
    right = tl.reshape(moved(own, tl.split(after)[0][:, :, None], False), FLAT)
    return tl.trans(left), tl.trans(tl.reshape(own, FLAT)), tl.trans(right)


@triton.jit(do_not_specialize=["first_channel", "batch", "height", "band_rows", "all_parts"])
def conv_kernel(
    sources, image_step, row_step, affines, affine_steps, weight, first_channel, earlier, out,
    moments, after, batch, height, width, band_rows, all_parts, LAYER: tl.constexpr,
    SHAPE: tl.constexpr, GROUP: tl.constexpr, IN_PLANES: tl.constexpr, AFTER_BOUNDS: tl.constexpr,
):  # fmt: skip
    """The result adds to `earlier`, if another launch has done the channels before `first_channel`.

    With `after`, it is activated and averaged over three rows, at a stride of two. A thread
    loads a GROUP of neighbours: IN_PLANES whose rows are aligned, those in 16 bytes.
    """
    C: tl.constexpr = LAYER[0]
    OUTPUTS: tl.constexpr = LAYER[1]
    STEPS: tl.constexpr = LAYER[2]
    PRECISION: tl.constexpr = LAYER[5]
    RUN: tl.constexpr = SHAPE[0]
    BLOCK: tl.constexpr = SHAPE[1]
    DEPTH: tl.constexpr = SHAPE[2]
    STAGES: tl.constexpr = SHAPE[5]
    dtype: tl.constexpr = out.dtype.element_ty
    start, top, end, part, parts, place = own_band(batch, height, width, band_rows, OUTPUTS, SHAPE)
    b, o = place[0], start + tl.arange(0, BLOCK)[None, :]
    image, x, limit = lanes(place, tl.arange(0, RUN)[:, None], SHAPE)
    c, source = peel(tl.arange(0, len(sources) * DEPTH)[:, None], DEPTH)
    taps = load_taps(
        weight, first_channel + source * C + c, c < C, start, dtype, LAYER, SHAPE, False
    )
    starts = tl.arange(0, RUN // GROUP) * GROUP
    if IN_PLANES:
        first_row, present = _start_of(sources, source) + c * STEPS[0], c < C
        c, source, starts = c[:, :, None], source[:, :, None], starts[None, :, None]
        in_image, _, _ = lanes(place, starts, SHAPE)
    else:
        c, source = tl.trans(c), tl.trans(source)
        in_image, in_x, in_limit = lanes(place, starts[:, None], SHAPE)
        first_row, present = _start_of(sources, source), c < C
        first_row += in_image * image_step + c * STEPS[0] + in_x * STEPS[1]
    scales, shifts = (), ()
    for s in tl.static_range(len(sources)):
        scale, shift, _ = own_affine(affines[s], affine_steps[s], place, in_image, c, C)
        scales += (scale,)
        shifts += (shift,)
    affine = _of_source(scales, source), _of_source(shifts, source)
    out_height = height if after is None else tl.cdiv(height, 2)
    out_row = tl.cast(width, tl.int64) * OUTPUTS
    out_offsets = (image * out_height * width + x) * OUTPUTS + o
    mask = (x < limit) & (o < OUTPUTS)
    zeros = tl.zeros((RUN, BLOCK), tl.float32)
    above, level, mean, squares, pooled = zeros, zeros, zeros, zeros, zeros
    after_scale, after_shift, _ = load_affine(after, 0, 0, o, OUTPUTS)
    first, last = top - 1, end
    if after is not None:  # the pool's windows start a row earlier, and end on odd rows
        first, last = top - 2, end + end % 2
    for y in tl.range(tl.maximum(first, 0), last + 1, num_stages=STAGES):
        row = first_row + (b * image_step + tl.cast(y, tl.int64) * row_step)
        if IN_PLANES:
            shifted = _row_of_planes(
                row, image_step, place, y < height, present, affine, dtype, LAYER, SHAPE, GROUP
            )
        else:
            row_limit = in_limit * (y < height)
            shifted = _row_of_pixels(row, in_x, row_limit, present, affine, dtype, LAYER, GROUP)
        done, above, level = add_row(shifted, taps, above, level, PRECISION, SHAPE)
        finished = (b * height + y - 1) * out_row
        if earlier is not None:
            address = earlier + finished + ((image * height * width + x) * OUTPUTS + o)
            done += tl.load(address, mask & (y > 0) & (y <= height), other=0).to(tl.float32)
        if after is None:
            tl.store(out + finished + out_offsets, done, mask & (y > top))
            mean, squares = add_to_moments(mean, squares, done, y - top)
        else:
            value = activate(done, after_scale, after_shift, AFTER_BOUNDS) * (1 / 3)
            value = tl.where((y > 0) & (y <= height), value, 0)
            target = out + (b * out_height + y // 2 - 1) * out_row + out_offsets
            tl.store(target, pooled + value, mask & (y > top) & (y % 2 == 0))
            pooled = tl.where(y % 2 == 0, value, pooled + value)
    if moments is not None:
        rows = moments_along(0, mean, squares, (end - top) * (x < limit))
        store_parts(moments, rows, o, OUTPUTS, b // (RUN // SHAPE[3]) * parts + part, all_parts)


@triton.jit(do_not_specialize=["batch", "height", "band_rows", "first_channel"])
def conv_backward_kernel(
    source, image_step, row_step, affine, affine_step, weight, first_channel, grad, out, terms,
    grad_x, sums, weight_parts, batch, height, width, band_rows, LAYER: tl.constexpr,
    SHAPE: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Of one source, which holds the weight's INPUTS channels from `first_channel` on."""
    C: tl.constexpr = LAYER[0]
    OUTPUTS: tl.constexpr = LAYER[1]
    STEPS: tl.constexpr = LAYER[2]
    BOUNDS: tl.constexpr = LAYER[4]
    PRECISION: tl.constexpr = LAYER[5]
    RUN: tl.constexpr = SHAPE[0]
    BLOCK: tl.constexpr = SHAPE[1]
    DEPTH: tl.constexpr = SHAPE[2]
    STAGES: tl.constexpr = SHAPE[5]
    IMAGES: tl.constexpr = RUN // SHAPE[3]
    dtype: tl.constexpr = grad.dtype.element_ty
    start, top, end, part, parts, place = own_band(batch, height, width, band_rows, C, SHAPE)
    b, c = place[0], start + tl.arange(0, BLOCK)[None, :]
    image, x, limit = lanes(place, tl.arange(0, RUN)[:, None], SHAPE)
    scale, shift, centre = own_affine(affine, affine_step, place, image, c, C)
    o = tl.arange(0, DEPTH)[None, :]
    constant, slope = load_terms(terms, o, OUTPUTS)
    weight, summed = weight + first_channel * LAYER[3][1], tl.trans(o)
    taps = load_taps(weight, summed, summed < OUTPUTS, start, dtype, LAYER, SHAPE, True)
    offsets = image * image_step + c * STEPS[0] + x * STEPS[1]
    in_image, in_x, in_limit = lanes(place, tl.arange(0, RUN // GROUP)[:, None] * GROUP, SHAPE)
    out_offsets = (in_image * height * width + in_x) * OUTPUTS + o
    out_row = tl.cast(width, tl.int64) * OUTPUTS
    mask = (x < limit) & (c < C)
    zeros = tl.zeros((RUN, BLOCK), tl.float32)
    above, level, by_scale, by_shift = zeros, zeros, zeros, zeros
    # The three offsets and a spare one lie side by side, so that all warps have rows to multiply.
    by_tap = (tl.zeros((4 * DEPTH, BLOCK), tl.float32),) * 3
    upper, between = factor(zeros, dtype, PRECISION), factor(zeros, dtype, PRECISION)
    for y in tl.range(top - 1, end + 1, num_stages=STAGES):
        row_limit, members = in_limit * ((y >= 0) & (y < height)), ()
        for i in tl.static_range(-1, GROUP + 1):
            inside = (in_x + i >= 0) & (in_x + i < row_limit) & (o < OUTPUTS)
            own = (b * height + y) * out_row + out_offsets + i * OUTPUTS
            value = whole_gradient(grad, out, own, own, constant, slope, inside)
            members += (factor(value, dtype, PRECISION),)
        left, middle, right = at_three_offsets(members)
        row = source + b * image_step + tl.cast(y - 1, tl.int64) * row_step + offsets
        if weight_parts is not None:
            inside = (x < limit) & (y + 1 < end)
            raw = tl.load(row + 2 * row_step, inside & (c < C), other=0)
            lower = activated(raw, inside, (scale, shift), dtype, LAYER)
            grads = tl.trans(side_by_side(right, middle, left))
            by_tap = (
                product(grads, upper, by_tap[0], PRECISION),
                product(grads, between, by_tap[1], PRECISION),
                product(grads, lower, by_tap[2], PRECISION),
            )
            # Triton loads nothing ahead in a loop that hands a value on untouched.
            upper, between = tl.where(y >= top, between, 0), lower
        if grad_x is not None:
            shifted = right, middle, left
            done, above, level = add_row(shifted, taps, above, level, PRECISION, SHAPE)
            owned = mask & (y > top)
            raw = tl.load(row, owned, other=0).to(tl.float32)
            passed = unless_clamped(tl.where(owned, done, 0), raw, scale, shift, BOUNDS)
            by_scale += passed * (raw - centre if dtype == tl.float32 else raw)
            by_shift += passed
            target = grad_x + b * image_step + tl.cast(y - 1, tl.int64) * row_step + offsets
            tl.store(target, passed * (scale / DITHER), owned)
    if sums is not None:
        by_scale = tl.sum(tl.reshape(by_scale, (IMAGES, RUN // IMAGES, BLOCK)), 1) / DITHER
        by_shift = tl.sum(tl.reshape(by_shift, (IMAGES, RUN // IMAGES, BLOCK)), 1) / DITHER
        member = tl.arange(0, IMAGES)[:, None]
        if dtype != tl.float32:  # a mean that cost these sums digits would leave none in the source
            by_scale -= by_shift * own_affine(affine, affine_step, place, member, c, C)[2]
        own_c = tl.where(member < place[1], c, C)
        store_parts(
            sums + (b + member) * 2 * C * parts, (by_scale, by_shift), own_c, C, part, parts
        )
    if weight_parts is not None:
        slot_o, slot_dx = peel(tl.arange(0, 4 * DEPTH)[:, None], DEPTH)
        for dy in tl.static_range(3):
            tap = ((b // IMAGES * parts + part) * 3 + dy) * 3 + slot_dx
            target = weight_parts + (tap * OUTPUTS + slot_o) * INPUTS + first_channel + c
            tl.store(target, by_tap[dy] / DITHER, (slot_dx < 3) & (slot_o < OUTPUTS) & (c < C))
