"""The jobs' choices and defaults. No torch here, so that `--help` can show them at once."""

import os
import re
from typing import Literal

from s2fnet.runtime.errors import require

PathLike = str | os.PathLike[str]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]

SEED = 25
THRESHOLD = 0.5
MAX_ERROR = 0.05
CHECKPOINT_SECONDS = 120.0
PLOTTED_IMAGES = 200
FEW_FILES = 16  # a CPU has scored so many before a GPU has compiled its kernels

# The default strength, its least and greatest value, and what it is.
_STRENGTHS = {
    "jpeg": (95, 1, 100, "a whole quality"),
    "webp": (95, 1, 100, "a whole quality"),
    "blur": (1.0, 0.01, 100, "a σ"),
    "downsample": (0.5, 0.01, 1, "a scale"),
}


def parse_degradation(text: str) -> list[tuple[str, float]]:
    """Each name and strength in `jpeg`, `jpeg:75` or `downsample:0.75,jpeg:75`."""
    return [_parse_one(part.strip()) for part in str(text).split(",")]


def spelled_out(degradation: str) -> str:
    """The same text for every way to write a degradation."""
    return ",".join(f"{name}:{strength:g}" for name, strength in parse_degradation(degradation))


def _parse_one(text: str) -> tuple[str, float]:
    name, colon, number = text.lower().partition(":")
    require(name in _STRENGTHS, "degrade", f"one of {', '.join(_STRENGTHS)}", text)
    default, least, most, meaning = _STRENGTHS[name]
    form = r"[0-9]+" if isinstance(default, int) else r"[0-9]*\.?[0-9]+"
    fits = not colon or (re.fullmatch(form, number) and least <= float(number) <= most)
    require(fits, "degrade", f"{name} with {meaning} from {least} to {most}", text)
    return name, float(number or default)
