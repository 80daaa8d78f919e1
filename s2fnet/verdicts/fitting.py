"""The statistics of `calibrate`: Platt's scaling, and thresholds that bound both errors."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv
from sklearn.linear_model import LogisticRegression

from s2fnet.data.datasets.classes import FAKE, REAL
from s2fnet.runtime.settings import THRESHOLD
from s2fnet.verdicts.calibration import Scale, probability_of

CONFIDENCE = 0.95  # that the true error, on more images of the same kind, is within the bound
SET_WEIGHT = 100  # the most images that a set's class counts for, however many it has

_FLATTEST = 1e-9  # a slope must be positive, or the ranking would be lost
_OVER_THE_PENALTY = 1e9  # the images' weight, so that scikit-learn's ridge term has no say


class Sample(NamedTuple):
    """The images under one condition. Those that could not be scored are left out."""

    scores: np.ndarray
    labels: np.ndarray
    sets: np.ndarray
    doubted: np.ndarray  # unsure whatever their score


def fewest_images(max_error: float) -> int:
    """With fewer in a class, not even a run without errors would show that the bound holds."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))


def fit_scale(samples: list[Sample], draws: int, max_error: float) -> Scale:
    """The first sample is the images as stored. The thresholds hold in every one."""
    slope, offset = _fit_line(samples)
    scale = Scale(draws, slope, offset, THRESHOLD, THRESHOLD)
    for sample in samples:
        logits = slope * sample.scores + offset
        probabilities = np.array([*map(probability_of, logits.tolist())])
        highest = _worst_tolerated(sample, REAL, probabilities, max_error)
        lowest = -_worst_tolerated(sample, FAKE, -probabilities, max_error)
        low, high = min(scale.real_below, lowest), max(scale.fake_above, highest)
        scale = replace(scale, real_below=low, fake_above=high)
    return scale


def is_flat(scale: Scale) -> bool:
    """Whether fakes scored no higher than real images."""
    return scale.slope <= _FLATTEST


def _weights(sets: np.ndarray) -> np.ndarray:
    _, set_of, sizes = np.unique(sets, return_inverse=True, return_counts=True)
    return np.minimum(1, SET_WEIGHT / sizes[set_of])


def _fit_line(samples: list[Sample]) -> tuple[float, float]:
    """The images as stored weigh as much as all degraded ones, and the classes weigh the same."""
    scores, weights = [], []
    for label in (REAL, FAKE):
        parts, shares = [], []
        for number, sample in enumerate(samples):
            own = (sample.labels == label) & ~sample.doubted
            parts.append(sample.scores[own])
            shares.append(_weights(sample.sets[own]) / (len(samples) - 1 if number else 1))
        scores.append(np.concatenate(parts))
        weights.append(np.concatenate(shares) / sum(share.sum() for share in shares))
    # As in Platt's method, a little of each label goes to the other, which keeps the slope finite.
    slip = 1 / (min(np.bincount(samples[0].labels)) + 2)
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


def _worst_tolerated(sample: Sample, label: int, wrongness: np.ndarray, max_error: float) -> float:
    """The least value such that few enough of the class's images lie above it.

    That must hold for a plain count, and with large sets weighing less.
    """
    own = sample.labels == label
    values = np.where(sample.doubted, -np.inf, wrongness)[own]
    order = np.argsort(-values, kind="stable")
    weightings = np.ones(len(order)), _weights(sample.sets[own])[order]
    errors = min(_errors_allowed(weights, max_error) for weights in weightings)
    return float(values[order[errors]])


def _errors_allowed(weights: np.ndarray, max_error: float) -> int:
    """How many of the first images may be wrong: Clopper and Pearson's bound, at Kish's size."""
    size = weights.sum() ** 2 / np.square(weights).sum()
    wrong = size * np.cumsum(weights[:-1]) / weights.sum()
    return int((betaincinv(wrong + 1, size - wrong, CONFIDENCE) <= max_error).sum())
