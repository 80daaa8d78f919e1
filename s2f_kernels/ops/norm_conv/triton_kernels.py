"""The 3×3 conv on the tensor cores, with the BatchNorm before it and the sums for the next.

A program owns a run of pixels and a block of channels, and walks down a band of rows.

    a = clamp(source·scale + shift, low, high), and 0 outside the image
    out[o, y, x] = Σ over c, dy, dx of weight[o, c, dy, dx] · a[c, y + dy − 1, x + dx − 1]

It loads a row at three offsets and activates it. That row adds to three rows of the result, so
three accumulators are in flight, and each step finishes the oldest. The weights stay in shared
memory. The backward kernel walks the same way over the output's gradient, which feeds the input's
gradient and the weight's at once. That is why it is fast: `a` is never stored, and each tensor
passes through memory once in either direction.

Channel counts, and the steps between channels and between pixels, are constants of the compiled
kernel: addresses then need no registers. LAYER is (a source's channels, outputs, those steps, the
weight's strides, the activation's bounds, the precision). TUNING is (run, block, summed channels).
"""

import triton
import triton.language as tl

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
def _own_band(height, width, band_rows, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, RUN):
    """Image, channels [1,BLOCK], first and end row, pixels [RUN,1], and the part of its image."""
    block, rest = peel(tl.program_id(0), (CHANNELS + BLOCK - 1) // BLOCK)
    runs = tl.cdiv(width, RUN)
    parts = runs * tl.cdiv(height, band_rows)
    part, b = peel(rest, parts)
    run, band = peel(part, runs)
    c, x = block * BLOCK + tl.arange(0, BLOCK), run * RUN + tl.arange(0, RUN)
    top = band * band_rows
    end = tl.minimum(top + band_rows, height)
    return b.to(tl.int64), c[None, :], top, end, x[:, None], part, parts


@triton.jit
def _offsets(c, x, STEPS: tl.constexpr):
    """Within a row. The launcher has checked that they fit 32 bits."""
    return c * STEPS[0] + x * STEPS[1]


@triton.jit
def _taps(weight, o, c, dy, dx, mask, STRIDES: tl.constexpr):
    offsets = o * STRIDES[0] + c * STRIDES[1] + dy * STRIDES[2] + dx * STRIDES[3]
    return tl.load(weight + offsets, mask, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["first_channel", "height", "band_rows", "all_parts"])
def conv_kernel(
    sources, image_step, row_step, affines, affine_steps, weight, first_channel, earlier, out,
    moments, after, height, width, band_rows, all_parts, LAYER: tl.constexpr,
    TUNING: tl.constexpr, AFTER_BOUNDS: tl.constexpr,
):  # fmt: skip
    """The result adds to `earlier`, if another launch has done the channels before `first_channel`.

    With `after`, it is activated and averaged over three rows, at a stride of two.
    """
    C: tl.constexpr = LAYER[0]
    OUTPUTS: tl.constexpr = LAYER[1]
    STEPS: tl.constexpr = LAYER[2]
    STRIDES: tl.constexpr = LAYER[3]
    BOUNDS: tl.constexpr = LAYER[4]
    PRECISION: tl.constexpr = LAYER[5]
    RUN: tl.constexpr = TUNING[0]
    BLOCK: tl.constexpr = TUNING[1]
    dtype: tl.constexpr = out.dtype.element_ty
    b, o, top, end, x, part, parts = _own_band(height, width, band_rows, OUTPUTS, BLOCK, RUN)
    c = tl.arange(0, TUNING[2])
    is_tap = (c[:, None] < C) & (o < OUTPUTS)
    taps, terms = (), ()
    for s in tl.static_range(len(sources)):
        terms += (load_affine(affines[s], affine_steps[s], b, c[None, :], C),)
        for t in tl.static_range(9):
            own = first_channel + s * C + c[:, None]
            tap = _taps(weight, o, own, t // 3, t % 3, is_tap, STRIDES)
            taps += (factor(tap, dtype, PRECISION),)
    offsets, out_offsets = _offsets(c[None, :], x, STEPS), _offsets(o, x, (1, OUTPUTS))
    out_row = tl.cast(width, tl.int64) * OUTPUTS
    mask = (x < width) & (o < OUTPUTS)
    zeros = tl.zeros((RUN, BLOCK), tl.float32)
    above, level, mean, squares, pooled = zeros, zeros, zeros, zeros, zeros
    after_scale, after_shift, _ = load_affine(after, 0, 0, o, OUTPUTS)
    first, last = top - 1, end
    if after is not None:  # the pool's windows start a row earlier, and end on odd rows
        first, last = top - 2, end + end % 2
    for y in range(first, last + 1):
        below, row = zeros, b * image_step + tl.cast(y, tl.int64) * row_step
        row_width = tl.where((y >= 0) & (y < height), width, 0)
        for s in tl.static_range(len(sources)):
            for dx in tl.static_range(3):
                inside = (x + (dx - 1) >= 0) & (x + (dx - 1) < row_width)
                address = sources[s] + row + offsets + (dx - 1) * STEPS[1]
                raw = tl.load(address, inside & (c[None, :] < C), other=0).to(tl.float32)
                value = activate(raw, terms[s][0], terms[s][1], BOUNDS)
                pixels = factor(tl.where(inside, value, 0), dtype, PRECISION)
                above = product(pixels, taps[9 * s + 6 + dx], above, PRECISION)
                level = product(pixels, taps[9 * s + 3 + dx], level, PRECISION)
                below = product(pixels, taps[9 * s + dx], below, PRECISION)
        finished = (b * height + y - 1) * out_row + out_offsets
        if earlier is not None:
            above += tl.load(earlier + finished, mask & (y > 0) & (y <= height), other=0).to(
                tl.float32
            )
        if after is None:
            tl.store(out + finished, above, mask & (y > top))
            mean, squares = add_to_moments(mean, squares, above, y - top)
        else:
            value = activate(above, after_scale, after_shift, AFTER_BOUNDS) * (1 / 3)
            value = tl.where((y > 0) & (y <= height), value, 0)
            target = out + (b * tl.cdiv(height, 2) + y // 2 - 1) * out_row + out_offsets
            tl.store(target, pooled + value, mask & (y > top) & (y % 2 == 0))
            pooled = tl.where(y % 2 == 0, value, pooled + value)
        above, level = level, below
    if moments is not None:
        rows = moments_along(0, mean, squares, end - top, x < width)
        store_parts(moments, rows, o, OUTPUTS, b * parts + part, all_parts)


@triton.jit(do_not_specialize=["height", "band_rows", "first_channel"])
def conv_backward_kernel(
    source, image_step, row_step, affine, affine_step, weight, first_channel, grad, out, terms,
    grad_x, sums, weight_parts, height, width, band_rows, LAYER: tl.constexpr,
    TUNING: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Of one source, which holds the weight's INPUTS channels from `first_channel` on."""
    C: tl.constexpr = LAYER[0]
    OUTPUTS: tl.constexpr = LAYER[1]
    STEPS: tl.constexpr = LAYER[2]
    STRIDES: tl.constexpr = LAYER[3]
    BOUNDS: tl.constexpr = LAYER[4]
    PRECISION: tl.constexpr = LAYER[5]
    RUN: tl.constexpr = TUNING[0]
    BLOCK: tl.constexpr = TUNING[1]
    DEPTH: tl.constexpr = TUNING[2]
    dtype: tl.constexpr = grad.dtype.element_ty
    b, c, top, end, x, part, parts = _own_band(height, width, band_rows, C, BLOCK, RUN)
    scale, shift, centre = load_affine(affine, affine_step, b, c, C)
    o = tl.arange(0, DEPTH)[None, :]
    constant, slope = load_terms(terms, o, OUTPUTS)
    # The three offsets and a spare one lie side by side, so that all warps have rows to multiply.
    slot_dx, slot_o = peel(tl.arange(0, 4 * DEPTH)[:, None], 4)
    is_tap = (slot_dx < 3) & (slot_o < OUTPUTS) & (c < C)
    taps, by_tap = (), ()
    for dy in tl.static_range(3):
        by_tap += (tl.zeros((4 * DEPTH, BLOCK), tl.float32),)
        for dx in tl.static_range(1 if weight_parts is not None else 3):
            if weight_parts is not None:
                tap = _taps(weight, slot_o, first_channel + c, dy, slot_dx, is_tap, STRIDES)
            else:  # then the offsets need not lie side by side
                exists = (tl.trans(o) < OUTPUTS) & (c < C)
                tap = _taps(weight, tl.trans(o), first_channel + c, dy, dx, exists, STRIDES)
            taps += (factor(tap, dtype, PRECISION),)
    offsets, out_offsets = _offsets(c, x, STEPS), _offsets(o, x, (1, OUTPUTS))
    out_row = tl.cast(width, tl.int64) * OUTPUTS
    mask = (x < width) & (c < C)
    zeros = tl.zeros((RUN, BLOCK), tl.float32)
    above, level, by_scale, by_shift = zeros, zeros, zeros, zeros
    for y in range(top - 1, end + 1):
        row_width, shifted = tl.where((y >= 0) & (y < height), width, 0), ()
        for dx in tl.static_range(3):
            inside = (x + (1 - dx) >= 0) & (x + (1 - dx) < row_width) & (o < OUTPUTS)
            own = (b * height + y) * out_row + out_offsets + (1 - dx) * OUTPUTS
            value = whole_gradient(grad, out, own, own, constant, slope, inside)
            shifted += (factor(value, dtype, PRECISION),)
        even, odd = tl.join(shifted[0], shifted[2]), tl.join(shifted[1], tl.zeros_like(shifted[1]))
        grads = tl.reshape(tl.join(even, odd), (RUN, 4 * DEPTH))
        row = b * image_step + tl.cast(y - 1, tl.int64) * row_step + offsets
        if weight_parts is not None:
            added = ()
            for dy in tl.static_range(3):
                owned = mask & (y + (dy - 1) >= top) & (y + (dy - 1) < end)
                raw = tl.load(source + row + dy * row_step, owned, other=0).to(tl.float32)
                value = tl.where(owned, activate(raw, scale, shift, BOUNDS), 0)
                pixels = factor(value, dtype, PRECISION)
                added += (product(tl.trans(grads), pixels, by_tap[dy], PRECISION),)
            by_tap = added
        if grad_x is not None:
            if weight_parts is not None:
                shifted = (grads,)
            finished, above, level = above, level, zeros
            for i in tl.static_range(len(shifted)):
                finished = product(shifted[i], taps[i], finished, PRECISION)
                above = product(shifted[i], taps[len(shifted) + i], above, PRECISION)
                level = product(shifted[i], taps[2 * len(shifted) + i], level, PRECISION)
            owned = mask & (y - 1 >= top) & (y - 1 < end)
            raw = tl.load(source + row, owned, other=0).to(tl.float32)
            passed = unless_clamped(tl.where(owned, finished, 0), raw, scale, shift, BOUNDS)
            by_scale += passed * (raw - centre)
            by_shift += passed
            tl.store(grad_x + row, passed * (scale / DITHER), owned)
    if sums is not None:
        by_scale, by_shift = tl.sum(by_scale, 0)[None, :], tl.sum(by_shift, 0)[None, :]
        rows = by_scale / DITHER, by_shift / DITHER
        store_parts(sums + b * 2 * C * parts, rows, c, C, part, parts)
    if weight_parts is not None:
        for dy in tl.static_range(3):
            tap = ((b * parts + part) * 3 + dy) * 3 + slot_dx
            target = weight_parts + (tap * OUTPUTS + slot_o) * INPUTS + first_channel + c
            tl.store(target, by_tap[dy] / DITHER, is_tap)
