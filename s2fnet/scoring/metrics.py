"""The paper's measures of a detector. What is not defined is None."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.metrics import auc, average_precision_score, roc_curve

from s2fnet.data.classes import FAKE, REAL
from s2fnet.runtime.settings import THRESHOLD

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

    @property
    def fractions(self) -> tuple[float | None, ...]:
        """The paper's four."""
        return self.accuracy, self.ap, self.r_acc, self.f_acc

    @property
    def has_both_classes(self) -> bool:
        return bool(self.real and self.fake)


def measure(labels: np.ndarray, logits: np.ndarray, threshold: float = THRESHOLD) -> Metrics:
    """A logit of NaN marks an image that was skipped."""

    scored = ~np.isnan(logits)
    labels, logits = labels[scored], logits[scored]
    correct = (expit(logits) >= threshold) == labels
    real, fake = correct[labels == REAL], correct[labels == FAKE]
    accuracy, r_acc, f_acc = (float(c.mean()) if len(c) else None for c in (correct, real, fake))
    ap, *curve = _ranking(labels, logits) if len(real) and len(fake) else [None] * 4
    return Metrics(len(real), len(fake), int((~scored).sum()), accuracy, ap, r_acc, f_acc, *curve)


def _ranking(labels: np.ndarray, logits: np.ndarray) -> list[Any]:
    """By logit, since probabilities saturate into ties. No rate of false alarms is interpolated."""
    ap = average_precision_score(labels, logits)
    alarms, found, _ = roc_curve(labels, logits, drop_intermediate=False)
    rates = (found[alarms <= allowed].max() for allowed in (0.01, 0.05))
    return [float(value) for value in (ap, auc(alarms, found), *rates)]


def average(sets: Iterable[Metrics]) -> Metrics:
    """Total counts, and unweighted means over the sets with both classes, if there are any.

    A detector that calls everything fake is perfect on a set of fakes, so that set stays out.
    """
    sets = list(sets)
    counted = [metrics for metrics in sets if metrics.has_both_classes] or sets
    columns: list[Any] = [*zip(*counted, strict=True)][_COUNTS:]
    defined = ([value for value in column if value is not None] for column in columns)
    means: list[Any] = [fmean(values) if values else None for values in defined]
    return Metrics._make([*map(sum, [*zip(*sets, strict=True)][:_COUNTS]), *means])
