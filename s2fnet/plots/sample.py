"""The images that a figure is drawn from."""

from collections import Counter, defaultdict

import numpy as np

from s2fnet.data.datasets.classes import FAKE, REAL
from s2fnet.data.datasets.labelled import find_labelled
from s2fnet.data.datasets.splits import asked_for
from s2fnet.data.loading.batch import Transform
from s2fnet.data.loading.loader import Batches
from s2fnet.runtime.errors import InputError, require
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.settings import PLOTTED_IMAGES, SEED, PathLike

Group = tuple[str, int]  # a set's name, and a label


class Sample:
    """Up to `limit` images, chosen by `seed`, from each class of each set below `root`."""

    def __init__(
        self,
        root: PathLike,
        limit: int = PLOTTED_IMAGES,
        seed: int = SEED,
        num_workers: int | None = None,
        monitor: Monitor = LOG,
        split: str | None = None,
    ) -> None:
        require(limit > 0, "limit", "positive", limit)
        self.root, self.seed, self.num_workers, self.monitor = root, seed, num_workers, monitor
        images, random = find_labelled(root, asked_for(split), monitor), np.random.RandomState(seed)
        monitor.note(images.describe(root))
        self.paths = images.paths
        self.groups: dict[int, Group] = {}
        for name in images.sets:
            own = images.members(name)
            for label in (REAL, FAKE):
                members = own[images.labels[own] == label]
                chosen = random.permutation(members)[:limit].tolist()
                self.groups |= dict.fromkeys(chosen, (name, label))
        self.order = np.array(sorted(self.groups))

    def means(self, transform: Transform) -> dict[str, dict[int, tuple[np.ndarray, int]]]:
        """By set and label: the mean of `transform` over the images, and their number."""
        sums: dict[Group, np.ndarray] = {}
        counts = Counter[Group]()
        self.monitor.begin("Reading", len(self.order))
        batches = Batches(self.paths, self.order, 8, [transform])
        for batch in batches.load(self.num_workers, on_death=self.monitor.warn):
            batch.report(self.monitor)
            for index, values in zip(batch.indices, batch.data.double().numpy(), strict=True):
                group = self.groups[index]
                sums[group] = sums.get(group, 0) + values
                counts[group] += 1
        if not counts:
            raise InputError(f"{self.root}: none of the images can be used")
        means: dict[str, dict[int, tuple[np.ndarray, int]]] = defaultdict(dict)
        for (name, label), count in counts.items():
            means[name][label] = sums[name, label] / count, count
        return means
