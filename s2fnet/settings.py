"""The choices and defaults of the jobs. No torch here, so that `--help` can show them at once."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

Variant = Literal["paper", "release"]
Lfa = Literal["both", "high", "low", "none"]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Degradation = Literal["jpeg", "blur", "downsample"]

SEED = 25
THRESHOLD = 0.5
CHECKPOINT_SECONDS = 120.0
PLOTTED_IMAGES = 200


def require(condition: object, name: str, needed: str, value: object) -> None:
    if not condition:
        raise ValueError(f"{name} must be {needed}, got {value!r}")


def require_choice(name: str, value: object, choices: object) -> None:
    require(value in get_args(choices), name, f"one of {', '.join(get_args(choices))}", value)


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a run's weights. The defaults are the paper's.

    What is None comes from `pretrained`, or else from the paper. `batch_size` is the total over
    all processes.
    """

    train_root: str
    val_root: str | None = None
    pretrained: str | None = None
    variant: str | None = None
    groups: int | None = None
    lfa: str | None = None
    image_size: int | None = None
    patch_power: int | None = None
    region_quantile: float | None = None
    epochs: int = 20
    batch_size: int = 32
    lr: float = 1e-4
    weight_decay: float = 0.0
    augment: bool = True
    precision: Precision = "tf32"
    seed: int = SEED

    def __post_init__(self) -> None:
        require(self.epochs > 0, "epochs", "positive", self.epochs)
        require(self.batch_size > 0, "batch_size", "positive", self.batch_size)
        require(0 < self.lr < math.inf, "lr", "positive and finite", self.lr)
        decay = self.weight_decay
        require(0 <= decay < math.inf, "weight_decay", "finite and not negative", decay)
        require(0 <= self.seed < 2**32, "seed", "between 0 and 2**32 - 1", self.seed)
        require_choice("precision", self.precision, Precision)
