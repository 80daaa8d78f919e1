"""Measures of an image's tiles: was their fine texture rounded away, or never there?

JPEG and WebP round the DCT coefficients of small blocks to multiples of a step. The multiples are
still there after decoding, so a crop, or a copy in a lossless format, shows them too.
"""

from functools import cache

import numpy as np

BLOCK = 8  # JPEG's
TILE = 5 * BLOCK  # four blocks, and room to shift them

# JPEG's steps as a share of those at quality 50: 0.7 at quality 65, and 0.5 at the web's usual 75.
HEAVY_JPEG = 0.68
# WebP's step, in levels: about 30 at quality 50, and up to 22 at its encoder's default of 75.
HEAVY_WEBP = 24
# The power of the finer half of the frequencies over that of the coarse ones. An image that was
# enlarged three times has less, and a phone's soft photograph has more.
ENLARGED_POWER = 1.5e-3

# The lowest frequencies survive in nearly every block. Beside each is its step at quality 50.
_JPEG_STEPS = {(0, 1): 11, (1, 0): 12, (1, 1): 12, (0, 2): 10, (2, 0): 14}
_STEPS = np.arange(4, 121)
_LEVELS = 256
_ON_MULTIPLES = 0.45  # the mean cosine of the coefficients' phase: 1 if exact, and 0 by chance
_SIGMAS = 3.0  # by which a count must exceed chance

# WebP predicts a block from its neighbours, which mostly leaves these frequencies at zero.
_WEBP_FREQUENCIES = tuple((v, u) for v in (1, 2, 3) for u in (1, 2, 3))
_WEBP_BLOCK = 4
# Its deblocking filter leaves a zero at up to so many levels, or this share of the block's largest.
_WEBP_ZERO, _WEBP_LEAK = 2, 0.1
_WEBP_STEPS = (HEAVY_WEBP / 2, HEAVY_WEBP, 200)  # the ranges of fine and of coarse ones

_SPAN = TILE - BLOCK
# For a larger product NumPy wakes a thread per core, and those then spin while the model runs.
_MOST_MULTIPLIES = 2**18

Shift = tuple[int, int]  # of a grid of blocks, from the tiles' corners


def is_compressed(tiles: np.ndarray, clipped: np.ndarray) -> bool:
    """From luma [N,TILE,TILE], and where its colours are at an end of their range."""
    if not len(tiles):
        return False
    for shift in _grids(tiles, BLOCK):
        whole = ~_blocks(clipped, BLOCK, shift).any(1)
        if _jpeg_coarseness(_blocks(tiles, BLOCK, shift)[whole]) >= HEAVY_JPEG:
            return True
    return any(_has_coarse_webp_steps(tiles, shift) for shift in _grids(tiles, _WEBP_BLOCK))


def is_enlarged(tiles: np.ndarray) -> bool:
    """Along both axes. Rounding to whole levels adds a twelfth to the power of every frequency."""
    if not len(tiles):
        return False
    ratios = []
    for lines in (tiles[:, ::4], tiles.swapaxes(1, 2)[:, ::4]):
        power = np.square(_spectra(_dct(TILE), lines.reshape(-1, TILE))).mean(1)
        ratios.append(power[TILE // 2 :].mean() / (power[TILE // 10 : TILE // 5].mean() + 1 / 12))
    return float(max(ratios)) < ENLARGED_POWER


def _jpeg_coarseness(blocks: np.ndarray) -> float:
    """The steps as a share of those at quality 50, or 0 where none shows."""
    sizes = np.rint(np.abs(_spectra(_waves(BLOCK, tuple(_JPEG_STEPS)), blocks))).astype(np.intp)
    counts = np.array([np.bincount(row, minlength=_LEVELS)[:_LEVELS] for row in sizes], np.float32)
    agreement, total = (counts @ comb for comb in _combs())
    fits = (agreement > _ON_MULTIPLES * total) & (agreement > _SIGMAS * np.sqrt(total / 2))
    shares = (fits * _STEPS).max(1) / [*_JPEG_STEPS.values()]
    return float(np.sort(shares)[len(shares) // 2])


def _has_coarse_webp_steps(tiles: np.ndarray, shift: Shift) -> bool:
    """Blocks that straddle the grid show how many steps turn up by chance."""
    (fine, coarse), (chance_fine, chance_coarse) = (
        _webp_steps(_blocks(tiles, _WEBP_BLOCK, (shift[0] + off, shift[1] + off))) for off in (0, 2)
    )
    excess = coarse - chance_coarse - max(fine - chance_fine, 0)
    return bool(excess > _SIGMAS * np.sqrt(chance_coarse + fine + 3))


def _webp_steps(blocks: np.ndarray) -> np.ndarray:
    """How many are fine and coarse. A block's least coefficient but zero is mostly the step."""
    sizes = np.abs(_spectra(_waves(_WEBP_BLOCK, _WEBP_FREQUENCIES), blocks))
    zero = np.maximum(_WEBP_ZERO, _WEBP_LEAK * sizes.max(0))
    return np.histogram(np.where(sizes < zero, np.inf, sizes).min(0), _WEBP_STEPS)[0]


def _grids(tiles: np.ndarray, side: int) -> set[Shift]:
    """Where blocks start: at the image's corner, or elsewhere if it was cropped."""
    return {(0, 0), (_likeliest_shift(tiles.swapaxes(1, 2), side), _likeliest_shift(tiles, side))}


def _likeliest_shift(tiles: np.ndarray, side: int) -> int:
    """Along the last axis. Within a block, the highest frequency was mostly rounded to zero."""
    highest = np.abs(_spectra(_sliding_wave(side), tiles[:, ::2].reshape(-1, TILE)))
    return int(np.sqrt(highest).sum(1).reshape(-1, side).sum(0).argmin())


def _spectra(waves: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """[waves, samples], from one of each in a row."""
    count = _MOST_MULTIPLIES // waves.size
    starts = range(0, max(len(samples), 1), count)
    return np.hstack([waves @ samples[start : start + count].T for start in starts])


def _blocks(tiles: np.ndarray, side: int, shift: Shift) -> np.ndarray:
    """[N, side²]"""
    top, left = shift
    cut = tiles[:, top : top + _SPAN, left : left + _SPAN]
    return cut.reshape(-1, side, _SPAN // side, side).swapaxes(1, 2).reshape(-1, side**2)


@cache
def _dct(side: int) -> np.ndarray:
    """Orthonormal, with a frequency in each row."""
    waves = np.cos(np.pi / side * np.outer(np.arange(side), np.arange(side) + 0.5))
    return (waves / np.linalg.norm(waves, axis=1, keepdims=True)).astype(np.float32)


@cache
def _waves(side: int, frequencies: tuple[tuple[int, int], ...]) -> np.ndarray:
    return np.stack([np.outer(_dct(side)[v], _dct(side)[u]).ravel() for v, u in frequencies])


@cache
def _sliding_wave(side: int) -> np.ndarray:
    """[starts, TILE]: a block's highest frequency, from each start."""
    wave = _dct(side)[-1]
    return np.stack([np.pad(wave, (start, TILE - side - start)) for start in range(_SPAN)])


@cache
def _combs() -> tuple[np.ndarray, np.ndarray]:
    """[levels, steps]: a level's cosine, and whether it counts. Those near zero fit any step."""
    levels = np.arange(_LEVELS)[:, None]
    counted = (levels > np.maximum(_STEPS / 4, 3)).astype(np.float32)
    return (np.cos(2 * np.pi * levels / _STEPS) * counted).astype(np.float32), counted
