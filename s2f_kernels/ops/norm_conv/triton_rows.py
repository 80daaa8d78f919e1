"""What the conv's two kernels share: a program's lanes, and one step of its walk down the rows.

LAYER is (a source's channels, outputs, the steps between its channels and between its pixels, the
weight's strides, the activation's bounds, the precision). These are constants of the compiled
kernel, so addresses need no registers. SHAPE is (run, block, summed channels, span, wide,
stages).
"""

import triton
import triton.language as tl

from s2f_kernels.ops.tiles import activate, factor, load_affine, peel, product


@triton.jit
def own_band(batch, height, width, band_rows, CHANNELS: tl.constexpr, SHAPE: tl.constexpr):
    """The first channel, the first and end row, the part, an image's parts, and the place."""
    BLOCK: tl.constexpr = SHAPE[1]
    SPAN: tl.constexpr = SHAPE[3]
    block, rest = peel(tl.program_id(0), (CHANNELS + BLOCK - 1) // BLOCK)
    runs = tl.cdiv(width, SPAN)
    parts = runs * tl.cdiv(height, band_rows)
    part, team = peel(rest, parts)
    run, band = peel(part, runs)
    top, b = band * band_rows, team * (SHAPE[0] // SPAN)
    place = b.to(tl.int64), batch - b, run * SPAN, width
    return block * BLOCK, top, tl.minimum(top + band_rows, height), part, parts, place


@triton.jit
def lanes(place, m, SHAPE: tl.constexpr):
    """Lane m's image, counted from the program's first; its column; and that image's width, or 0.

    A run is `span` pixels from each of several images, so that narrow images fill it too.
    """
    _, images, left, width = place
    if SHAPE[3] == SHAPE[0]:
        return 0, left + m, width
    else:
        return m // SHAPE[3], left + m % SHAPE[3], tl.where(m // SHAPE[3] < images, width, 0)


@triton.jit
def own_affine(affine, step, place, image, c, channels):
    """`step` is None where all images share the affine."""
    if step is None:
        return load_affine(affine, 0, 0, c, channels)
    else:
        return load_affine(affine, step, place[0] + tl.minimum(image, place[1] - 1), c, channels)


@triton.jit
def side_by_side(first, second, third):
    """Three tiles and a fourth of zeros, joined along their second axis."""
    joined = tl.join(tl.join(first, second), tl.join(third, tl.zeros_like(third)))
    return tl.reshape(tl.permute(joined, 0, 3, 2, 1), (first.shape[0], 4 * first.shape[1]))


@triton.jit
def _in_turn(even, odd):
    """Triton lays shared memory out along the axis that was joined last, so channels go last."""
    ROWS: tl.constexpr = even.shape[0]
    PAIRS: tl.constexpr = even.shape[1] // 2
    evens, odds = (
        tl.split(tl.reshape(even, ROWS, PAIRS, 2)),
        tl.split(tl.reshape(odd, ROWS, PAIRS, 2)),
    )
    first = tl.reshape(tl.permute(tl.join(evens[0], odds[0]), 0, 2, 1), 2 * ROWS, PAIRS)
    second = tl.reshape(tl.permute(tl.join(evens[1], odds[1]), 0, 2, 1), 2 * ROWS, PAIRS)
    return tl.reshape(tl.join(first, second), 2 * ROWS, 2 * PAIRS)


@triton.jit
def at_three_offsets(members):
    """A row [run, channels] at −1, 0 and 1, from the members of its groups and one on either side.

    A thread holds all the members of a group, so it loads few pixels twice and moves none.
    """
    shifted = ()
    for i in tl.static_range(3):
        if len(members) == 3:
            shifted += (members[i],)
        elif len(members) == 4:
            shifted += (_in_turn(members[i], members[i + 1]),)
        else:
            even, odd = (
                _in_turn(members[i], members[i + 2]),
                _in_turn(members[i + 1], members[i + 3]),
            )
            shifted += (_in_turn(even, odd),)
    return shifted


@triton.jit
def _parts(value):
    """Three bfloat16 tiles, the largest first, that add up to a float32 tile exactly."""
    parts = ()
    for _ in tl.static_range(3):
        bits = value.to(tl.int32, bitcast=True)
        parts += ((bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True),)
        value -= (bits & -(1 << 16)).to(tl.float32, bitcast=True)
    return parts


@triton.jit
def load_taps(
    weight, k, present, first, dtype, LAYER: tl.constexpr, SHAPE: tl.constexpr, BACK: tl.constexpr
):
    """The second factors of `add_row`, for the summed channels k [K,1] and results from `first` on.

    Going BACK, the outputs are summed, and the rows of taps come in the other order.
    """
    STRIDES: tl.constexpr = LAYER[3]
    PRECISION: tl.constexpr = LAYER[5]
    BLOCK: tl.constexpr = SHAPE[1]
    WIDE: tl.constexpr = SHAPE[4]
    # A fourth row, of zeros, makes a wide factor's side a power of two.
    n, rows = peel(tl.arange(0, (4 if WIDE else 1) * BLOCK)[None, :], BLOCK)
    n += first
    offsets = k * STRIDES[0] + n * STRIDES[1] if BACK else k * STRIDES[1] + n * STRIDES[0]
    present &= (n < (LAYER[0] if BACK else LAYER[1])) & (rows < 3)
    taps = ()
    for t in tl.static_range(3 if WIDE else 9):
        row = rows if WIDE else t % 3
        own = (
            offsets + (row if BACK else 2 - row) * STRIDES[2] + (t if WIDE else t // 3) * STRIDES[3]
        )
        tap = tl.load(weight + own, present, other=0).to(tl.float32)
        taps += _parts(tap) if PRECISION == "split" else (factor(tap, dtype, PRECISION),)
    return taps


@triton.jit
def _split_products(shifted, taps, total):
    """Of three parts by three, the six that float32 can hold, and the smallest first."""
    parts = _parts(shifted[0]) + _parts(shifted[1]) + _parts(shifted[2])
    for order in tl.static_range(2, -1, -1):
        if order == 0:  # an infinity leaves NaN in the smaller parts. A NaN is in the largest too
            total = tl.where(total == total, total, 0)
        for dx in tl.static_range(3):
            for i in tl.static_range(order + 1):
                total = product(parts[3 * dx + i], taps[3 * dx + order - i], total, "half")
    return total


@triton.jit
def add_row(shifted, taps, above, level, PRECISION: tl.constexpr, SHAPE: tl.constexpr):
    """Adds a row, at its three offsets, to three rows of the result. The first is then finished.

    Where tensor cores work in the background, sums that change places across the loop make ptxas
    wait for every product. The wide form makes all three rows in one fresh sum instead.
    """
    RUN: tl.constexpr = SHAPE[0]
    BLOCK: tl.constexpr = SHAPE[1]
    if SHAPE[4]:
        total = tl.zeros((RUN, 4 * BLOCK), tl.float32)
        if PRECISION == "split":
            total = _split_products(shifted, taps, total)
        else:
            for dx in tl.static_range(3):
                total = product(shifted[dx], taps[dx], total, PRECISION)
        first, second = tl.split(tl.permute(tl.reshape(total, (RUN, 2, 2, BLOCK)), 0, 3, 2, 1))
        to_above, to_level = tl.split(first)
        return above + to_above, level + to_level, tl.split(second)[0]
    else:
        below = tl.zeros((RUN, BLOCK), tl.float32)
        for dx in tl.static_range(3):
            above = product(shifted[dx], taps[3 * dx], above, PRECISION)
            level = product(shifted[dx], taps[3 * dx + 1], level, PRECISION)
            below = product(shifted[dx], taps[3 * dx + 2], below, PRECISION)
        return above, level, below


@triton.jit
def activated(raw, inside, affine, dtype, LAYER: tl.constexpr):
    """A factor, and zero unless it is `inside` the image."""
    BOUNDS: tl.constexpr = LAYER[4]
    PRECISION: tl.constexpr = LAYER[5]
    value = activate(raw.to(tl.float32), affine[0], affine[1], BOUNDS)
    return tl.where(inside, factor(value, dtype, PRECISION), 0)


@triton.jit
def _halves(tile):
    """The even and the odd entries along the last of three axes."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1], tile.shape[2] // 2, 2)))


@triton.jit
def _woven(even, odd):
    return tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1], 2 * even.shape[2]))


@triton.jit
def moved(tile, entering, RIGHT: tl.constexpr):
    """Moves the last of three axes by one entry. A thread holds that axis, so this is free."""
    if tile.shape[2] == 1:
        return entering
    else:
        even, odd = _halves(tile)
        if RIGHT:
            return _woven(moved(odd, entering, RIGHT), even)
        else:
            return _woven(odd, moved(even, entering, RIGHT))
