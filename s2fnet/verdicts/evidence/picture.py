"""The samples of an image that the checks share. Each is taken when it is first needed."""

from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

BLOCK = 8  # JPEG's
TILE = 5 * BLOCK  # four blocks, and room to shift them

_POINTS, _CELLS, _LINES = 64, 28, 48  # along each side
_CELL = np.arange(0, 16, 5)  # it spans JPEG's blocks, which are often flat each by itself
_TILES = 64
_CLIPPED_CONTRAST = 1 / 8  # clipping hides the traces of compression, so such tiles come later


def spread_over(length: int, count: int) -> np.ndarray:
    """Up to `count` places, evenly spaced."""
    count = min(count, length)
    return (2 * np.arange(count) + 1) * length // (2 * count)


def luma_of(colours: np.ndarray) -> np.ndarray:
    """float32, from [3,…]."""
    red, green, blue = (channel.astype(np.float32) for channel in colours)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def is_clipped(colours: np.ndarray) -> np.ndarray:
    """From uint8 [3,…]: where a channel is at either end of its range."""
    return ((colours == 0) | (colours == 255)).any(0)


class Picture:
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
        rows, columns = spread_over(height, _POINTS), spread_over(width, _POINTS)
        ys = (rows[:, None] + np.arange(len(columns))) % height
        xs = (columns + np.arange(len(rows))[:, None]) % width
        return self.colours[:, ys, xs].reshape(3, -1).astype(np.float32)

    @cached_property
    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The tops and lefts of tiles all over the image, on JPEG's grid. There may be none."""
        step = TILE - BLOCK
        places = (max((side - BLOCK) // step, 0) for side in self.green.shape)
        tops, lefts = np.meshgrid(*(step * spread_over(count, _CELLS) for count in places))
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
        worth = np.where(is_clipped(self.cells).any(0), _CLIPPED_CONTRAST, 1)
        chosen = np.argsort((green[-3] - green[2]) * worth, kind="stable")[-_TILES:]
        windows = (sliding_window_view(channel, (TILE, TILE)) for channel in self.colours)
        return np.stack([channel[tops[chosen], lefts[chosen]] for channel in windows])

    @cached_property
    def busy_luma(self) -> np.ndarray:
        return luma_of(self.busy_tiles)

    @cached_property
    def sides(self) -> list[np.ndarray]:
        """int16 [depth,N]: some lines of green, inwards from the top, bottom, left and right."""
        height, width = self.green.shape
        down = self.green[:, spread_over(width, _LINES)].astype(np.int16)
        across = self.green[spread_over(height, _LINES)].T.astype(np.int16)
        return [down, down[::-1], across, across[::-1]]
