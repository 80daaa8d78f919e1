"""`explain`: an image's verdict, and what the detector makes of each part of it alone."""

import os
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from s2f_kernels.checks import check_fits
from s2fnet.data.datasets.archives import Reader
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.images.decoding import blamed_on, decode, orientation_of
from s2fnet.models.detector import Detector, detector_in
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import SEED, PathLike
from s2fnet.scoring.scorer import with_draws
from s2fnet.verdicts.judge import Judge, Verdict

_MOST_CELLS = 16  # along the longer side
_MOST_DRAWS = 8  # of a part, which is small and has neighbours to be averaged with
_PART_PIXELS = 2**16  # of a view, times those draws


class Explanation(NamedTuple):
    """`heat` covers the image with equal cells. Each has a fake probability, or NaN if flat."""

    image: str
    pixels: Tensor
    orientation: int  # EXIF's: how a viewer turns the pixels
    verdict: Verdict
    judge: Judge
    heat: np.ndarray


def explain(
    model: nn.Module,
    image: PathLike,
    *,
    threshold: float | None = None,
    draws: int | None = None,
    seed: int = SEED,
) -> Explanation:
    """The verdict is that of `predict_files`. `image` may lie in an archive."""
    detector = with_draws(detector_in(model), draws)
    paths = None if os.path.isdir(image) else find_images(image)  # noqa: PTH112
    if paths is None or len(paths) > 1:
        raise InputError(f"{image}: name one image to explain, not a folder or an archive of many")
    with Reader() as reader, reader.open(paths.entry(0)) as file:
        pixels, _ = decode(file, paths[0])
        orientation = orientation_of(file)
    with blamed_on(paths[0]):
        check_fits(pixels.shape[1], pixels.shape[2], detector.config.patch)
    (verdict,) = detector.verdicts(pixels, seed, threshold)
    heat = _heat(detector, pixels, seed)
    return Explanation(paths[0], pixels, orientation, verdict, detector.judge(threshold), heat)


def _heat(model: Detector, pixels: Tensor, seed: int) -> np.ndarray:
    """Every square of 2 × 2 cells is scored as an image, and a cell is the mean of its squares."""
    config, (_, height, width) = model.config, pixels.shape
    side = max(config.patch, max(height, width) / _MOST_CELLS)
    rows, columns = (max(int(length / side), 1) for length in (height, width))
    squares = [(y, x) for y in _pairs(rows) for x in _pairs(columns)]
    parts = [pixels[:, _span(y, rows, height), _span(x, columns, width)] for y, x in squares]
    affordable = max(_PART_PIXELS // config.size**2, 1)
    quick = with_draws(model, min(config.draws, _MOST_DRAWS, affordable))
    totals, counts = np.zeros((2, rows, columns))
    for square, part, probability in zip(squares, parts, quick.predict(parts, seed), strict=True):
        if (part != part[:, :1, :1]).any():
            totals[square] += float(probability)
            counts[square] += 1
    return totals / np.where(counts, counts, np.nan)


def _pairs(cells: int) -> list[slice]:
    return [slice(start, min(start + 2, cells)) for start in range(max(cells - 1, 1))]


def _span(cells: slice, count: int, length: int) -> slice:
    return slice(cells.start * length // count, cells.stop * length // count)
