"""How often to draw each image, so that nothing but its pixels tells its class."""

from collections.abc import Iterable

import numpy as np

from s2fnet.data.datasets.labelled import Labelled
from s2fnet.data.images.decoding import format_of, open_file, read_header

_SMALL_SOURCE = 16  # a smaller one is drawn no more often per image, or it would be memorised
_SIDES = (400, 800)  # of the shorter side: small, medium and large images
_LOSSY = ("JPEG", "WEBP", "AVIF", "HEIF")
_ROUNDS = 20
_MOST_BOOST = 8.0  # where a class has hardly any image of a kind, those few must not stand for all


def balanced_shares(images: Labelled) -> np.ndarray:
    """Each image's chance. A source is a folder, and counts as the square root of its size."""
    _, source, sizes = np.unique(
        [path.rpartition("/")[0] for path in images.paths], return_inverse=True, return_counts=True
    )
    kinds = np.array([_kinds_of(path) for path in images.paths]).T
    return evened(np.maximum(sizes[source], _SMALL_SOURCE) ** -0.5, images.labels, kinds)


def evened(weights: np.ndarray, labels: np.ndarray, kinds: Iterable[np.ndarray]) -> np.ndarray:
    """Shares that give each class a half, and as nearly as can be half of every kind."""
    weights = weights / np.bincount(labels, weights)[labels]
    boosts, cells = np.ones(len(labels)), [2 * kind + labels for kind in kinds]
    for cell in cells * _ROUNDS:
        totals = np.bincount(cell, weights * boosts, cell.max() + 2)
        boosts *= np.sqrt(totals[cell ^ 1] / totals[cell])
        boosts = boosts.clip(1 / _MOST_BOOST, _MOST_BOOST)
    weights = weights * boosts
    return weights / np.bincount(labels, weights)[labels] / 2


def _kinds_of(path: str) -> tuple[int, int]:
    """Whether its format is lossy, and its range of sizes."""
    try:
        with open_file(path) as file:
            header = read_header(file)
    except Exception:  # the loader will name it
        return 0, 0
    return format_of(header) in _LOSSY, int(np.digitize(min(header.size), _SIDES))
