"""Running a model over files: the loop under prediction, evaluation and validation."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from s2fnet.degrade import DEGRADATIONS
from s2fnet.devices import autocast, float32_mode
from s2fnet.folders import Paths
from s2fnet.loader import Batch, Batches, Transform
from s2fnet.model import Detector
from s2fnet.monitor import LOG, Monitor
from s2fnet.settings import SEED, Degradation, Precision, require, require_choice

_BATCH_SIZES = {"cpu": 8, "cuda": 32}


@dataclass(frozen=True)
class Scoring:
    """How images are scored. By default a worker per core, and a batch that suits the device."""

    seed: int = SEED
    precision: Precision = "fp32"
    degrade: Degradation | None = None
    batch_size: int | None = None
    num_workers: int | None = None

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, "seed", "between 0 and 2**32 - 1", self.seed)
        require_choice("precision", self.precision, Precision)
        if self.degrade is not None:
            require_choice("degrade", self.degrade, Degradation)


DEFAULT_SCORING = Scoring()


def score(
    model: Detector,
    paths: Paths,
    scoring: Scoring = DEFAULT_SCORING,
    monitor: Monitor = LOG,
    order: np.ndarray | None = None,
    forward: Callable[[Tensor], Tensor] | None = None,
) -> Generator[Batch, None, None]:
    """Batches whose `data` are float64 logits [B] on the CPU, or else what `forward` returns.

    The model runs where its weights are, as in eval mode. `order` picks among the paths.
    """
    device = next(model.parameters()).device
    on_gpu = device.type == "cuda"
    transforms: list[Transform] = [DEGRADATIONS[scoring.degrade]] if scoring.degrade else []
    transforms.append(model.transform(scoring.seed))
    size = _BATCH_SIZES.get(device.type, 8) if scoring.batch_size is None else scoring.batch_size
    batches = Batches(paths, np.arange(len(paths)) if order is None else order, size, transforms)

    def launch(batch: Batch) -> tuple[Batch, torch.Event | None]:
        if not batch.indices:
            return batch, None
        views, precision = batch.data.to(device, non_blocking=True), scoring.precision
        if on_gpu and len(views) < size:
            # cuDNN picks its algorithm by shape, and a score must not depend on its neighbours.
            views = torch.cat([views, views.new_zeros(size - len(views), *views.shape[1:])])
        with torch.no_grad(), model._as_in_eval(), float32_mode(precision):
            with autocast(precision, device):
                output = forward(views) if forward else model(views)[:, 0]
            data = output[: len(batch.indices)].double().to("cpu", non_blocking=on_gpu)
        copied = torch.cuda.current_stream(device).record_event() if on_gpu else None
        return batch._replace(data=data), copied

    def collect(batch: Batch, copied: torch.Event | None) -> Batch:
        if copied is not None:
            copied.synchronize()
        if not batch.data.isfinite().all():
            path = paths[batch.indices[int((~batch.data.isfinite()).nonzero()[0, 0])]]
            raise FloatingPointError(
                f"the model's output for {path} is not finite at precision {scoring.precision}"
            )
        batch.report(monitor)
        return batch

    running = []
    with closing(batches.load(scoring.num_workers, on_gpu)) as loaded:
        for batch in loaded:
            running.append(launch(batch))
            if len(running) > on_gpu:  # a GPU gets its next batch before we wait for the last
                yield collect(*running.pop(0))
    if running:
        yield collect(*running.pop())
