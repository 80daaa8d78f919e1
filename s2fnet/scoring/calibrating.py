"""`calibrate`: fits a model's probabilities and thresholds on labelled images."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

from s2fnet.checkpoints import require_unedited, save
from s2fnet.checkpoints.formats import digest_of
from s2fnet.data.datasets.labelled import Labelled, find_labelled
from s2fnet.data.datasets.splits import asked_for
from s2fnet.data.loading.batch import Checker
from s2fnet.models.detector import detector_in
from s2fnet.models.inference import mean_of_draws
from s2fnet.runtime.errors import InputError, require
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.outputs import Output, check_outputs
from s2fnet.runtime.ranks import RankMonitor
from s2fnet.runtime.settings import MAX_ERROR, PathLike, spelled_out
from s2fnet.scoring.job import scoring_ranks
from s2fnet.scoring.metrics import Metrics, answer_of, measure
from s2fnet.scoring.scorer import DEFAULT_SCORING, Scorer, Scoring, with_draws
from s2fnet.verdicts import fitting
from s2fnet.verdicts.calibration import Calibration, checks_without
from s2fnet.verdicts.checks import first_failed
from s2fnet.verdicts.fitting import ScoredImages
from s2fnet.verdicts.judge import Judge

AS_STORED = "as stored"

_CALIBRATED = re.compile(rb'\A.{8}\{"__metadata__":.*"calibration":"', re.DOTALL)


class Calibrated(NamedTuple):
    """`conditions` has the figures of the very images that were fitted, so they flatter."""

    calibration: Calibration
    conditions: dict[str, Metrics]


def calibrate(
    model: nn.Module,
    data_root: PathLike,
    *,
    output: PathLike | None = None,
    draws: int | None = None,
    max_error: float = MAX_ERROR,
    degrade: str | Iterable[str] = (),
    unchecked: str | Iterable[str] = (),
    split: str | None = None,
    real: PathLike | None = None,
    scoring: Scoring = DEFAULT_SCORING,
    monitor: Monitor = LOG,
) -> Calibrated:
    """Gives the model a calibration and `draws`, in place, and saves it to `output`.

    At most `max_error` of each class get the wrong verdict, as stored and under each of `degrade`.
    Use images from sources that training never saw. On an error the model stays as it was.
    """
    detector = detector_in(model)
    require(0 < max_error < 0.5, "max_error", "above 0 and below 0.5", max_error)
    for name in ("transform", "degrade"):
        given = getattr(scoring, name)
        require(given is None, f"Scoring's {name}", "left out for calibrate", given)
    degradations, off = _distinct(degrade, spelled_out), _distinct(unchecked)
    checks, wanted = checks_without(off), asked_for(split)
    trial, where = with_draws(detector, draws), str(data_root)
    config, check = trial.config, partial(first_failed, patch=trial.config.patch, checks=checks)

    def find() -> Labelled:
        if output is not None:
            check_output(output, data_root, real)
            require_unedited(detector)
        images = find_labelled(data_root, wanted, monitor, real)
        monitor.note(images.describe(data_root))
        fitting.require_enough(images.labels, max_error, where)
        return images

    with scoring_ranks(scoring) as ranks:
        settings = [repr(config), scoring.seed, max_error, degradations, off]
        ranks.require_agreement(
            digest_of(settings, trial.state_dict()),
            "torchrun's processes were given different weights or settings",
        )
        images, shared, scores = ranks.leader(find), RankMonitor(monitor, ranks), {}
        for degradation in (None, *degradations):
            name, degraded = degradation or AS_STORED, replace(scoring, degrade=degradation)
            scores[name] = _score(Scorer(trial, degraded), images, check, shared)
            usable = scores[name][config.draws].usable()
            fitting.require_enough(usable.labels, max_error, f"{where}, {name}")
            if degradation is None:
                fitting.require_passing(usable, where)
        scales = tuple(
            fitting.fit_scale([by_draws[count] for by_draws in scores.values()], count, max_error)
            for count in scores[AS_STORED]
        )
        fitting.require_signal(scales[-1], where)
        trial.calibration = calibration = Calibration(scales, float(max_error), degradations, off)
        if output is not None:
            ranks.leader(lambda: save(trial, output))
    detector.config = config
    detector.calibration = calibration
    judge = detector.judge()
    return Calibrated(calibration, {n: _measure(s[config.draws], judge) for n, s in scores.items()})


def check_output(output: PathLike, *inputs: PathLike | None) -> None:
    if Path(output).suffix.lower() != ".safetensors":
        raise InputError(f"{output}: the name must end in .safetensors")
    check_outputs([Output(output, "a calibrated checkpoint", _CALIBRATED.search)], inputs)


def _distinct(names: str | Iterable[str], spelled: Callable[[str], str] = str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(spelled, [names] if isinstance(names, str) else names)))


def _score(
    scorer: Scorer, images: Labelled, check: Checker, monitor: RankMonitor
) -> dict[int, ScoredImages]:
    """By the number of each image's first draws that are averaged."""
    total, counts = len(images.paths), fitting.draws_to_fit(scorer.draws)
    mine = np.arange(total)[monitor.ranks.share]
    monitor.begin(f"Scoring, {scorer.scoring.degrade or AS_STORED}", len(mine))

    def my_scores() -> Iterator[tuple[list[int], np.ndarray, Sequence[str | None]]]:
        batches = scorer.score(images.paths, monitor, mine, check=check, each_draw=True)
        with closing(batches):
            for batch in filter(lambda batch: batch.indices, batches):
                logits = batch.data.reshape(len(batch.indices), -1)
                means = [mean_of_draws(logits[:, :count]).numpy() for count in counts]
                yield batch.indices, np.stack(means), batch.failed_checks

    scores, failed = np.full((len(counts), total), np.nan), np.full(total, None)
    for indices, means, failed_checks in monitor.ranks.gather(my_scores()):
        scores[:, indices], failed[indices] = means, failed_checks
    scored = (ScoredImages(row, images.labels, images.set_of, failed) for row in scores)
    return dict(zip(counts, scored, strict=True))


def _measure(images: ScoredImages, judge: Judge) -> Metrics:
    logits = [*map(judge.logit, images.scores.tolist())]
    answers = [answer_of(v.prediction) for v in map(judge.verdict, logits, images.failed_checks)]
    return measure(images.labels, np.array(logits), answers=np.array(answers))
