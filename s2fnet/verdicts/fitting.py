"""The statistics of `calibrate`: Platt's scaling, and thresholds that bound both errors."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv
from sklearn.linear_model import LogisticRegression

from s2fnet.data.datasets.classes import CLASS_NAMES, FAKE, REAL
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import THRESHOLD
from s2fnet.verdicts.calibration import Scale, probability_of

CONFIDENCE = 0.95  # that the true error, on more images of the same kind, is within the bound
SET_WEIGHT = 100  # the most images that a set's class counts for, however many it has

_FEWEST_PASSING = 20  # per class: two numbers are fitted on them
_FLATTEST = 1e-9  # a slope must be positive, or the ranking would be lost
_OVER_THE_PENALTY = 1e9  # the images' weight, so that scikit-learn's ridge term has no say


class ScoredImages(NamedTuple):
    """All images under one condition: as stored, or degraded in one way."""

    scores: np.ndarray  # NaN where one was skipped
    labels: np.ndarray
    sets: np.ndarray
    failed_checks: np.ndarray  # None where one passed all

    @property
    def passed(self) -> np.ndarray:
        """The others are unsure whatever their score."""
        return ~self.failed_checks.astype(bool)

    def usable(self) -> "ScoredImages":
        return ScoredImages(*(part[~np.isnan(self.scores)] for part in self))


def draws_to_fit(draws: int) -> list[int]:
    return sorted({*(2**power for power in range(draws.bit_length())), draws})


def fewest_images(max_error: float) -> int:
    """With fewer in a class, not even a run without errors would show that the bound holds."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))


def require_enough(labels: np.ndarray, max_error: float, where: str) -> None:
    fewest = fewest_images(max_error)
    for name, count in zip(CLASS_NAMES, np.bincount(labels, minlength=2), strict=True):
        if count < fewest:
            raise InputError(
                f"{where}: too few usable {name} images, {count}. An error of at most "
                f"{max_error * 100:g}% takes {fewest} of each class to show, and several "
                "hundred to show well. Add images, or raise --max-error"
            )


def require_passing(usable: ScoredImages, where: str) -> None:
    for label, name in enumerate(CLASS_NAMES):
        checks = usable.failed_checks[usable.labels == label].tolist()
        failed, passed = [*filter(None, checks)], checks.count(None)
        if passed < min(_FEWEST_PASSING, len(failed)):
            usual = max(sorted(set(failed)), key=failed.count)
            raise InputError(
                f"{where}: only {passed} {name} images pass the checks for lost evidence, and most "
                f"others fail `{usual}`. If the model was trained on such images, pass "
                f"--unchecked {usual}"
            )


def require_signal(scale: Scale, where: str) -> None:
    if scale.slope <= _FLATTEST:
        raise InputError(
            f"{where}: the model scores these fakes no higher than the real images, so there is "
            "nothing to calibrate. Check the labels and the weights"
        )


def fit_scale(conditions: list[ScoredImages], draws: int, max_error: float) -> Scale:
    """The first condition is the images as stored. The thresholds hold in every one."""
    conditions = [images.usable() for images in conditions]
    slope, offset = _fit_line(conditions)
    scale = Scale(draws, slope, offset, THRESHOLD, THRESHOLD)
    for images in conditions:
        logits = slope * images.scores + offset
        probabilities = np.array([*map(probability_of, logits.tolist())])
        highest = _worst_tolerated(images, REAL, probabilities, max_error)
        lowest = -_worst_tolerated(images, FAKE, -probabilities, max_error)
        low, high = min(scale.real_below, lowest), max(scale.fake_above, highest)
        scale = replace(scale, real_below=low, fake_above=high)
    return scale


def _weights(sets: np.ndarray) -> np.ndarray:
    _, set_of, sizes = np.unique(sets, return_inverse=True, return_counts=True)
    return np.minimum(1, SET_WEIGHT / sizes[set_of])


def _fit_line(conditions: list[ScoredImages]) -> tuple[float, float]:
    """The images as stored weigh as much as all degraded ones, and the classes weigh the same."""
    scores, weights = [], []
    for label in (REAL, FAKE):
        parts, shares = [], []
        for number, images in enumerate(conditions):
            own = (images.labels == label) & images.passed
            parts.append(images.scores[own])
            shares.append(_weights(images.sets[own]) / (len(conditions) - 1 if number else 1))
        scores.append(np.concatenate(parts))
        weights.append(np.concatenate(shares) / sum(share.sum() for share in shares))
    # As in Platt's method, a little of each label goes to the other, which keeps the slope finite.
    slip = 1 / (min(np.bincount(conditions[0].labels)) + 2)
    faked = np.repeat([slip, 1 - slip], [*map(len, scores)])
    x, weight = np.concatenate(scores), np.concatenate(weights)
    centre, spread = x.mean(), x.std() or 1.0
    fit = LogisticRegression(tol=1e-8).fit(
        np.tile((x - centre) / spread, 2)[:, None],
        np.repeat([REAL, FAKE], len(x)),
        np.concatenate([weight * (1 - faked), weight * faked]) * _OVER_THE_PENALTY,
    )
    slope = max(float(fit.coef_[0, 0] / spread), _FLATTEST)
    return slope, float(fit.intercept_[0] - slope * centre)


def _worst_tolerated(
    images: ScoredImages, label: int, wrongness: np.ndarray, max_error: float
) -> float:
    """The least value such that few enough of the class's images lie above it.

    That must hold for a plain count, and with large sets weighing less.
    """
    own = images.labels == label
    values = np.where(images.passed, wrongness, -np.inf)[own]
    order = np.argsort(-values, kind="stable")
    weightings = np.ones(len(order)), _weights(images.sets[own])[order]
    errors = min(_errors_allowed(weights, max_error) for weights in weightings)
    return float(values[order[errors]])


def _errors_allowed(weights: np.ndarray, max_error: float) -> int:
    """How many of the first images may be wrong: Clopper and Pearson's bound, at Kish's size."""
    size = weights.sum() ** 2 / np.square(weights).sum()
    wrong = size * np.cumsum(weights[:-1]) / weights.sum()
    return int((betaincinv(wrong + 1, size - wrong, CONFIDENCE) <= max_error).sum())
