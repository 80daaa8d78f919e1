"""Flat areas that are no part of a picture. The texture-poor view would show nothing else."""

from typing import NamedTuple

import numpy as np

from s2fnet.verdicts.evidence.picture import BLOCK, Picture

# Levels by which a pixel may differ from a flat area's and still belong to it: JPEG rings so much.
RINGING = 16
# A border's inner edge is straight: so many of the lines that meet the picture do so at one depth.
# Not all, since parts of the picture may have the border's brightness.
STRAIGHT_SHARE = 0.45
# The share of the image from which borders reach most draws. A frame of a few pixels does no harm.
BORDER_SHARE = 0.03

# Graphics have this share of their area in a few exact colours. A sky has many, as it shades.
GRAPHICS_SHARE, GRAPHICS_COLOURS = 0.4, 3
# A screenshot may have far less, beside a level or upright edge along this share of a side.
PANEL_SHARE, PANEL_EDGE = 0.04, 0.3


class _Fit(NamedTuple):
    noise: int  # the levels by which a pixel of a border may be off
    drift: float  # the same for the mean of a line; a sky soon drifts further
    fringe: int  # the lines next to the picture, which may be off by more
    alone: float  # the share that one border must have if there is no second


# After compression. One such strip alone is as often a lawn or a wall.
_NOISY = _Fit(noise=RINGING, drift=4, fringe=BLOCK, alone=1)
# An exact colour tells black bars from a dark picture, and a caption's bar from a wall.
_CLEAN = _Fit(noise=2, drift=0.25, fringe=0, alone=0.08)


def has_border(picture: Picture) -> bool:
    for fit in (_NOISY, _CLEAN):
        depths = [_border(lines, fit) for lines in picture.sides]
        shares = [depth / len(lines) for depth, lines in zip(depths, picture.sides, strict=True)]
        if sum(shares) >= (BORDER_SHARE if np.count_nonzero(shares) > 1 else fit.alone):
            return True
    return False


def _border(lines: np.ndarray, fit: _Fit) -> int:
    """Its depth in pixels, or 0."""
    level = np.sort(lines[0])[len(lines[0]) // 2]
    if np.abs(lines[0] - level).mean() > fit.drift:
        return 0
    distance = np.abs(lines - level)
    differs = distance > fit.noise
    depths = differs.argmax(0)[differs.any(0)]
    if len(depths) < len(lines[0]) / 4:
        return 0
    counts = np.convolve(np.bincount(depths), [1, 1])  # a resized edge is two pixels wide
    depth = max(int(counts.argmax()) - 1, 0)
    is_flat = distance[: max(depth - fit.fringe, 1)].mean(1).max() <= fit.drift
    return depth if is_flat and counts.max() >= STRAIGHT_SHARE * len(depths) else 0


def is_graphics(picture: Picture) -> bool:
    greens, shares = _flat_colours(picture)
    if shares.sum() >= GRAPHICS_SHARE:
        return True
    panels = greens[shares >= PANEL_SHARE]
    return any(_longest_edge(s, green) >= PANEL_EDGE for green in panels for s in picture.sides)


def _flat_colours(picture: Picture) -> tuple[np.ndarray, np.ndarray]:
    """The commonest colours of flat cells: their green, and their shares of all cells."""
    cells = picture.cells
    flat = cells[:, 0, (cells == cells[:, :1]).all((0, 1))].astype(np.int32)
    codes, counts = np.unique(flat[1] << 16 | flat[0] << 8 | flat[2], return_counts=True)
    commonest = np.argsort(counts, kind="stable")[-GRAPHICS_COLOURS:]
    return (codes[commonest] >> 16).astype(np.int16), counts[commonest] / max(cells.shape[2], 1)


def _longest_edge(lines: np.ndarray, level: np.int16) -> float:
    """The largest share of the lines that leave a flat area of this level at one depth."""
    distance = np.abs(lines - level)
    inside = distance <= RINGING
    leaves = (distance[:-BLOCK] <= 1) & inside[BLOCK - 1 : -1] & ~inside[BLOCK:]
    return np.count_nonzero(leaves, axis=1).max(initial=0) / lines.shape[1]
