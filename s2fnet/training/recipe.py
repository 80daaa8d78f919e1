"""What decides a run's weights. No torch here, so that `--help` can show the defaults."""

import math
from dataclasses import dataclass
from typing import Literal

from s2fnet.models.config import ModelFlags
from s2fnet.runtime.errors import require, require_choice, require_seed
from s2fnet.runtime.settings import SEED, Precision

Optimizer = Literal["adam", "soap"]
Schedule = Literal["constant", "trapezoid"]

_MOST_RATE = 1e18  # the optimisers need lr × weight_decay as a float32
_WARM_UP_STEPS = 100  # the optimiser's memory
_FALLING = 0.4  # of the run. Until that part begins, --epochs can change and no step would differ


@dataclass(frozen=True)
class Recipe(ModelFlags):
    """The defaults are the paper's. `batch_size` is the total over all processes."""

    train_root: str
    val_root: str | None = None
    pretrained: str | None = None
    epochs: int = 20
    batch_size: int = 32
    lr: float = 1e-4
    weight_decay: float = 0.0
    augment: bool = True
    precision: Precision = "tf32"
    seed: int = SEED
    optimizer: Optimizer = "adam"
    schedule: Schedule = "constant"
    clip: float | None = None  # the longest gradient
    average: int | None = None  # steps over which the saved weights are averaged
    balance: bool = False
    epoch_size: int | None = None  # images; by default as many as there are
    strong_augment: bool = False
    decode_once: int | None = None  # the side of the window that is kept of each image

    def __post_init__(self) -> None:
        require(self.epochs > 0, "epochs", "positive", self.epochs)
        require(self.batch_size > 0, "batch_size", "positive", self.batch_size)
        require(0 < self.lr < math.inf, "lr", "positive and finite", self.lr)
        decay = self.weight_decay
        require(0 <= decay < math.inf, "weight_decay", "finite and not negative", decay)
        for name, rate in (("lr", self.lr), ("weight_decay", decay)):
            require(rate <= _MOST_RATE, name, f"at most {_MOST_RATE:g}", rate)
        require_seed(self.seed)
        require_choice("precision", self.precision, Precision)
        require_choice("optimizer", self.optimizer, Optimizer)
        require_choice("schedule", self.schedule, Schedule)
        clip = self.clip
        require(clip is None or 0 < clip < math.inf, "clip", "positive and finite", clip)
        for name in ("average", "epoch_size", "decode_once"):
            fits = (value := getattr(self, name)) is None or (type(value) is int and value > 0)
            require(fits, name, "a positive whole number", value)
        either = self.augment or not self.strong_augment
        require(either, "strong_augment", "off if augment is", self.strong_augment)

    def pace(self, steps_done: int, steps_per_epoch: int) -> float:
        """The share of `lr` that the next step takes."""
        if self.schedule == "constant":
            return 1.0
        total = self.epochs * steps_per_epoch
        rising = (steps_done + 1) / min(_WARM_UP_STEPS, total * _FALLING)
        return min(rising, 1.0, (total - steps_done) / (total * _FALLING))
