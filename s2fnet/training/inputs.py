"""A run's training and validation images, and what is suspect about them."""

import filecmp
import hashlib
import os
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from s2fnet.checkpoints.migrations import READING, find_as_first_release
from s2fnet.data.datasets.bias import Size, format_bias, size_bias
from s2fnet.data.datasets.folders import prefix_of
from s2fnet.data.datasets.labelled import Labelled, find_labelled, require_both_classes
from s2fnet.data.datasets.paths import Paths
from s2fnet.data.datasets.splits import TRAINING, VALIDATION, Wanted, split_of
from s2fnet.data.images.decoding import format_of, open_file, read_header
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.monitor import Monitor
from s2fnet.training.recipe import Recipe
from s2fnet.training.unreadable import Census

_HEADERS = 200  # per class


class Inputs(NamedTuple):
    training: Labelled
    validation: Labelled | None
    fingerprints: list[str | None]  # of the paths below each root, so data that moved keeps them
    reading: int


def find_inputs(recipe: Recipe, state: dict[str, Any] | None, monitor: Monitor) -> Inputs:
    reading, before = (state["reading"], state["data"]) if state else (READING, [None, None])

    def find(name: str, root: str | None, split: Wanted, then: str | None) -> tuple[Any, Any]:
        images, now = _find(root, split, reading, monitor) if root else (None, None)
        if state and now != then:
            raise InputError(
                f"cannot resume: {name} does not hold the images that the run began with. "
                "To train on others, start a new run with --pretrained"
            )
        if images and root:
            require_both_classes(images, root)
            Census(images, root).check()
        return images, now

    training, first = find("train_root", recipe.train_root, TRAINING, before[0])
    validation, second = find("val_root", recipe.val_root, VALIDATION, before[1])
    return Inputs(training, validation, [first, second], reading)


def _find(root: str, split: Wanted, reading: int, monitor: Monitor) -> tuple[Labelled, str]:
    if reading != READING:
        return find_as_first_release(root, "train" if split is TRAINING else "val")
    images = find_labelled(root, split, monitor)
    paths = images.paths.digest(len(prefix_of(root)))
    return images, hashlib.sha256(paths.encode() + images.labels.tobytes()).hexdigest()


def announce(inputs: Inputs, recipe: Recipe, monitor: Monitor) -> None:
    training, validation = inputs.training, inputs.validation
    monitor.note(f"Training on {training.describe(recipe.train_root)}")
    if inputs.reading != READING and (held_out := _held_out(training.paths, recipe.train_root)):
        monitor.warn(
            "this run began under an earlier version, and keeps its old files. They include "
            f"{len(held_out):,} test or validation image(s), such as {held_out[0]}, so scores on "
            "those mean nothing. A new run would leave them out"
        )
    for bias in _biases(Census(training, recipe.train_root)):
        monitor.warn(f"in the training images, {bias}. A detector can learn that instead")
    if validation is None:
        return
    monitor.note(f"Validating on {validation.describe(str(recipe.val_root))}")
    if "test" in validation.splits:
        monitor.warn(
            f"{recipe.val_root} has no val split, so validation reads test. The best model is "
            "chosen on those images, which flatters its score on them"
        )
    if seen := _also_in(training.paths, validation.paths):
        monitor.warn(
            f"{len(seen):,} of {len(validation.paths):,} validation images are training images "
            f"too, such as {seen[0]}, so validation flatters the model"
        )


def _held_out(paths: Paths, root: str) -> Paths:
    cut = len(prefix_of(root))
    return Paths(p for p in paths if {"test", "val"} & {*map(split_of, p[cut:].split("/")[:-1])})


def _biases(census: Census) -> list[str]:
    formats, sizes = (Counter[str](), Counter[str]()), (list[Size](), list[Size]())
    for label, paths in enumerate(census.chosen):
        for path in paths[:_HEADERS]:
            with suppress(Exception), open_file(path) as file:  # the loader will name it
                header = read_header(file)
                formats[label][format_of(header)] += 1
                sizes[label].append(header.size)
    return [bias for bias in (format_bias(*formats), size_bias(*sizes)) if bias]


def _also_in(training: Paths, validation: Paths) -> list[str]:
    """The validation files that are training files by any link or mount, or copies by name."""
    candidates: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for path in validation:
        for key in _keys_of(path):
            candidates[key].append(path)
    seen: set[str] = set()
    for path in training:
        for is_copy, key in enumerate(_keys_of(path)):
            for other in candidates.get(key, ()):
                with suppress(OSError):
                    if other not in seen and (not is_copy or filecmp.cmp(path, other, False)):
                        seen.add(other)
    return sorted(seen)


def _keys_of(path: str) -> list[tuple[Any, ...]]:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return []
    keys = [(status.st_dev, status.st_ino), (path.rpartition("/")[2], status.st_size)]
    return keys if status.st_size else []
