"""Decoding and transforming files in worker processes, while the model computes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import joblib
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from s2fnet.data.batch import Batch, Skipped, Transform
from s2fnet.data.folders import Paths
from s2fnet.data.images import ImageError, decode
from s2fnet.memory import return_freed_memory
from s2fnet.runtime.devices import CPU, made_current
from s2fnet.runtime.settings import require


@dataclass
class Batches(Dataset[Batch]):
    """The files `order`, in batches of `size`, each file through all `transforms`.

    A process of a group takes `share` of every batch. Transforms that draw from torch's generator
    need a `seed`: their draws then depend on it and the batch alone, and not on the worker.
    """

    paths: Paths
    order: np.ndarray
    size: int
    transforms: Sequence[Transform]
    seed: tuple[int, ...] = ()
    share: slice | None = None

    def __post_init__(self) -> None:
        require(self.size > 0, "batch_size", "positive", self.size)

    def __len__(self) -> int:
        return -(-len(self.order) // self.size)

    def span(self, number: int) -> np.ndarray:
        """The files of a batch, over all processes."""
        return self.order[number * self.size : (number + 1) * self.size]

    def __getitem__(self, number: int) -> Batch:
        items, indices, formats, skipped = [], [], [], []
        with self._seeded(number):
            for index in self.span(number)[self.share or slice(None)].tolist():
                path = self.paths[index]
                try:
                    item, file_format = decode(path)
                    for transform in self.transforms:
                        item = transform(item)
                except (OSError, ValueError) as error:
                    skipped.append(Skipped(path, _cause(error)))
                    continue
                items.append(item)
                indices.append(index)
                formats.append(file_format)
        return Batch(default_collate(items) if items else torch.empty(0), indices, formats, skipped)

    def load(
        self, workers: int | None, device: torch.device = CPU, start: int = 0
    ) -> Generator[Batch, None, None]:
        """The batches from `start` on, in order, ready to be copied to `device`."""
        workers = _available_workers() if workers is None else workers
        require(workers >= 0, "num_workers", "0 or more", workers)
        numbers, for_gpu = range(start, len(self)), device.type == "cuda"
        return_freed_memory()
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=numbers,
            num_workers=min(workers, len(numbers)) if len(numbers) > 1 else 0,
            collate_fn=_unchanged,
            pin_memory=for_gpu,
            worker_init_fn=_obey_only_the_parent if for_gpu else _yield_to_the_model,
            generator=torch.Generator(),  # or it would draw from the caller's
        )
        with made_current(device):
            loaded = iter(loader)
        while True:
            with made_current(device):  # but not between batches, when the caller's code runs
                batch = next(loaded, None)
            if batch is None:
                return
            yield batch

    @contextmanager
    def _seeded(self, number: int) -> Iterator[None]:
        with torch.random.fork_rng(devices=[], enabled=bool(self.seed)):
            if self.seed:
                seed = np.random.SeedSequence([number, *self.seed]).generate_state(1).item()
                torch.default_generator.manual_seed(seed)
            yield


def _available_workers() -> int:
    if multiprocessing.current_process().daemon:  # a Pool's worker may have no children
        return 0
    return max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def _cause(error: Exception) -> str:
    if isinstance(error, ImageError):
        return error.cause
    return getattr(error, "strerror", None) or str(error)


def _unchanged(batch: Any) -> Any:
    return batch


def _yield_to_the_model(worker: int) -> None:
    """The model's threads wait for each other, so a worker that displaces one stalls them all."""
    os.nice(19)
    _obey_only_the_parent(worker)


def _obey_only_the_parent(_: int) -> None:
    """A terminal or a scheduler signals every process, but the parent still has a step to end."""
    signals, parent = {signal.SIGINT, signal.SIGTERM}, multiprocessing.parent_process()
    assert parent is not None
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def wait() -> None:
        while signal.sigwaitinfo(signals).si_pid != parent.pid:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
