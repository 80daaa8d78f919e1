"""What earlier releases stored, in today's form. Stored files stay, so these rules never change."""

import hashlib
import os
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from s2fnet.data.datasets.archives import is_clutter
from s2fnet.data.datasets.folders import Identity, identity_of, prefix_of
from s2fnet.data.datasets.labelled import Labelled
from s2fnet.data.datasets.paths import Paths
from s2fnet.data.images.decoding import open_file, read_header
from s2fnet.models.config import PATCHCRAFT

READING = 2  # the version of the rules by which a run finds its files. The first release's are 1

_SINCE_VERSION_3 = ("draws", "calibration")
_ONE_DRAW = {"draws": 1}

_NUMBERED, _GENIMAGE = {"0_real": 0, "1_fake": 1}, {"nature": 0, "ai": 1}
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".jp2", ".ppm", ".pgm"),
)


def migrate_checkpoint(
    metadata: Mapping[str, str],
) -> tuple[Mapping[str, Any], Mapping[str, str] | None]:
    """Its entries as the newest version has them, and those that its checksum covers, if any."""
    version = metadata["format_version"]
    if version not in ("1", "2"):
        return metadata, metadata
    # There, entries of these names would be someone else's.
    own = {name: text for name, text in metadata.items() if name not in _SINCE_VERSION_3}
    implied = _implied_by_version_1(own.get("variant")) if version == "1" else {}
    return _ONE_DRAW | implied | own, own if version == "2" or "sha256" in own else None


def migrate_training_state(state: dict[str, Any]) -> dict[str, Any]:
    state = {"reading": 1, "layers": None} | state
    if state["format_version"] == 1:
        old = state.pop("architecture")
        patch, grid, count = old["patches"]
        variant = old["variant"] or PATCHCRAFT
        network = {"variant": variant, "groups": old["groups"], "lfa": old["lfa"]}
        patches = {"size": patch * grid, "grid": grid, "count": count}
        state["config"] = network | patches | _implied_by_version_1(variant)
    if state.get("config"):
        state["config"] = _ONE_DRAW | state["config"]
    return state


def _implied_by_version_1(variant: str | None) -> dict[str, Any]:
    return {"channels": 32} | ({"groups": 8, "lfa": "none"} if variant == PATCHCRAFT else {})


def find_as_first_release(root: str, split: str) -> tuple[Labelled, str]:
    """The images that a run of release 0.1 goes on with, and their fingerprint."""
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
    for is_folder, alike in groupby(entries, key=lambda entry: entry[1]):
        names = [name for name, _ in alike if is_folder or _is_image(here + name)]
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
