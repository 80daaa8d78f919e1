"""Which images an epoch draws, and what is done to them."""

import threading
from contextlib import closing
from functools import partial
from itertools import takewhile

import numpy as np

from s2f_kernels.nn import Smash
from s2fnet.data.datasets.labelled import Labelled
from s2fnet.data.images.augmentation import StrongViews
from s2fnet.data.images.degrade import augment
from s2fnet.data.loading.batch import Transform
from s2fnet.data.loading.decoded import Decoded, window
from s2fnet.data.loading.loader import Batches
from s2fnet.runtime.errors import require
from s2fnet.runtime.monitor import Monitor
from s2fnet.runtime.ranks import ALONE, Ranks
from s2fnet.training.balance import balanced_shares
from s2fnet.training.recipe import Recipe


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

    def prepare(self, workers: int | None, monitor: Monitor, stop: threading.Event) -> None:
        """Decodes the images, if the recipe keeps them. `stop` leaves that half done."""
        if self.recipe.decode_once is None:
            return
        count, cut = len(self.paths), partial(window, side=self.recipe.decode_once)
        monitor.begin("Decoding", count)
        singly = Batches(self.paths, range(count), 1, [cut], (self.recipe.seed,))
        with closing(singly.load(workers)) as batches:
            wanted = takewhile(lambda _: not stop.is_set(), batches)
            self.decoded = Decoded(wanted, count, monitor)
