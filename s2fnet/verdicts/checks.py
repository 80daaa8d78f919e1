"""Checks for images whose evidence is gone, or of a kind that detectors are not trained on.

They look at a sample of the pixels and never at the file, so a copy in another format, a tensor
and a degraded image all get the same answer, at a cost that hardly grows with the size.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from s2fnet.verdicts.texture import BLOCK, TILE, is_compressed, is_enlarged

# The patches of a draw would mostly overlap.
FEWEST_PATCHES_ACROSS = 2
# Generators make 256² and more, and training goes down to three quarters of that. A smaller
# picture is a thumbnail, whose texture is the resizer's.
FEWEST_PIXELS = 192**2

# The standard deviation of every channel, in levels of 255. It allows for a covered lens's noise.
BLANK_SPREAD = 3.0
# What a grey or tinted copy keeps of colour that brightness does not explain: JPEG's and WebP's
# errors, as a root mean square in levels. Fog and snow have more.
GREY_RESIDUE = 1.3
# They store colour at half the resolution, so the errors grow with the tint, up to sepia's.
TINT_RESIDUE, MOST_RESIDUE = 0.07, 3.6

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

_POINTS, _CELLS, _LINES = 64, 28, 48  # along each side
_CELL = np.arange(0, 16, 5)  # it spans JPEG's blocks, which are often flat each by itself
_TILES = 64
_CLIPPED_CONTRAST = 1 / 8  # clipping hides the traces of compression, so such tiles come later
_SHADES = 32


class _BorderFit(NamedTuple):
    noise: int  # the levels by which a pixel of a border may be off
    drift: float  # the same for the mean of a line; a sky soon drifts further
    fringe: int  # the lines next to the picture, which may be off by more
    alone: float  # the share that one border must have if there is no second


# After compression. One such strip alone is as often a lawn or a wall.
_NOISY = _BorderFit(noise=RINGING, drift=4, fringe=BLOCK, alone=1)
# An exact colour tells black bars from a dark picture, and a caption's bar from a wall.
_CLEAN = _BorderFit(noise=2, drift=0.25, fringe=0, alone=0.08)


class _Picture:
    """The samples of an image that the checks share. Each is taken when it is first needed."""

    def __init__(self, pixels: Tensor, patch: int) -> None:
        self._pixels, self.patch = pixels, patch

    @cached_property
    def colours(self) -> np.ndarray:
        return self._pixels.cpu().numpy()

    @property
    def green(self) -> np.ndarray:
        """It stands for brightness where a whole line is read."""
        return self.colours[1]

    @cached_property
    def points(self) -> np.ndarray:
        """float32 [3,N]: pixels from all over the image, on a slant, or stripes could hide."""
        height, width = self.green.shape
        rows, columns = _spread_over(height, _POINTS), _spread_over(width, _POINTS)
        ys = (rows[:, None] + np.arange(len(columns))) % height
        xs = (columns + np.arange(len(rows))[:, None]) % width
        return self.colours[:, ys, xs].reshape(3, -1).astype(np.float32)

    @cached_property
    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The tops and lefts of tiles all over the image, on JPEG's grid. There may be none."""
        step = TILE - BLOCK
        places = (max((side - BLOCK) // step, 0) for side in self.green.shape)
        tops, lefts = np.meshgrid(*(step * _spread_over(count, _CELLS) for count in places))
        return tops.ravel(), lefts.ravel()

    @cached_property
    def cells(self) -> np.ndarray:
        """uint8 [3,16,N]: a few pixels near the middle of each tile."""
        tops, lefts = (corner + (TILE - _CELL[-1]) // 2 for corner in self.corners)
        rows, columns = tops + _CELL[:, None, None], lefts + _CELL[:, None]
        return self.colours[:, rows, columns].reshape(3, len(_CELL) ** 2, len(tops))

    @cached_property
    def busy_tiles(self) -> np.ndarray:
        """uint8 [3,N,TILE,TILE]: the tiles with the most contrast."""
        tops, lefts = self.corners
        if not len(tops):
            return np.empty((3, 0, TILE, TILE), np.uint8)
        green = np.sort(self.cells[1], axis=0)
        worth = np.where(_is_clipped(self.cells).any(0), _CLIPPED_CONTRAST, 1)
        chosen = np.argsort((green[-3] - green[2]) * worth, kind="stable")[-_TILES:]
        windows = (sliding_window_view(channel, (TILE, TILE)) for channel in self.colours)
        return np.stack([channel[tops[chosen], lefts[chosen]] for channel in windows])

    @cached_property
    def busy_luma(self) -> np.ndarray:
        return _luma_of(self.busy_tiles)

    @cached_property
    def sides(self) -> list[np.ndarray]:
        """int16 [depth,N]: some lines of green, inwards from the top, bottom, left and right."""
        height, width = self.green.shape
        down = self.green[:, _spread_over(width, _LINES)].astype(np.int16)
        across = self.green[_spread_over(height, _LINES)].T.astype(np.int16)
        return [down, down[::-1], across, across[::-1]]


def _spread_over(length: int, count: int) -> np.ndarray:
    """Up to `count` places, evenly spaced."""
    count = min(count, length)
    return (2 * np.arange(count) + 1) * length // (2 * count)


def _luma_of(colours: np.ndarray) -> np.ndarray:
    """float32, from [3,…]."""
    red, green, blue = (channel.astype(np.float32) for channel in colours)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _is_clipped(colours: np.ndarray) -> np.ndarray:
    """From uint8 [3,…]: where a channel is at either end of its range."""
    return ((colours == 0) | (colours == 255)).any(0)


def _is_small(picture: _Picture) -> bool:
    height, width = picture.green.shape
    narrowest = FEWEST_PATCHES_ACROSS * max(picture.patch, TILE)
    return min(height, width) < narrowest or height * width < FEWEST_PIXELS


def _is_blank(picture: _Picture) -> bool:
    return bool(picture.points.std(axis=1).max() <= BLANK_SPREAD)


def _is_grey(picture: _Picture) -> bool:
    """In grey, sepia or any other tint, a pixel's colour follows from its brightness."""
    luma = _luma_of(picture.points)
    shade = (luma * (_SHADES / 256)).astype(np.intp)
    counts = np.bincount(shade)
    used = np.flatnonzero(counts)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(shade, values)[used] / counts[used]

    chroma = picture.points[::2] - luma
    explained = np.stack([np.interp(luma, means(luma), means(channel)) for channel in chroma])
    tint, residue = (np.sqrt(np.square(part).mean()) for part in (explained, chroma - explained))
    return bool(residue <= min(GREY_RESIDUE + TINT_RESIDUE * tint, MOST_RESIDUE))


def _has_border(picture: _Picture) -> bool:
    """Flat areas matter, since the texture-poor view would show nothing else."""
    for fit in (_NOISY, _CLEAN):
        depths = [_border(lines, fit) for lines in picture.sides]
        shares = [depth / len(lines) for depth, lines in zip(depths, picture.sides, strict=True)]
        if sum(shares) >= (BORDER_SHARE if np.count_nonzero(shares) > 1 else fit.alone):
            return True
    return False


def _border(lines: np.ndarray, fit: _BorderFit) -> int:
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


def _is_graphics(picture: _Picture) -> bool:
    greens, shares = _flat_colours(picture)
    if shares.sum() >= GRAPHICS_SHARE:
        return True
    panels = greens[shares >= PANEL_SHARE]
    return any(_longest_edge(s, green) >= PANEL_EDGE for green in panels for s in picture.sides)


def _flat_colours(picture: _Picture) -> tuple[np.ndarray, np.ndarray]:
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


CHECKS: dict[str, Callable[[_Picture], bool]] = {
    "blank": _is_blank,
    "small": _is_small,
    "border": _has_border,
    "graphics": _is_graphics,
    "grey": _is_grey,
    "compressed": lambda picture: is_compressed(picture.busy_luma, _is_clipped(picture.busy_tiles)),
    "enlarged": lambda picture: is_enlarged(picture.busy_luma),
}


def first_failed(pixels: Tensor, patch: int, checks: Iterable[str] = CHECKS) -> str | None:
    """The first of the `checks` that uint8 [3,H,W] fails, for a model with patches of that side."""
    picture = _Picture(pixels, patch)
    return next((name for name in checks if CHECKS[name](picture)), None)
