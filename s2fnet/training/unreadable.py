"""Noticing that so many files are lost that training on the rest would spoil the model."""

import os
from collections.abc import Sequence

import numpy as np

from s2fnet.data.datasets.classes import CLASS_NAMES, FAKE, REAL
from s2fnet.data.datasets.labelled import Labelled
from s2fnet.data.images.decoding import ImageError, cause_of, open_file
from s2fnet.runtime.errors import InputError

_LOOKED_AT = 500  # files per class
_WINDOW = 512  # files that are judged together
_FEWEST = 20  # of a class, to judge it by
_MOST, _MOST_OF_A_CLASS = 0.5, 0.9


class Census:
    """Looks at a fixed choice of each class's files, without decoding them."""

    def __init__(self, images: Labelled, root: str) -> None:
        self.root, self.sizes = root, np.bincount(images.labels, minlength=2)
        random = np.random.RandomState(0)
        classes = (np.flatnonzero(images.labels == label) for label in (REAL, FAKE))
        picks = (random.permutation(members)[:_LOOKED_AT].tolist() for members in classes)
        self.chosen = [[images.paths[index] for index in indices] for indices in picks]

    def check(self) -> None:
        faults = [[*filter(None, map(_fault_of, paths))] for paths in self.chosen]
        shares = np.array([*map(len, faults)]) / [len(paths) for paths in self.chosen]
        example = max(faults, key=len)[:1]
        require_usable(self.root, self.sizes, shares * self.sizes, "".join(example))


def _fault_of(path: str) -> str | None:
    try:
        with open_file(path) as file:
            return None if os.read(file.fileno(), 1) else f"{path}: the file is empty"
    except (OSError, ImageError) as error:
        return f"{path}: {cause_of(error)}"


class Tally:
    """Counts the files of an epoch that fail, by class, a window at a time."""

    def __init__(self, census: Census) -> None:
        self.census, self.seen, self.lost = census, np.zeros(2, int), np.zeros(2, int)
        self.example = ""

    def add(self, labels: np.ndarray, lost: Sequence[int]) -> None:
        self.seen += np.bincount(labels, minlength=2)
        self.lost += lost

    @property
    def looks_hopeless(self) -> bool:
        return _loss(self.seen, self.lost) is not None

    def judge(self, is_last: bool) -> None:
        """A few files can fail together by chance, so it waits for a window or a whole epoch."""
        total, whole = self.seen.sum(), self.census.sizes.sum()
        if total >= min(_WINDOW, whole) or (is_last and total >= _WINDOW // 8):
            enough = self.seen >= np.minimum(self.census.sizes, _FEWEST)
            require_usable(self.census.root, self.seen, self.lost * enough, self.example)
            self.seen[enough] = self.lost[enough] = 0


def require_usable(root: str, files: np.ndarray, lost: np.ndarray, example: str) -> None:
    if loss := _loss(files, lost):
        raise InputError(f"{root}: {loss}" + f", for example {example}" * bool(example))


def _loss(files: np.ndarray, lost: np.ndarray) -> str | None:
    groups = [("", files.sum(), lost.sum(), _MOST)]
    groups += [(f"{n} ", files[c], lost[c], _MOST_OF_A_CLASS) for c, n in enumerate(CLASS_NAMES)]
    failing = [(gone / count, name) for name, count, gone, limit in groups if gone > limit * count]
    if not failing:
        return None
    share, name = max(failing, key=lambda group: group[0])
    if share == 1:
        return f"none of the {name}images can be used"
    return f"{share:.0%} of the {name}images cannot be used"
