"""Whether a file's format or size alone would give its label, at a balanced accuracy of 75%."""

__lazy_modules__ = ["scipy.stats"]

from collections import Counter
from statistics import median_low

from scipy.stats import ks_2samp

Size = tuple[int, int]

_ADVANTAGE = 0.5  # twice the balanced accuracy, less one
_CHANCE = 0.05
_COMMON = 0.05  # a rarer size is too rare to learn, and would make any sample look separable
_OTHER = "other sizes"


def format_bias(real: Counter[str], fake: Counter[str]) -> str | None:
    return _difference("file format", real, fake)


def size_bias(real: list[Size], fake: list[Size]) -> str | None:
    """By a few exact sizes, such as a generator's own, or by a threshold on the pixels."""
    if not (real and fake):
        return None
    counts = Counter(real + fake)
    least = max(_COMMON * counts.total(), 3)
    named = (
        Counter("{}×{}".format(*size) if counts[size] >= least else _OTHER for size in sizes)
        for sizes in (real, fake)
    )
    if exact := _difference("size", *named):
        return exact
    test = ks_2samp(*([w * h for w, h in sizes] for sizes in (real, fake)), method="asymp")
    if test.statistic < _ADVANTAGE or not test.pvalue < _CHANCE:
        return None
    usual = (median_low((w * h, f"{w}×{h}") for w, h in sizes)[1] for sizes in (real, fake))
    return "the classes differ in size (real: about {}; fake: about {})".format(*usual)


def _difference(what: str, real: Counter[str], fake: Counter[str]) -> str | None:
    if not (real and fake):
        return None
    overlap = sum(min(real[kind] / real.total(), fake[kind] / fake.total()) for kind in real)
    if 1 - overlap < _ADVANTAGE:
        return None
    shares = [
        ", ".join(f"{n / counts.total():.0%} {kind}" for kind, n in counts.most_common())
        for counts in (real, fake)
    ]
    return f"the classes differ in {what} (real: {shares[0]}; fake: {shares[1]})"
