"""What `calibrate` fits and a checkpoint stores: how to read a model's scores. No torch here."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Literal, get_args

from s2fnet.runtime.errors import InputError, require, require_choice
from s2fnet.runtime.settings import THRESHOLD

# In the order in which they run.
CheckName = Literal["blank", "small", "border", "graphics", "grey", "compressed", "enlarged"]

_LARGEST_EXPONENT = 709.0


def checks_without(unchecked: tuple[str, ...]) -> tuple[str, ...]:
    for name in unchecked:
        require_choice("unchecked", name, CheckName)
    return tuple(name for name in get_args(CheckName) if name not in unchecked)


def probability_of(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, _LARGEST_EXPONENT)))


@dataclass(frozen=True)
class Scale:
    """For a score that is the mean of `draws` logits. The thresholds are probabilities."""

    draws: int
    slope: float
    offset: float
    real_below: float
    fake_above: float

    def __post_init__(self) -> None:
        require(0 < self.slope < math.inf, "slope", "positive and finite", self.slope)
        require(math.isfinite(self.offset), "offset", "finite", self.offset)
        low, high = self.real_below, self.fake_above
        require(0 <= low <= THRESHOLD, "real_below", f"between 0 and {THRESHOLD}", low)
        require(THRESHOLD <= high <= 1, "fake_above", f"between {THRESHOLD} and 1", high)


@dataclass(frozen=True)
class Calibration:
    """Fewer draws give a noisier score, so there is a scale for 1, 2, 4 … draws.

    `unchecked` names the checks that are off. The rest records the fit.
    """

    scales: tuple[Scale, ...]
    max_error: float
    degrade: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        draws = [scale.draws for scale in self.scales]
        require(draws[:1] == [1] and draws == sorted(draws), "scales", "for 1 draw and up", draws)
        checks_without(self.unchecked)  # refuses an unknown name

    def scale_for(self, draws: int) -> Scale:
        return [scale for scale in self.scales if scale.draws <= draws][-1]

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> "Calibration":
        try:
            entries = json.loads(text)
            scales = tuple(Scale(**scale) for scale in entries["scales"])
            names = (tuple(entries[name]) for name in ("degrade", "unchecked"))
            return cls(scales, entries["max_error"], *names)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"its calibration cannot be read: {error}") from None
