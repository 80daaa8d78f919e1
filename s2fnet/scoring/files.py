"""Feeding files to the scoring loop, for prediction, evaluation, validation and the plots."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import KW_ONLY, dataclass

import numpy as np
from torch import Tensor, nn

from s2fnet.data.batch import Batch, Transform
from s2fnet.data.degrade import degradation
from s2fnet.data.loader import Batches
from s2fnet.data.paths import Paths
from s2fnet.models.checkpoint import inside_wrappers
from s2fnet.models.detector import Detector
from s2fnet.models.first_batch import check_first_batch
from s2fnet.models.inference import Output, device_of, infer, logits_of
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.randomness import seeded
from s2fnet.runtime.ranks import ALONE, Ranks
from s2fnet.runtime.settings import (
    SEED,
    Precision,
    parse_degradation,
    require,
    require_choice,
    require_seed,
)

_BATCH_SIZES = {"cpu": 8, "cuda": 32}


@dataclass(frozen=True)
class Scoring:
    """How images are scored. By default the workers and the batch suit the machine.

    `transform` makes the input of a module that is not ours. `distributed` says whether all of
    torchrun's processes make this call and share its work: by default they do, unless the program
    has made a process group of its own.
    """

    seed: int = SEED
    precision: Precision = "fp32"
    degrade: str | None = None
    batch_size: int | None = None
    num_workers: int | None = None
    _: KW_ONLY
    transform: Transform | None = None
    distributed: bool | None = None

    def __post_init__(self) -> None:
        require_seed(self.seed)
        require_choice("precision", self.precision, Precision)
        size, workers = self.batch_size, self.num_workers
        require(size is None or size > 0, "batch_size", "positive", size)
        require(workers is None or workers >= 0, "num_workers", "0 or more", workers)
        if self.degrade is not None:
            parse_degradation(self.degrade)

    def batch_size_for(self, model: nn.Module) -> int:
        return self.batch_size or _BATCH_SIZES.get(device_of(model).type, 8)


DEFAULT_SCORING = Scoring()


def transform_for(model: nn.Module, own: Transform | None, seed: int | None = None) -> Transform:
    """What makes a model's input from uint8 [3,H,W]. A `seed` restarts for every image."""
    if own is None:
        if not isinstance(inner := inside_wrappers(model), Detector):
            raise ValueError(
                f"a {type(model).__name__} needs transform=, a function from a uint8 [3,H,W] "
                "tensor to its input for one image, such as s2f_kernels.nn.Smash()"
            )
        return inner.transform(seed)

    def transform(pixels: Tensor) -> Tensor:
        if seed is None:
            return own(pixels.contiguous())
        with seeded(seed):
            return own(pixels.contiguous())

    return transform


def score(
    model: nn.Module,
    paths: Paths,
    scoring: Scoring = DEFAULT_SCORING,
    monitor: Monitor = LOG,
    order: np.ndarray | range | None = None,
    output: Output = logits_of,
    check: bool = True,
    ranks: Ranks = ALONE,
) -> Generator[Batch, None, None]:
    """Batches whose `data` are float64 logits [B] on the CPU, or else what `output` returns.

    `order` picks among the paths, and the `ranks` take the batches in turn. A job that scores
    several times need `check` only its first batch.
    """
    device, size = device_of(model), scoring.batch_size_for(model)
    transforms = [degradation(scoring.degrade)] if scoring.degrade else []
    transforms.append(transform_for(model, scoring.transform, scoring.seed))
    batches = Batches(paths, range(len(paths)) if order is None else order, size, transforms)
    mine = range(len(batches))[ranks.share]
    # cuDNN and cuBLAS pick an algorithm by shape, and a score must not depend on its neighbours.
    pad_to = size if device.type == "cuda" else 0
    with closing(batches.load(scoring.num_workers, device, mine, monitor.warn)) as loaded:
        checked = _with_first_checked(model, loaded, scoring.precision) if check else loaded
        for batch in infer(model, checked, paths.__getitem__, scoring.precision, output, pad_to):
            batch.report(monitor)
            yield batch


def _with_first_checked(
    model: nn.Module, batches: Iterator[Batch], precision: Precision
) -> Iterator[Batch]:
    checked = False
    for batch in batches:
        if batch.indices and not checked:
            check_first_batch(model, batch.data, precision, training=False)
            checked = True
        yield batch
