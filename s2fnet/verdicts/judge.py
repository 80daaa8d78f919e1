"""From a score to `real`, `fake` or `unsure`: the one rule of every command and function.

An image is unsure if it fails a *check* of its pixels, or if its score is weak. The *reason* says
which, in words for the user.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from s2fnet.data.datasets.classes import CLASS_NAMES, FAKE, REAL
from s2fnet.runtime.errors import require
from s2fnet.runtime.settings import THRESHOLD
from s2fnet.verdicts.calibration import Calibration, Scale, checks_without, probability_of
from s2fnet.verdicts.checks import first_failed

UNSURE, WEAK = "unsure", "weak"
REASONS = {
    "blank": "the image is blank",
    "small": "the image is too small to hold enough texture",
    "border": "the picture has a flat border; crop it off and try again",
    "graphics": "it looks like a screenshot or flat graphics; try the picture's own file",
    "grey": "the image is grey or of one tint, and the detector needs colour",
    "compressed": "heavy JPEG or WebP compression has erased the fine texture",
    "enlarged": "the image is enlarged or blurred, and has no fine texture",
    WEAK: "the evidence is too weak either way",
}


class Verdict(NamedTuple):
    fake_probability: float
    prediction: str
    reason: str | None  # why it is unsure

    @property
    def failed_a_check(self) -> bool:
        return self.reason not in (None, REASONS[WEAK])


@dataclass(frozen=True)
class Judge:
    """A `threshold` forces two answers. Without a `scale`, only a blank image can be unsure."""

    scale: Scale | None = None
    checks: tuple[str, ...] = ("blank",)
    patch: int = 0
    threshold: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.cut <= 1, "threshold", "between 0 and 1", self.threshold)

    @classmethod
    def of(
        cls, calibration: Calibration | None, draws: int, patch: int, threshold: float | None = None
    ) -> "Judge":
        if calibration is None:
            return cls(threshold=threshold)
        checks = checks_without(calibration.unchecked)
        return cls(calibration.scale_for(draws), checks, patch, threshold)

    def for_benchmark(self) -> "Judge":
        """Where there are only two answers, a blank image gets one too."""
        return self if self.has_thresholds else replace(self, checks=(), threshold=self.cut)

    @property
    def cut(self) -> float:
        """Where accuracy is taken."""
        return THRESHOLD if self.threshold is None else self.threshold

    @property
    def has_thresholds(self) -> bool:
        return self.scale is not None and self.threshold is None

    def failed_check(self, pixels: Tensor) -> str | None:
        return first_failed(pixels, self.patch, self.checks)

    def logit(self, score: float) -> float:
        """The calibrated logit, from the mean of the model's own."""
        return score if self.scale is None else self.scale.slope * score + self.scale.offset

    def side(self, probability: float) -> str:
        return CLASS_NAMES[FAKE if probability >= self.cut else REAL]

    def verdict(self, logit: float, failed_check: str | None) -> Verdict:
        probability, cause = probability_of(logit), failed_check
        if self.scale and self.scale.real_below <= probability <= self.scale.fake_above:
            cause = cause or WEAK
        if cause and self.threshold is None:
            return Verdict(probability, UNSURE, REASONS[cause])
        return Verdict(probability, self.side(probability), None)
