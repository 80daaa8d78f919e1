"""The jobs' choices and defaults. No torch here, so that `--help` can show them at once."""

import os
from typing import Literal, get_args

PathLike = str | os.PathLike[str]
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


def require_seed(seed: int) -> None:
    require(0 <= seed < 2**32, "seed", "between 0 and 2**32 - 1", seed)
