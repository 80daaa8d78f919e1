"""The paper's measures of a detector. What is not defined is None."""

__lazy_modules__ = ["scipy.special", "sklearn.metrics"]

from collections.abc import Collection
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import rich.style  # noqa: F401  Or sklearn would import it mid-job, and it draws from `random`
from scipy.special import expit
from sklearn.metrics import auc, average_precision_score, roc_curve

from s2fnet.data.datasets.classes import CLASS_NAMES, FAKE, REAL
from s2fnet.runtime.settings import THRESHOLD

NO_ANSWER = -1

_COUNTS = 3  # the first fields of Metrics


class Metrics(NamedTuple):
    real: int
    fake: int
    skipped: int
    accuracy: float | None
    ap: float | None
    r_acc: float | None
    f_acc: float | None
    auc: float | None
    tpr_at_1: float | None  # the share of fakes that are found at 1% false alarms
    tpr_at_5: float | None
    decided: float | None  # the share of images that are not unsure
    wrong: float | None  # the share of those with the wrong verdict
    r_wrong: float | None  # the share of all real images that are called fake
    f_wrong: float | None

    @property
    def fractions(self) -> tuple[float | None, ...]:
        """The paper's four."""
        return self.accuracy, self.ap, self.r_acc, self.f_acc

    @property
    def has_both_classes(self) -> bool:
        return bool(self.real and self.fake)


def answer_of(prediction: str) -> int:
    """As a label."""
    return CLASS_NAMES.index(prediction) if prediction in CLASS_NAMES else NO_ANSWER


def measure(
    labels: np.ndarray,
    logits: np.ndarray,
    threshold: float = THRESHOLD,
    answers: np.ndarray | None = None,
) -> Metrics:
    """A logit of NaN marks an image that was skipped. Without `answers`, none is unsure."""
    scored = ~np.isnan(logits)
    labels, logits = labels[scored], logits[scored]
    sides = expit(logits) >= threshold
    correct, answers = sides == labels, sides if answers is None else answers[scored]
    real, fake = correct[labels == REAL], correct[labels == FAKE]
    accuracy, r_acc, f_acc = map(_share, (correct, real, fake))
    decided = answers != NO_ANSWER
    wrong = decided & (answers != labels)
    verdicts = map(_share, (decided, wrong[decided], wrong[labels == REAL], wrong[labels == FAKE]))
    ap, *curve = _ranking(labels, logits) if len(real) and len(fake) else [None] * 4
    counts = len(real), len(fake), int((~scored).sum())
    return Metrics._make([*counts, accuracy, ap, r_acc, f_acc, *curve, *verdicts])


def _share(marks: np.ndarray) -> float | None:
    return float(marks.mean()) if len(marks) else None


def _ranking(labels: np.ndarray, logits: np.ndarray) -> list[Any]:
    """By logit, since probabilities saturate into ties. No rate of false alarms is interpolated."""
    ap = average_precision_score(labels, logits)
    alarms, found, _ = roc_curve(labels, logits, drop_intermediate=False)
    rates = (found[alarms <= allowed].max() for allowed in (0.01, 0.05))
    return [float(value) for value in (ap, auc(alarms, found), *rates)]


def average(sets: Collection[Metrics], pooled: Metrics) -> Metrics:
    """Unweighted means over the sets with both classes, if there are any.

    A detector that calls everything fake is perfect on a set of fakes, so that set stays out. The
    counts are those of the `pooled` images, among which a shared one counts once.
    """
    counted = [metrics for metrics in sets if metrics.has_both_classes] or sets
    columns: list[Any] = [*zip(*counted, strict=True)][_COUNTS:]
    defined = ([value for value in column if value is not None] for column in columns)
    return Metrics._make([*pooled[:_COUNTS], *(fmean(v) if v else None for v in defined)])
