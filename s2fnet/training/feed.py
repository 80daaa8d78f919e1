"""Which images an epoch draws, and what is done to them."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import takewhile
from threading import Event

import numpy as np

from s2f_kernels.nn import Smash
from s2fnet.data.datasets.labelled import Labelled
from s2fnet.data.images.augmentation import StrongViews, augment
from s2fnet.data.images.decoding import format_of, open_file, read_header
from s2fnet.data.loading.batch import Transform
from s2fnet.data.loading.loader import Batches, Decoded, window
from s2fnet.runtime.errors import require
from s2fnet.runtime.monitor import Monitor
from s2fnet.runtime.ranks import ALONE, Ranks
from s2fnet.training.recipe import Recipe

_SMALL_SOURCE = 16  # a smaller one is drawn no more often per image, or it would be memorised
_SIDES = (400, 800)  # of the shorter side: small, medium and large images
_LOSSY = ("JPEG", "WEBP", "AVIF", "HEIF")
_ROUNDS = 20
_MOST_BOOST = 8.0  # where few of a class's images have a trait, they must not stand for all


class Feed:
    """`views` makes the model's input from an image."""

    def __init__(
        self, images: Labelled, views: Transform, recipe: Recipe, ranks: Ranks = ALONE
    ) -> None:
        self.paths, self.recipe, self.ranks = images.paths, recipe, ranks
        self.transforms: list[Transform] = [augment, views] if recipe.augment else [views]
        if recipe.strong_augment:
            if not isinstance(views, Smash):
                raise ValueError("strong_augment cuts the patches itself: leave out transform=")
            self.transforms = [StrongViews(views)]
        if isinstance(views, Smash) and (side := recipe.decode_once):
            require(side >= views.patch, "decode_once", f"at least the patch, {views.patch}", side)
        self.shares = balanced_shares(images) if recipe.balance else None
        self.epoch_size = recipe.epoch_size or len(self.paths)
        self.decoded: Decoded | None = None

    def batches(self, epoch: int) -> Batches:
        """This process's share of an epoch. It depends on the seed and the epoch alone."""
        recipe, ranks, count = self.recipe, self.ranks, len(self.paths)
        random = np.random.RandomState([recipe.seed, epoch])
        if self.shares is None:
            rounds = [random.permutation(count) for _ in range(0, self.epoch_size, count)]
            order = np.concatenate(rounds)[: self.epoch_size]
        else:
            order = random.choice(count, self.epoch_size, p=self.shares)
        seed, size = (recipe.seed, epoch, ranks.rank), recipe.batch_size
        return Batches(self.paths, order, size, self.transforms, seed, ranks.share, self.decoded)

    def decode(self, side: int, workers: int | None, monitor: Monitor, stop: Event) -> None:
        """Keeps a window of each image, for all epochs. `stop` leaves that half done."""
        count, cut = len(self.paths), partial(window, side=side)
        monitor.begin("Decoding", count)
        singly = Batches(self.paths, range(count), 1, [cut], (self.recipe.seed,))
        with closing(singly.load(workers)) as batches:
            wanted = takewhile(lambda _: not stop.is_set(), batches)
            self.decoded = Decoded(wanted, count, monitor)


def balanced_shares(images: Labelled) -> np.ndarray:
    """How often to draw each image, so that nothing but its pixels tells its class.

    A source is a folder, and counts as the square root of its size.
    """
    _, source, sizes = np.unique(
        [path.rpartition("/")[0] for path in images.paths], return_inverse=True, return_counts=True
    )
    traits = np.array([_traits_of(path) for path in images.paths]).T
    return evened(np.maximum(sizes[source], _SMALL_SOURCE) ** -0.5, images.labels, traits)


def evened(weights: np.ndarray, labels: np.ndarray, traits: Iterable[np.ndarray]) -> np.ndarray:
    """Shares that give each class a half, and as nearly as can be half of every trait."""
    weights = weights / np.bincount(labels, weights)[labels]
    boosts, cells = np.ones(len(labels)), [2 * trait + labels for trait in traits]
    for cell in cells * _ROUNDS:
        totals = np.bincount(cell, weights * boosts, cell.max() + 2)
        boosts *= np.sqrt(totals[cell ^ 1] / totals[cell])
        boosts = boosts.clip(1 / _MOST_BOOST, _MOST_BOOST)
    weights = weights * boosts
    return weights / np.bincount(labels, weights)[labels] / 2


def _traits_of(path: str) -> tuple[int, int]:
    """Whether its format is lossy, and its range of sizes."""
    try:
        with open_file(path) as file:
            header = read_header(file)
    except Exception:  # the loader will name it
        return 0, 0
    return format_of(header) in _LOSSY, int(np.digitize(min(header.size), _SIDES))
