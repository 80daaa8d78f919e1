"""Feeding files to the scoring loop, for prediction, evaluation, validation and the plots."""

__lazy_modules__ = ["s2fnet.data.images.degrade"]  # SciPy would delay every other job's start

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from copy import copy
from dataclasses import KW_ONLY, dataclass, field, replace

import numpy as np
from torch import Tensor, nn

from s2f_kernels.checks import UnusableImageError
from s2fnet.data.datasets.paths import Paths
from s2fnet.data.images.degrade import degradation
from s2fnet.data.images.draws import repeated
from s2fnet.data.loading.batch import Batch, Examine, Transform
from s2fnet.data.loading.loader import Batches
from s2fnet.data.loading.workers import Bench
from s2fnet.models.detector import Detector, detector_in, inside_wrappers
from s2fnet.models.first_batch import check_first_batch
from s2fnet.models.inference import Output, device_of, infer, logits_of
from s2fnet.runtime.devices import seeded
from s2fnet.runtime.errors import require, require_choice, require_seed
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.ranks import ALONE, Ranks
from s2fnet.runtime.settings import SEED, Precision, parse_degradation
from s2fnet.verdicts.judge import Judge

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


DEFAULT_SCORING = Scoring()


def with_draws(model: Detector, draws: int | None) -> Detector:
    """A copy that shares the layers, so that the caller's model keeps its own number."""
    twin = copy(model)
    twin.config = model.config if draws is None else replace(model.config, draws=draws)
    return twin


class Scorer:
    """A model, and what its own settings and the caller's come to."""

    def __init__(
        self, model: nn.Module, scoring: Scoring = DEFAULT_SCORING, draws: int | None = None
    ) -> None:
        self.model, self.scoring = model, scoring
        self.transform = transform_for(model, scoring.transform, scoring.seed)
        # A model's draws and calibration are for its own views, and not for a `transform`'s.
        has_own = scoring.transform is None
        require(has_own or draws in (None, 1), "draws", "1 with a transform of your own", draws)
        self._detector = with_draws(detector_in(model), draws) if has_own else None
        self.draws = self._detector.config.draws if self._detector else 1

    @property
    def batch_size(self) -> int:
        wanted = self.scoring.batch_size or _BATCH_SIZES.get(device_of(self.model).type, 8)
        return self._detector.config.images_per_batch(wanted) if self._detector else wanted

    def judge(self, threshold: float | None) -> Judge:
        return self._detector.judge(threshold) if self._detector else Judge(threshold=threshold)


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
        with nullcontext() if seed is None else seeded(seed):
            try:
                return own(pixels.contiguous())
            except ValueError as error:  # how a user's transform asks to skip a file
                raise UnusableImageError(str(error) or type(error).__name__) from error

    return transform


class _Examiner:
    """A transform that also examines each image whose views it has made."""

    def __init__(self, transform: Transform, examine: Examine | None) -> None:
        self.transform, self.examine = transform, examine
        self.doubts: list[str | None] = []

    def __call__(self, pixels: Tensor) -> Tensor:
        doubt = self.examine(pixels) if self.examine else None  # first: a transform may overwrite
        views = self.transform(pixels)
        self.doubts.append(doubt)
        return views


@dataclass
class _ExaminedBatches(Batches):
    examiner: _Examiner = field(kw_only=True)  # the last of the transforms

    def make(self, number: int, bench: Bench, fatal: Mapping[int, str]) -> Batch:
        self.examiner.doubts = doubts = list[str | None]()
        return super().make(number, bench, fatal)._replace(doubts=doubts)


def score(
    model: nn.Module,
    paths: Paths,
    scoring: Scoring = DEFAULT_SCORING,
    monitor: Monitor = LOG,
    order: np.ndarray | range | None = None,
    output: Output = logits_of,
    check: bool = True,
    ranks: Ranks = ALONE,
    examine: Examine | None = None,
    each_draw: bool = False,
    draws: int | None = None,
) -> Generator[Batch, None, None]:
    """Batches whose `data` are float64 logits [B] on the CPU, or else what `output` returns.

    `order` picks among the paths, and the `ranks` take the batches in turn. A job that scores
    several times need `check` only its first batch. `examine` sees each image as degraded. The
    model's draws are averaged, unless `each_draw` is set, and are not calibrated.
    """
    scorer = Scorer(model, scoring, draws)
    device, size, draws = device_of(model), scorer.batch_size, scorer.draws
    examiner = _Examiner(repeated(scorer.transform, draws), examine)
    order = range(len(paths)) if order is None else order
    transforms: list[Transform] = [examiner]
    if scoring.degrade:
        transforms.insert(0, degradation(scoring.degrade))
    batches = _ExaminedBatches(paths, order, size, transforms, examiner=examiner)
    # A lone file has nothing to overlap with, and no other file's score to protect.
    workers = 0 if scoring.num_workers is None and len(paths) == 1 else scoring.num_workers
    mine = range(len(batches))[ranks.share]
    # cuDNN and cuBLAS pick an algorithm by shape, and a score must not depend on its neighbours.
    pad_to = size if device.type == "cuda" else 0
    name_of, precision = paths.__getitem__, scoring.precision
    with closing(batches.load(workers, device, mine, monitor.warn)) as loaded:
        checked = _with_first_checked(model, loaded, precision, draws) if check else loaded
        for batch in infer(model, checked, name_of, precision, output, pad_to, draws, each_draw):
            batch.report(monitor)
            yield batch


def _with_first_checked(
    model: nn.Module, batches: Iterator[Batch], precision: Precision, draws: int
) -> Iterator[Batch]:
    checked = False
    for batch in batches:
        if batch.indices and not checked:
            views = batch.data if draws == 1 else batch.data[:, 0].contiguous()
            check_first_batch(model, views, precision, training=False)
            checked = True
        yield batch
