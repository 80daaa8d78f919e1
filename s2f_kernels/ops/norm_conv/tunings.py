"""The conv kernels' shapes, fastest first. tuning.py takes the first that fits.

The lists open with what fits 32 channels on sm_80 to sm_90, by instructions per pixel.
"""

from collections.abc import Iterator

from s2f_kernels.ops.tuning import Tuning

_WEIGHT_BYTES = {"half": 2, "tf32": 4, "exact": 8}  # in shared memory
_SHARED_FOR_WEIGHTS = 72 * 1024  # of the 99 KiB that any card has
_ACCUMULATED_TAPS = 32 * 32  # inputs × outputs whose nine gradients fit a processor's registers

# By precision, and whether the card is a Hopper.
_FORWARD = {
    ("half", True): [Tuning(64, 32, 4, 3), Tuning(64, 32, 4, 2), Tuning(64, 16, 4, 2)],
    ("half", False): [Tuning(64, 32, 4, 2), Tuning(64, 16, 4, 2)],
    ("tf32", True): [Tuning(64, 32, 4, 2), Tuning(64, 32, 4, 1), Tuning(64, 16, 4, 2)],
    ("tf32", False): [Tuning(64, 32, 4, 1), Tuning(64, 16, 4, 1)],
    ("exact", True): [Tuning(32, 16, 2, 1, apart=True)],
    ("exact", False): [Tuning(64, 16, 4, 1, apart=True), Tuning(32, 16, 2, 1, apart=True)],
}
_BACKWARD = {
    ("half", True): [Tuning(64, 32, 8, 2), Tuning(64, 32, 8, 1), Tuning(64, 16, 8, 2)],
    ("half", False): [
        Tuning(128, 16, 8, 1),
        Tuning(32, 16, 4, 2),
        Tuning(64, 16, 4, 1),
        Tuning(32, 16, 4, 1),
    ],
    ("tf32", True): [Tuning(64, 32, 8, 1), Tuning(32, 16, 4, 2)],
    ("tf32", False): [Tuning(32, 16, 4, 1), Tuning(64, 16, 4, 1, apart=True)],
    ("exact", True): [Tuning(32, 16, 4, 1, apart=True)],
    ("exact", False): [Tuning(32, 16, 4, 1, apart=True)],
}
_MODEST = [Tuning(32, 16, 4, 1, True, registers) for registers in (255, 248, 232)]


def _narrowed(tunings: list[Tuning], channels: int) -> list[Tuning]:
    return list(dict.fromkeys(t._replace(block=min(t.block, channels)) for t in tunings))


def forward(
    precision: str, hopper: bool, depth: int, outputs: int, sources: int
) -> Iterator[Tuning]:
    """`depth` is a source's channels. It and `outputs` are padded to a tile's side."""
    for tuning in _narrowed(_FORWARD[precision, hopper] + _MODEST, outputs):
        weights = 9 * (1 if tuning.apart else sources) * depth * tuning.block
        if weights * _WEIGHT_BYTES[precision] <= _SHARED_FOR_WEIGHTS:
            yield tuning


def backward(precision: str, hopper: bool, depth: int, inputs: int) -> Iterator[Tuning]:
    """`depth` is the outputs. It and `inputs` are padded to a tile's side."""
    for tuning in _narrowed(_BACKWARD[precision, hopper] + _MODEST, inputs):
        if depth * tuning.block <= _ACCUMULATED_TAPS:
            yield tuning
