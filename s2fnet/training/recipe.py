"""What decides a run's weights. No torch here, so that `--help` can show the defaults."""

import math
from dataclasses import dataclass

from s2fnet.models.config import ModelFlags
from s2fnet.runtime.settings import SEED, Precision, require, require_choice, require_seed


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

    def __post_init__(self) -> None:
        require(self.epochs > 0, "epochs", "positive", self.epochs)
        require(self.batch_size > 0, "batch_size", "positive", self.batch_size)
        require(0 < self.lr < math.inf, "lr", "positive and finite", self.lr)
        decay = self.weight_decay
        require(0 <= decay < math.inf, "weight_decay", "finite and not negative", decay)
        require_seed(self.seed)
        require_choice("precision", self.precision, Precision)
