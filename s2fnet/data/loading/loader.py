"""Decoding and transforming files in worker processes, while the model computes."""

import math
import random
import tempfile
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from s2fnet.data.datasets.archives import Reader
from s2fnet.data.datasets.paths import Entry, Paths
from s2fnet.data.images.decoding import BLOCK, ImageError, MakeRoom, blamed_on, cause_of, decode
from s2fnet.data.loading.batch import Batch, Checker, Skipped, Transform
from s2fnet.data.loading.workers import Reading, default_workers, made_by_workers
from s2fnet.runtime.devices import CPU, seeded
from s2fnet.runtime.errors import require
from s2fnet.runtime.monitor import Monitor


def window(pixels: Tensor, side: int) -> Tensor:
    """[H,W,3], a random part of at most `side`² pixels. It starts where a JPEG's block does."""
    top, left = (random.randrange(0, max(n - side, 0) + 1, BLOCK) for n in pixels.shape[1:])
    return pixels[:, top : top + side, left : left + side].permute(1, 2, 0)


class Decoded:
    """Holds the windows in `batches`, of one each, from among `count` files.

    They are decoded once, and then read from a temporary file that all workers share.
    """

    def __init__(self, batches: Iterable[Batch], count: int, monitor: Monitor) -> None:
        self._places = np.full((count, 3), -1)  # offset, height and width
        with tempfile.TemporaryFile() as file:
            for batch in batches:
                batch.report(monitor)
                if batch.indices:
                    self._places[batch.indices] = file.tell(), *batch.data.shape[1:3]
                    try:
                        file.write(batch.data.numpy().data)
                    except OSError as error:
                        place = f"decoded images in {tempfile.gettempdir()} (TMPDIR moves them)"
                        raise OSError(error.errno, error.strerror, place) from None
            file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            self._bytes = np.asarray(np.memmap(file, np.uint8, "r+"))

    def get(self, index: int) -> Tensor | None:
        """[3,H,W], not to be changed. None if the file could not be decoded."""
        offset, *size = self._places[index].tolist()
        if offset < 0:
            return None
        pixels = self._bytes[offset : offset + 3 * math.prod(size)]
        return torch.from_numpy(pixels.reshape(*size, 3).transpose(2, 0, 1))


@dataclass
class Batches:
    """The files `order`, in batches of `size`, each degraded, checked and transformed.

    A process of a group takes `share` of every batch. Transforms that draw random numbers need a
    `seed`: their draws then depend on it and the batch alone, and not on the worker.
    """

    paths: Paths
    order: np.ndarray | range
    size: int
    transforms: Sequence[Transform]
    seed: tuple[int, ...] = ()
    share: slice | None = None
    decoded: Decoded | None = None  # it stands in for the files that it holds
    degrade: Transform | None = None
    check: Checker | None = None
    _reader: Reader = field(default_factory=Reader, init=False)

    def __len__(self) -> int:
        return -(-len(self.order) // self.size)

    def span(self, number: int) -> np.ndarray:
        """The files of a batch, over all processes."""
        return np.asarray(self.order[number * self.size : (number + 1) * self.size])

    def _make(self, number: int, reading: Reading, fatal: Mapping[int, str]) -> Batch:
        items, indices, formats, skipped, failed = [], [], [], [], []
        with seeded(number, *self.seed) if self.seed else nullcontext():
            for index in self.span(number)[self.share or slice(None)].tolist():
                entry = self.paths.entry(index)
                entry = entry._replace(fault=fatal[index]) if index in fatal else entry
                with reading(index) as make_room:
                    try:
                        item, file_format, check = self._read(index, entry, make_room)
                    except (ImageError, MemoryError) as error:
                        skipped.append(Skipped(index, entry.path, cause_of(error)))
                        continue
                items.append(item)
                indices.append(index)
                formats.append(file_format)
                failed.append(check)
        return Batch(_stacked(items), indices, formats, skipped, failed)

    def _read(
        self, index: int, entry: Entry, make_room: MakeRoom
    ) -> tuple[Tensor, str, str | None]:
        item, file_format = self.decoded.get(index) if self.decoded else None, ""
        if item is None:
            try:
                file = self._reader.open(entry)
            except OSError as error:
                raise ImageError(entry.path, cause_of(error)) from error
            with file:
                item, file_format = decode(file, entry.path, make_room)
        with blamed_on(entry.path):
            item = self.degrade(item) if self.degrade else item
            failed = self.check(item) if self.check else None  # first: a transform may overwrite
            for transform in self.transforms:
                item = transform(item)
        return item, file_format, failed

    def load(
        self,
        workers: int | None,
        device: torch.device = CPU,
        numbers: range | None = None,
        on_death: Callable[[str], None] | None = None,
    ) -> Generator[Batch, None, None]:
        """The batches `numbers`, or all, in order and ready to be copied to `device`.

        A worker's death raises WorkerDied, unless `on_death` is there to be told.
        """
        workers = default_workers() if workers is None else workers
        require(workers >= 0, "num_workers", "0 or more", workers)
        numbers = range(len(self)) if numbers is None else numbers
        if not workers:
            with Reader() as self._reader:
                yield from (self._make(number, lambda _: nullcontext(), {}) for number in numbers)
            return
        made = made_by_workers(self._make, self.paths, numbers, workers, device, on_death)
        with closing(made):
            yield from _one_ahead(made) if device.type == "cuda" else made


def _stacked(items: list[Tensor]) -> Tensor:
    kinds = {f"{list(i.shape)}" if isinstance(i, Tensor) else type(i).__name__ for i in items}
    if len(kinds) > 1 or not all(isinstance(item, Tensor) for item in items):
        found = " and ".join(sorted(kinds))
        raise TypeError(f"transform must return tensors of one shape, got {found}")
    return torch.stack(items) if items else torch.empty(0, device="cpu")


def _one_ahead(batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
    """Copying a batch takes about as long as launching a GPU's step, so a thread does it."""
    batch = next(batches, None)  # forks the workers from the caller's thread
    with ThreadPoolExecutor(1) as thread:
        while batch is not None:
            following = thread.submit(next, batches, None)
            yield batch
            batch = following.result()
