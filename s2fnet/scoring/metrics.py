"""The paper's measures of a detector. What is not defined is None."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.metrics import average_precision_score

from s2fnet.data.folders import FAKE, REAL
from s2fnet.runtime.settings import THRESHOLD


class Metrics(NamedTuple):
    real: int
    fake: int
    skipped: int
    accuracy: float | None
    ap: float | None
    r_acc: float | None
    f_acc: float | None

    @property
    def fractions(self) -> tuple[float | None, ...]:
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
    # Ranked by logit, since probabilities saturate into ties.
    ap = float(average_precision_score(labels, logits)) if len(real) and len(fake) else None
    return Metrics(len(real), len(fake), int((~scored).sum()), accuracy, ap, r_acc, f_acc)


def average(sets: Iterable[Metrics]) -> Metrics:
    """Total counts, and unweighted means over the sets with both classes, if there are any.

    A detector that calls everything fake is perfect on a set of fakes, so that set stays out.
    """
    sets = list(sets)
    counted = [metrics for metrics in sets if metrics.has_both_classes] or sets
    columns = zip(*(metrics.fractions for metrics in counted), strict=True)
    defined = ([value for value in column if value is not None] for column in columns)
    accuracy, ap, r_acc, f_acc = (fmean(values) if values else None for values in defined)
    real, fake, skipped = (sum(metrics[column] for metrics in sets) for column in range(3))  # type: ignore[misc]
    return Metrics(real, fake, skipped, accuracy, ap, r_acc, f_acc)
