"""The files of a run that release 0.1 began. It goes on with them, so these rules never change."""

import hashlib
import os
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np

from s2fnet.data.datasets.archives import is_clutter
from s2fnet.data.datasets.folders import Identity, identity_of, prefix_of
from s2fnet.data.datasets.labelled import Labelled
from s2fnet.data.datasets.paths import Paths
from s2fnet.data.images.decoding import open_file, read_header

_NUMBERED, _GENIMAGE = {"0_real": 0, "1_fake": 1}, {"nature": 0, "ai": 1}
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".jp2", ".ppm", ".pgm"),
)


def find_as_first_release(root: str, split: str) -> tuple[Labelled, str]:
    """The images, and their fingerprint."""
    top, paths, labels, digest = prefix_of(root), Paths(), array("b"), hashlib.sha256()
    for prefix, names in _walk(top, "", split):
        if (label := _label_of(prefix)) is not None:
            for name in names:
                paths.append(top + prefix + name)
            labels.extend([label] * len(names))
            digest.update(os.fsencode("\0".join([prefix, *names, ""])))
    one_set = np.zeros(len(paths), np.int32)
    return Labelled(paths, np.array(labels, np.int8), one_set, [root], [], {}), digest.hexdigest()


def _label_of(prefix: str) -> int | None:
    parts = prefix.lower().split("/")
    return next((names[p] for names in (_NUMBERED, _GENIMAGE) for p in parts if p in names), None)


def _walk(
    top: str, prefix: str, split: str, above: tuple[Identity, ...] = ()
) -> Iterator[tuple[str, list[str]]]:
    if (identity := identity_of(here := top + prefix)) in above:
        return
    with os.scandir(here) as scan:
        entries = sorted((e.name, _is_folder(e)) for e in scan if not is_clutter(e.name))
    children = {name.lower() for name, is_folder in entries if is_folder}
    has_splits = _label_of(prefix) is None and children >= {"train", "val"}
    for is_folder, run in groupby(entries, key=lambda entry: entry[1]):
        names = [name for name, _ in run if is_folder or _is_image(here + name)]
        if names and not is_folder:
            yield prefix, names
        for name in names if is_folder else ():
            if not has_splits or name.lower() == split:
                yield from _walk(top, f"{prefix}{name}/", split, (*above, identity))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def _is_image(path: str) -> bool:
    if path.lower().endswith(_SUFFIXES):
        return True
    with suppress(Exception), open_file(path) as file:
        return bool(read_header(file))
    return False
