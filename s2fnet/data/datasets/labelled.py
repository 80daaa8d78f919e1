"""The images of a data set that a job reads, each with its label and its set."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from s2fnet.data.datasets import classes
from s2fnet.data.datasets.classes import CLASS_NAMES, FAKE, REAL, Claim, Claims
from s2fnet.data.datasets.paths import Paths
from s2fnet.data.datasets.splits import Wanted, divide, split_of
from s2fnet.data.datasets.tree import Files, Folder, Tree, location_of
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.settings import PathLike

SHARED = -1  # the set of a real image that counts with every set

_FEWEST_CATEGORIES = 4  # among fewer folders, one named "train" is worth a warning


class Labelled(NamedTuple):
    """Images in path order, and within an archive in its own."""

    paths: Paths
    labels: np.ndarray
    set_of: np.ndarray  # an index into `sets`, or SHARED
    sets: list[str]
    splits: list[str]  # those that were read
    missing: dict[str, str]  # the sets, folders and archives that could not be, with the cause

    def members(self, name: str) -> np.ndarray:
        return np.flatnonzero((self.set_of == self.sets.index(name)) | (self.set_of == SHARED))

    def describe(self, root: PathLike) -> str:
        fake = int(self.labels.sum())
        where = f"{root}, split {' and '.join(self.splits)}" if self.splits else root
        return f"{where}: {len(self.labels) - fake:,} real and {fake:,} fake images"


class _Place(NamedTuple):
    claims: Claims = ()
    top: Folder | None = None  # the root's child that this lies in. A split is none
    split: str | None = None
    shared: bool = False


class _Found(NamedTuple):
    files: Files
    place: _Place
    turn: int  # the same for all of an archive's members, which keep their own order


def find_labelled(
    root: PathLike, wanted: Wanted, monitor: Monitor = LOG, real: PathLike | None = None
) -> Labelled:
    """A root with class folders of its own is one set; any other has a set per child.

    The images in `real` count with every set, and then those outside class folders are fake.
    """
    above = (root, *Path(root).resolve().parents)
    if real is not None and location_of(real) in map(location_of, above):
        raise InputError(f"{real}: --real must be another folder than the root, and not hold it")
    search = _Search(Tree(wanted.archives, real), wanted, monitor, real)
    search.visit(top := search.tree.root(root), _Place())
    if real is not None:
        claim = Claim(f"--real {real}", REAL, classes.PLAIN, paired=True)
        search.visit(search.tree.root(real), _Place((claim,), shared=True))
    return search.result(top)


class _Search:
    def __init__(self, tree: Tree, wanted: Wanted, monitor: Monitor, real: PathLike | None) -> None:
        self.tree, self.wanted, self.monitor, self.real = tree, wanted, monitor, real
        self.found: list[_Found] = []
        self.tops: dict[Folder, Claim | None] = {}
        self.lacking: dict[Folder | None, str] = {}  # by top: that the wanted split is not there
        self.missing: dict[str, str] = {}
        self.splits: set[str] = set()
        self.generators: set[Folder] = set()  # the tops whose images need no class folder
        self.turn = 0

    def visit(self, folder: Folder, place: _Place) -> None:
        if folder.fault:
            self.missing[folder.path] = folder.fault
        if folder.holds_left_out and place.top:  # as `coco` does, of `coco/val2017`
            self.generators.discard(place.top)
        claims = classes.claims_among(folder.folders)
        for item, split in self._to_read(folder, place):
            self.turn += not folder.is_packed
            if isinstance(item, Files):
                self.found.append(_Found(item, place, self.turn))
            elif split:
                self.splits.add(split)
                self.visit(item, place._replace(split=split))
            else:
                self.visit(item, self._place_of(item, claims.get(item.path), place))

    def _to_read(
        self, folder: Folder, place: _Place
    ) -> Iterator[tuple[Folder | Files, str | None]]:
        """What is ours in a folder, each with the split that it is."""

        def holds_data(inner: Folder) -> bool:
            if not place.claims and self.real is None:
                is_labelled = any(files.label is not None for files in inner.files)
                return is_labelled if inner is folder else classes.holds_labels(inner)
            return any(below.files or below.fault for below in inner.walk())

        division = divide(folder, self.wanted, place.split, holds_data)
        if division and not division.split and not division.reads_the_rest:
            there, needed = " and ".join(division.there), " or ".join(self.wanted.splits)
            self.lacking[place.top] = f"{folder.path} holds the split {there}, and no {needed}"
        for item in folder.items:
            split = split_of(item.name) if isinstance(item, Folder) else None
            if division is None:
                if split == "train" and len(folder.folders) < _FEWEST_CATEGORIES:
                    self.monitor.warn(f"{folder.path}: `train` is read as a category, not a split")
                yield item, None
            elif split and split == division.split:
                yield item, split
            elif not split and division.reads_the_rest:
                yield item, None
            elif isinstance(item, Files):
                self.tree.passed_over.append(f"the images in {folder.path}, which are in no split")
            elif not split and holds_data(item):
                self.tree.passed_over.append(f"{item.path}, which is in no split")
            elif split and division.reads_the_rest:
                self.monitor.note(f"{item.path} is another split, and is not read")

    def _place_of(self, folder: Folder, claim: Claim | None, place: _Place) -> _Place:
        is_top = place.top is None and not place.shared and bool(folder.name)
        if is_top:
            self.tops[folder] = claim
            if self.real is not None:
                self.generators.add(folder)
        presumed_fake = self.real is not None and not place.claims
        if presumed_fake and claim and not claim.paired and folder.name.lower() == "nature":
            is_category = claim.among_others and not is_top
            if not is_category and not any(map(classes.holds_labels, folder.folders)):
                raise InputError(
                    f"{folder.path}: cannot tell whether these are real images, as in GenImage, "
                    "or a generator's pictures of nature. Rename the folder"
                )
            claim = None
        claims = classes.extended(place.claims, claim) if claim else place.claims
        return place._replace(claims=claims, top=folder if is_top else place.top)

    def _label_of(self, found: _Found) -> int | None:
        own, claim = found.files.label, classes.standing(found.place.claims)
        example = self.tree.paths[found.files.indices[0]]
        if claim and own is not None and own != claim.label and claim.strength > classes.LOOSE:
            raise classes.ambiguity(example, f"{CLASS_NAMES[own]} by its .cls member", claim)
        label = claim.label if claim and own is None else own
        if found.place.shared and label != REAL:
            raise classes.ambiguity(example, "fake", found.place.claims[0])
        return FAKE if label is None and found.place.top in self.generators else label

    def _is_one_set(self, labelled: list[tuple[_Found, int]]) -> bool:
        """A lone `real` beside whole sets is one of them, and does not merge them."""
        tops = {found.place.top for found, _ in labelled}
        own = [c for top in tops if top and (c := self.tops[top]) and not c.overruled]
        sure = any(claim.paired or claim.strength == classes.NUMBERED for claim in own)
        return self.real is None and (sure or len(own) == len(tops))

    def result(self, root: Folder) -> Labelled:
        labels = [(found, self._label_of(found)) for found in self.found]
        labelled = [(found, label) for found, label in labels if label is not None]
        one_set = self._is_one_set(labelled)
        if not one_set:
            self._find_absent_sets()
        self._report([found.files for found, label in labels if label is None])
        self._require_images(root, [found.place for found, _ in labelled])
        sets: dict[str, int] = {}

        def set_of(place: _Place) -> int:
            name = root.name if one_set or place.top is None else place.top.name
            return SHARED if place.shared else sets.setdefault(name, len(sets))

        counts = [len(found.files.indices) for found, _ in labelled]
        indices = np.concatenate([found.files.indices for found, _ in labelled])
        rows = [(found.turn, label, set_of(found.place)) for found, label in labelled]
        turns, label_of, sets_of = np.array(rows, np.int32).repeat(counts, 0).T
        order = np.lexsort((indices, turns))
        paths, ordered = self.tree.paths.select(indices[order]), label_of[order].astype(np.int8)
        return Labelled(paths, ordered, sets_of[order], [*sets], sorted(self.splits), self.missing)

    def _find_absent_sets(self) -> None:
        """A child that holds only other files, such as `docs`, was never a set."""
        present = {found.place.top for found in self.found}
        for top in self.tops:
            is_named = any(f"{path}/".startswith(f"{top.path}/") for path in self.missing)
            if top in present or is_named or self.wanted.splits == ("train",):
                continue
            if self.real is not None and top not in self.generators:
                self.lacking.pop(top, None)
            elif top in self.lacking:
                self.missing[top.path] = self.lacking.pop(top)
            elif classes.holds_labels(top) or not any(f.has_other_files for f in top.walk()):
                self.missing[top.path] = "no images in this set"

    def _report(self, unlabelled: list[Files]) -> None:
        for path, cause in self.missing.items():
            self.monitor.miss(path, cause)
        for message in self.lacking.values() if self.found else ():
            self.monitor.warn(message)
        for what in dict.fromkeys(self.tree.passed_over):
            self.monitor.warn(f"ignored {what}")
        entries = (self.tree.paths.entry(i) for files in unlabelled for i in files.indices)
        count, example = 0, ""
        for path, _, fault in entries:
            if fault:
                self.missing[path] = fault
                self.monitor.miss(path, fault)
            else:
                count, example = count + 1, example or path
        if count:
            reals = [c.path for c in self.tops.values() if c and c.label == REAL and not c.paired]
            hint = f". If they are fake, use eval --real {reals[0]}" if reals else ""
            self.monitor.warn(
                f"ignored {count} image(s) outside class folders, such as {example}{hint}"
            )

    def _require_images(self, root: Folder, places: list[_Place]) -> None:
        if all(place.shared for place in places):
            causes = [*self.lacking.values(), *(f"{p}: {c}" for p, c in self.missing.items())]
            unnamed = "no images in folders named 0_real or 1_fake, real or fake, or nature or ai"
            raise InputError(causes[0] if causes else f"{root.path}: {unnamed}")
        if self.real is not None and not any(place.shared for place in places):
            raise InputError(f"{self.real}: no images to read in the folder given as --real")
        if self.wanted.insists and not self.splits:
            raise InputError(f"{root.path}: no split {self.wanted.splits[0]} lies below this root")


def require_both_classes(images: Labelled, root: PathLike) -> None:
    if missing := {REAL, FAKE} - set(np.unique(images.labels).tolist()):
        raise InputError(f"{root}: no {CLASS_NAMES[missing.pop()]} images; both classes are needed")
