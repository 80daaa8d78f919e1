"""The one pass that scores files, for prediction, evaluation, validation and the plots."""

__lazy_modules__ = ["s2fnet.data.images.degrade"]  # SciPy would delay every other job's start

from collections.abc import Generator
from contextlib import closing
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np
from torch import nn

from s2fnet.data.datasets.paths import Paths
from s2fnet.data.images.degrade import degraded
from s2fnet.data.loading.batch import Batch, Checker, Transform, own_views, repeated
from s2fnet.data.loading.loader import Batches
from s2fnet.models.detector import Detector, detector_in, inside_wrappers
from s2fnet.models.inference import Forward, device_of, infer, logits_of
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


def transform_for(model: nn.Module, own: Transform | None, seed: int | None = None) -> Transform:
    """What makes a model's input from uint8 [3,H,W]. A `seed` restarts for every image."""
    if own is not None:
        return partial(own_views, own, seed)
    if not isinstance(inner := inside_wrappers(model), Detector):
        raise ValueError(
            f"a {type(model).__name__} needs transform=, a function from a uint8 [3,H,W] "
            "tensor to its input for one image, such as s2f_kernels.nn.Smash()"
        )
    return inner.transform(seed)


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
        is_ours = scoring.transform is None
        require(is_ours or draws in (None, 1), "draws", "1 with a transform of your own", draws)
        self._detector = with_draws(detector_in(model), draws) if is_ours else None
        self.draws = self._detector.config.draws if self._detector else 1

    @property
    def batch_size(self) -> int:
        wanted = self.scoring.batch_size or _BATCH_SIZES.get(device_of(self.model).type, 8)
        return self._detector.config.images_per_batch(wanted) if self._detector else wanted

    def judge(self, threshold: float | None) -> Judge:
        return self._detector.judge(threshold) if self._detector else Judge(threshold=threshold)

    def score(
        self,
        paths: Paths,
        monitor: Monitor = LOG,
        order: np.ndarray | range | None = None,
        *,
        ranks: Ranks = ALONE,
        check: Checker | None = None,
        forward: Forward = logits_of,
        each_draw: bool = False,
        verify: bool = True,
        report: bool = True,
    ) -> Generator[Batch, None, None]:
        """Batches of uncalibrated logits, as `infer` gives them.

        `order` picks among the paths, and the `ranks` take the batches in turn. `check` sees each
        image as degraded. Without `report`, the caller tells the monitor of progress and skips.
        """
        scoring, device, size = self.scoring, device_of(self.model), self.batch_size
        order = range(len(paths)) if order is None else order
        views = repeated(self.transform, self.draws)
        degrade = partial(degraded, scoring.degrade) if scoring.degrade else None
        batches = Batches(paths, order, size, [views], degrade=degrade, check=check)
        # A lone file has nothing to overlap with, and no other file's score to protect.
        workers = 0 if scoring.num_workers is None and len(paths) == 1 else scoring.num_workers
        mine = range(len(batches))[ranks.share]
        # cuDNN and cuBLAS pick an algorithm by shape, which must not depend on the other files.
        pad_to = size if device.type == "cuda" else 0
        options = scoring.precision, forward, pad_to, self.draws, each_draw, verify
        with closing(batches.load(workers, device, mine, monitor.warn)) as loaded:
            for batch in infer(self.model, loaded, paths.__getitem__, *options):
                if report:
                    batch.report(monitor)
                yield batch
