"""The 30 SRM filters. setup.py generates the C++ table from this file, so it imports no torch."""

from array import array

Taps = dict[tuple[int, int], int]  # (rows down, columns right) from the centre -> coefficient

NW, N, NE, W, E, SW, S, SE = ((y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x)
SQUARE_3 = ((-1, 2, -1), (2, -4, 2), (-1, 2, -1))
SQUARE_5 = (
    (-1, 2, -2, 2, -1),
    (2, -6, 8, -6, 2),
    (-2, 8, -12, 8, -2),
    (2, -6, 8, -6, 2),
    (-1, 2, -2, 2, -1),
)


def _line(direction: tuple[int, int], steps: dict[int, int]) -> Taps:
    return {(step * direction[0], step * direction[1]): value for step, value in steps.items()}


def _square(rows: tuple[tuple[int, ...], ...], side: tuple[int, int] = (0, 0)) -> Taps:
    """A square filter, or the half of it that lies towards `side`."""
    radius = len(rows) // 2
    span = range(-radius, radius + 1)
    kept = [(y, x) for y in span for x in span if y * side[0] + x * side[1] >= 0]
    return {(y, x): rows[y + radius][x + radius] for y, x in kept}


def _flatten(taps: Taps, divisor: int) -> tuple[float, ...]:
    span = range(-2, 3)
    return tuple(array("f", (taps.get((y, x), 0) / divisor for y in span for x in span)))


#: 30 filters of 25 taps each, row by row, rounded to float32.
BANK = (
    *(_flatten(_line(way, {0: -1, 1: 1}), 1) for way in (NW, N, NE, W, E, SW, S, SE)),
    *(_flatten(_line(way, {-1: 1, 0: -2, 1: 1}), 2) for way in (NW, N, NE, W)),
    *(_flatten(_line(way, {-1: 1, 0: -3, 1: 3, 2: -1}), 3) for way in (NW, N, NE, E, SE, S, SW, W)),
    *(_flatten(_square(SQUARE_3, side), 4) for side in (N, E, S, W)),
    *(_flatten(_square(SQUARE_5, side), 12) for side in (N, E, S, W)),
    _flatten(_square(SQUARE_3), 4),
    _flatten(_square(SQUARE_5), 12),
)
FILTERS = len(BANK)
