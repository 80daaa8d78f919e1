"""`calibrate`: fits a model's probabilities and thresholds on labelled images."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

from s2fnet.checkpoints import require_unedited, save
from s2fnet.checkpoints.formats import digest_of
from s2fnet.data.datasets.classes import CLASS_NAMES
from s2fnet.data.datasets.labelled import Labelled, find_labelled
from s2fnet.data.datasets.splits import asked_for
from s2fnet.models.detector import Detector, detector_in
from s2fnet.models.inference import mean_of_draws
from s2fnet.runtime.errors import InputError, require, require_choice
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.outputs import Output, check_outputs
from s2fnet.runtime.ranks import RankMonitor
from s2fnet.runtime.settings import MAX_ERROR, Check, PathLike, spelled_out
from s2fnet.scoring.files import DEFAULT_SCORING, Scoring, score
from s2fnet.scoring.job import scoring_ranks
from s2fnet.scoring.metrics import Metrics, answer_of, measure
from s2fnet.verdicts.calibration import Calibration, Scale
from s2fnet.verdicts.fitting import Sample, fewest_images, fit_scale, is_flat
from s2fnet.verdicts.judge import Judge, all_but

AS_STORED = "as stored"

_FEWEST_JUDGED = 20  # per class, that pass the checks: two numbers are fitted on them
_CALIBRATED = re.compile(rb'\A.{8}\{"__metadata__":.*"calibration":"', re.DOTALL)


class Calibrated(NamedTuple):
    """`conditions` has the figures of the very images that were fitted, so they flatter."""

    calibration: Calibration
    conditions: dict[str, Metrics]


class _Scores(NamedTuple):
    """Of every image under one condition."""

    means: np.ndarray  # [images, scales]; NaN where it was skipped
    doubts: np.ndarray

    def sample(self, images: Labelled, column: int) -> Sample:
        kept = ~np.isnan(self.means[:, column])
        parts = self.means[:, column], images.labels, images.set_of, self.doubts.astype(bool)
        return Sample(*(part[kept] for part in parts))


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
    conditions, off = _distinct(map(spelled_out, _listed(degrade))), _distinct(_listed(unchecked))
    for name in off:
        require_choice("unchecked", name, Check)
    trial, wanted = copy(detector), asked_for(split)
    trial.config = config = trial.config if draws is None else replace(trial.config, draws=draws)
    counts = sorted({*(2**power for power in range(config.draws.bit_length())), config.draws})
    checking = Judge(checks=all_but(off), patch=config.patch)

    def find() -> Labelled:
        if output is not None:
            check_output(output, data_root, real)
            require_unedited(detector)
        images = find_labelled(data_root, wanted, monitor, real)
        monitor.note(images.describe(data_root))
        _require_enough(images.labels, max_error, f"{data_root}")
        return images

    with scoring_ranks(scoring) as ranks:
        job = digest_of(
            [repr(config), scoring.seed, max_error, conditions, off], trial.state_dict()
        )
        ranks.require_agreement(
            job, "torchrun's processes were given different weights or settings"
        )
        images, shared = ranks.leader(find), RankMonitor(monitor, ranks)
        scores = {}
        for condition in (None, *conditions):
            name, degraded = condition or AS_STORED, replace(scoring, degrade=condition)
            scores[name] = _score(trial, images, degraded, counts, checking, shared)
            usable = scores[name].sample(images, -1).labels
            _require_enough(usable, max_error, f"{data_root}, {name}")
            if condition is None:
                _require_judged(images, scores[name], data_root)
        scales = tuple(
            fit_scale([each.sample(images, column) for each in scores.values()], count, max_error)
            for column, count in enumerate(counts)
        )
        _require_signal(scales[-1], data_root)
        trial.calibration = calibration = Calibration(scales, float(max_error), conditions, off)
        if output is not None:
            ranks.leader(lambda: save(trial, output))
    detector.config = config
    detector.calibration = calibration
    judge = detector.judge()
    return Calibrated(calibration, {n: _measure(images, s, judge) for n, s in scores.items()})


def check_output(output: PathLike, *inputs: PathLike | None) -> None:
    if Path(output).suffix.lower() != ".safetensors":
        raise InputError(f"{output}: the name must end in .safetensors")
    check_outputs([Output(output, "a calibrated checkpoint", _CALIBRATED.search)], inputs)


def _listed(names: str | Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _score(
    model: Detector,
    images: Labelled,
    scoring: Scoring,
    counts: list[int],
    checking: Judge,
    monitor: RankMonitor,
) -> _Scores:
    """The means of each image's first draws, for each of the `counts`."""
    total, ranks = len(images.paths), monitor.ranks
    scores = _Scores(np.full((total, len(counts)), np.nan), np.full(total, None))
    mine = np.arange(total)[ranks.share]
    monitor.begin(f"Scoring, {scoring.degrade or AS_STORED}", len(mine))

    def my_scores() -> Iterator[tuple[list[int], np.ndarray, Sequence[str | None]]]:
        paths, doubt = images.paths, checking.doubt
        batches = score(model, paths, scoring, monitor, mine, examine=doubt, each_draw=True)
        with closing(batches):
            for batch in filter(lambda batch: batch.indices, batches):
                logits = batch.data.reshape(len(batch.indices), -1)
                means = [mean_of_draws(logits[:, :count]).numpy() for count in counts]
                yield batch.indices, np.stack(means, 1), batch.doubts

    for indices, means, doubts in ranks.gather(my_scores()):
        scores.means[indices], scores.doubts[indices] = means, doubts
    return scores


def _require_enough(labels: np.ndarray, max_error: float, where: str) -> None:
    fewest = fewest_images(max_error)
    for name, count in zip(CLASS_NAMES, np.bincount(labels, minlength=2), strict=True):
        if count < fewest:
            raise InputError(
                f"{where}: too few usable {name} images, {count}. An error of at most "
                f"{max_error * 100:g}% takes {fewest} of each class to show, and several "
                "hundred to show well. Add images, or raise --max-error"
            )


def _require_judged(images: Labelled, scores: _Scores, root: PathLike) -> None:
    sample = scores.sample(images, -1)
    for label, name in enumerate(CLASS_NAMES):
        doubts = [doubt for doubt in scores.doubts[images.labels == label] if doubt]
        judged = int((sample.labels == label).sum()) - len(doubts)
        if doubts and judged < min(_FEWEST_JUDGED, len(doubts)):
            usual = max(sorted(set(doubts)), key=doubts.count)
            raise InputError(
                f"{root}: only {judged} {name} images pass the checks for lost evidence, and most "
                f"others fail `{usual}`. If the model was trained on such images, pass "
                f"--unchecked {usual}"
            )


def _require_signal(scale: Scale, root: PathLike) -> None:
    if is_flat(scale):
        raise InputError(
            f"{root}: the model scores these fakes no higher than the real images, so there is "
            "nothing to calibrate. Check the labels and the weights"
        )


def _measure(images: Labelled, scores: _Scores, judge: Judge) -> Metrics:
    logits = [*map(judge.logit, scores.means[:, -1].tolist())]
    answers = [answer_of(each.prediction) for each in map(judge.verdict, logits, scores.doubts)]
    return measure(images.labels, np.array(logits), answers=np.array(answers))
