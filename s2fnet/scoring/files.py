"""Feeding files to the scoring loop, for prediction, evaluation, validation and the plots."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from s2fnet.data.batch import Batch, Transform
from s2fnet.data.degrade import DEGRADATIONS
from s2fnet.data.folders import Paths
from s2fnet.data.loader import Batches
from s2fnet.models.detector import Detector
from s2fnet.models.first_batch import check_first_batch
from s2fnet.models.inference import Output, device_of, infer, logits_of
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.settings import SEED, Degradation, Precision, require_choice, require_seed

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
        require_seed(self.seed)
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
    output: Output = logits_of,
    check: bool = True,
) -> Generator[Batch, None, None]:
    """Batches whose `data` are float64 logits [B] on the CPU, or else what `output` returns.

    `order` picks among the paths. A job that scores several times need `check` only its first batch.
    """
    device = device_of(model)
    transforms: list[Transform] = [DEGRADATIONS[scoring.degrade]] if scoring.degrade else []
    transforms.append(model.transform(scoring.seed))
    size = _BATCH_SIZES.get(device.type, 8) if scoring.batch_size is None else scoring.batch_size
    batches = Batches(paths, np.arange(len(paths)) if order is None else order, size, transforms)
    # cuDNN and cuBLAS pick an algorithm by shape, and a score must not depend on its neighbours.
    pad_to = size if device.type == "cuda" else 0
    with closing(batches.load(scoring.num_workers, device)) as loaded:
        checked = _with_first_checked(model, loaded, scoring.precision) if check else loaded
        for batch in infer(model, checked, paths.__getitem__, scoring.precision, output, pad_to):
            batch.report(monitor)
            yield batch


def _with_first_checked(
    model: Detector, batches: Iterator[Batch], precision: Precision
) -> Iterator[Batch]:
    checked = False
    for batch in batches:
        if batch.indices and not checked:
            check_first_batch(model, batch.data, precision, training=False)
            checked = True
        yield batch
