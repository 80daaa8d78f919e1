"""Which folders are the splits of a data set, and which of them a job reads."""

import re
from collections.abc import Callable
from typing import NamedTuple

from s2fnet.data.datasets.classes import is_class
from s2fnet.data.datasets.tree import Folder
from s2fnet.runtime.errors import require

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
# Not splits, but beside such a name one is no category: "test_sdxl", "training", "holdout".
_LIKE_A_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val|valid|validation|eval|dev|hold_?out)(ing|set|data)?(?![a-z])",
    re.IGNORECASE,
)


class Wanted(NamedTuple):
    splits: tuple[str, ...]  # of each folder with splits, the first of these that it has
    insists: bool = False  # that the data has splits at all
    archives: bool = True


TRAINING = Wanted(("train",), archives=False)
VALIDATION = Wanted(("val", "test"), archives=False)
EVALUATION = Wanted(("test", "val"))


class Division(NamedTuple):
    split: str | None  # the one to read, if it is there
    there: list[str]
    reads_the_rest: bool  # what lies beside the splits


def split_of(name: str) -> str | None:
    return _SPLITS.get(name.lower())


def asked_for(split: str | None) -> Wanted:
    """What `--split` means."""
    if split is None:
        return EVALUATION
    require(split_of(split), "split", f"one of {', '.join(_SPLITS)}", split)
    return Wanted((str(split_of(split)),), insists=True)


def divide(
    folder: Folder, wanted: Wanted, within: str | None, holds_data: Callable[[Folder], bool]
) -> Division | None:
    """None if the folder has no splits. `within` is the split that it lies in."""
    children = [(split_of(child.name), child) for child in folder.folders]
    there = sorted({split for split, _ in children if split})
    if len(there) == 1:
        rest = [child for split, child in children if not split]
        labelled_files = bool(folder.files) and holds_data(folder)
        alike = [child.name.lower() for child in rest if _LIKE_A_SPLIT.search(child.name)]
        if alike and (there == ["train"] or any("train" in name for name in alike)):
            if there[0] not in wanted.splits and not wanted.insists:
                return Division(None, there, reads_the_rest=True)
        elif any(map(holds_data, rest)) or labelled_files:
            if there == ["train"]:  # ForenSynths has a category of locomotives
                return None
            if wanted.splits == ("train",):
                return Division(None, there, reads_the_rest=True)
            if not wanted.insists and not any(map(is_class, rest)):  # one set among others
                return None
        elif within:
            return Division(within, there, False) if there == [within] else None
    if not there:
        return None
    offered = [split for split in wanted.splits if split in there]
    # A competition's test images often come without labels.
    usable = (s for s in offered if any(holds_data(c) for split, c in children if split == s))
    return Division(next(usable, offered[0] if offered else None), there, reads_the_rest=False)
