"""Finding images on disk, and the sets and classes that their folders put them in."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from s2fnet.data.images import is_image
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.settings import PathLike

REAL, FAKE = 0, 1
CLASS_NAMES = ("real", "fake")

_CLASSES = {"0_real": REAL, "1_fake": FAKE}
_GENIMAGE_CLASSES = {"nature": REAL, "ai": FAKE}
_SPLITS = {"train", "val"}
_CLUTTER = {"thumbs.db", "__macosx"}


class Paths:
    """A list of paths in one buffer. Forked workers would each end up copying a list of strings."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._bytes, self._ends = bytearray(), array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        self._bytes += os.fsencode(path)
        self._ends.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(bytes(self._bytes[self._ends[index] : self._ends[index + 1]]))

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


class Labelled(NamedTuple):
    """Images in path order, with their labels. Each set is a run of them."""

    paths: Paths
    labels: np.ndarray
    sets: dict[str, range]
    fingerprint: str  # of the paths below the root, so a data set that was moved keeps it


class _Folder(NamedTuple):
    prefix: str  # the path with its last slash
    parts: tuple[str, ...] = ()  # the folders below the root
    label: int | None = None
    depth: int = 0  # how many of `parts` lie above the class folder

    def child(self, name: str) -> "_Folder":
        label, depth, key = self.label, self.depth, name.lower()
        # A category called "nature" may hold 0_real and 1_fake, or lie inside one of them.
        if key in _CLASSES and (label is None or self.parts[depth].lower() not in _CLASSES):
            label, depth = _CLASSES[key], len(self.parts)
        elif key in _GENIMAGE_CLASSES and label is None:
            label, depth = _GENIMAGE_CLASSES[key], len(self.parts)
        return _Folder(f"{self.prefix}{name}/", (*self.parts, name), label, depth)


def find_images(path: PathLike) -> Paths:
    """A file, or every image below a folder, in path order."""
    if not Path(path).is_dir():
        if not os.path.lexists(path):
            raise FileNotFoundError(f"{path}: no such file or folder")
        return Paths([str(Path(path))])
    paths = Paths(folder.prefix + name for folder, names in _walk(_top(path)) for name in names)
    if not paths:
        raise ValueError(f"{path}: no images in this folder")
    return paths


def find_labelled(root: PathLike, split: str, monitor: Monitor = LOG) -> Labelled:
    """The images in class folders. Of a folder with both `train` and `val`, only `split` is read.

    A root with class folders of its own is one set; any other has a set per child.
    """
    top, paths, labels, digest = _top(root), Paths(), array("b"), hashlib.sha256()
    starts: dict[str, int] = {}
    single, unlabelled, example = False, 0, ""
    for folder, names in _walk(top, split):
        if folder.label is None:
            unlabelled, example = unlabelled + len(names), example or folder.prefix + names[0]
            continue
        single |= folder.depth == 0
        starts.setdefault(folder.parts[0], len(paths))
        for name in names:
            paths.append(folder.prefix + name)
        labels.extend([folder.label] * len(names))
        digest.update(os.fsencode("\0".join([folder.prefix[len(top.prefix) :], *names, ""])))
    if not paths:
        raise ValueError(
            f"{root}: no images in folders named 0_real or 1_fake (or GenImage's nature or ai)"
        )
    if unlabelled:
        monitor.warn(f"ignored {unlabelled} image(s) outside class folders, such as {example}")
    if single:
        starts = {Path(os.path.abspath(root)).name: 0}  # noqa: PTH100 (a link keeps its name)
    ranges = map(range, starts.values(), [*starts.values(), len(paths)][1:])
    sets = dict(zip(starts, ranges, strict=True))
    return Labelled(paths, np.frombuffer(labels, np.int8), sets, digest.hexdigest())


def require_both_classes(images: Labelled, root: PathLike) -> None:
    if missing := {REAL, FAKE} - set(np.unique(images.labels).tolist()):
        raise ValueError(f"{root}: no {CLASS_NAMES[missing.pop()]} images; both classes are needed")


def _top(root: PathLike) -> _Folder:
    return _Folder("" if Path(root) == Path() else f"{Path(root)}/".replace("//", "/"))


def _walk(
    folder: _Folder, split: str | None = None, above: tuple[tuple[int, int], ...] = ()
) -> Iterator[tuple[_Folder, list[str]]]:
    """Runs of neighbouring images, in path order. Only folders and links cost a `stat`."""
    status = Path(folder.prefix).stat()
    identity = status.st_dev, status.st_ino
    if identity in above:  # a link back to a parent
        return
    with os.scandir(folder.prefix or ".") as scan:
        entries = sorted(
            (entry.name, _is_folder(entry))
            for entry in scan
            if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
        )
    children = {name.lower() for name, is_folder in entries if is_folder}
    has_splits = split is not None and folder.label is None and children >= _SPLITS
    for is_folder, run in groupby(entries, key=lambda entry: entry[1]):
        if not is_folder:
            if names := [name for name, _ in run if is_image(folder.prefix + name)]:
                yield folder, names
            continue
        for name, _ in run:
            if not has_splits:
                yield from _walk(folder.child(name), split, (*above, identity))
            elif name.lower() == split:  # a split names no set
                inside = folder._replace(prefix=f"{folder.prefix}{name}/")
                yield from _walk(inside, split, (*above, identity))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
