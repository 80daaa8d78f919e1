"""The candidates for the kernels in triton_kernels.py, the likeliest first. tuning.py times them.

A shape says what a program owns: `run` pixels, by `block` channels. A larger tile uses each loaded
pixel and weight more often, but its sums need more registers. More `stages` hide the wait for
loads, and cost shared memory. `apart` splits the work over launches, so that fewer weights or sums
are held at once. `wide` suits tensor cores that work in the background, and wastes a quarter of the
products of the others.
"""

from functools import partial

from s2f_kernels.ops.tiles import Card
from s2f_kernels.ops.tuning import Tuning, narrowed

CUDNN = "cuDNN"

_WEIGHT_BYTES = {"half": 2, "tf32": 4, "exact": 8}  # in shared memory
_ROOM_FOR_WEIGHTS = 0.75  # of shared memory
_ACCUMULATED_TAPS = 32 * 32  # inputs × outputs whose nine gradients fit a processor's registers

_wide = partial(Tuning, wide=True)
_split = partial(Tuning, apart=True, wide=True, split=True)

# By the card's generation, and the precision.
FORWARD = {
    "ampere": {
        "half": [Tuning(64, 32, 4, 2), Tuning(64, 32, 4, 3), Tuning(64, 16, 4, 2)],
        "tf32": [Tuning(64, 32, 4, 1), Tuning(64, 32, 4, 2, apart=True)],
        "exact": [_split(64, 16, 4, 1), Tuning(64, 16, 4, 1, apart=True)],
    },
    "hopper": {
        "half": [_wide(64, 32, 4, 3), _wide(64, 32, 4, 2), _wide(128, 32, 8, 3)],
        "tf32": [_wide(64, 32, 4, 2), _wide(128, 32, 8, 2, apart=True)],
        "exact": [_split(128, 32, 8, 2), _split(64, 16, 4, 2)],
    },
    # Its tensor cores are at full speed from 128 rows on.
    "blackwell": {
        "half": [Tuning(128, 32, 4, 3), _wide(128, 32, 8, 3), _wide(128, 32, 4, 3)],
        "tf32": [_wide(128, 32, 8, 2, apart=True), Tuning(128, 32, 4, 2, apart=True)],
        "exact": [_split(128, 32, 8, 2), _split(128, 16, 4, 2)],
    },
    # Its memory is faster than Ampere's and its multipliers are not, so it loads further ahead.
    "desktop": {
        "half": [Tuning(64, 32, 4, 3), Tuning(64, 32, 4, 2), Tuning(128, 32, 8, 2)],
        "tf32": [Tuning(64, 32, 4, 2, apart=True), Tuning(64, 32, 4, 1)],
        "exact": [_split(64, 16, 4, 2), Tuning(64, 16, 4, 1, apart=True)],
    },
}
BACKWARD = {
    "ampere": {
        "half": [Tuning(128, 16, 8, 1), Tuning(64, 32, 8, 2), Tuning(32, 16, 4, 2)],
        "tf32": [Tuning(32, 16, 4, 1), Tuning(64, 16, 4, 1, apart=True)],
        "exact": [Tuning(32, 16, 4, 1, apart=True)],
    },
    "hopper": {
        "half": [_wide(128, 32, 8, 2), _wide(64, 32, 8, 3), _wide(64, 32, 4, 3, apart=True)],
        "tf32": [_wide(64, 32, 8, 2), _wide(64, 32, 4, 2, apart=True)],
        "exact": [_split(64, 32, 8, 1)],
    },
    "blackwell": {
        "half": [_wide(128, 32, 8, 2), Tuning(128, 32, 8, 3), Tuning(128, 32, 4, 3, apart=True)],
        "tf32": [_wide(64, 32, 8, 2), _wide(128, 32, 8, 1, apart=True)],
        "exact": [_split(64, 32, 8, 1)],
    },
    "desktop": {
        "half": [Tuning(64, 32, 8, 2), Tuning(128, 16, 8, 1), Tuning(64, 32, 4, 2, apart=True)],
        "tf32": [Tuning(32, 16, 4, 1), Tuning(64, 16, 4, 1, apart=True)],
        "exact": [Tuning(32, 16, 4, 1, apart=True)],
    },
}
MODEST = Tuning(32, 16, 4, 1, apart=True)  # for layers wider than the lists were made for


def forward(
    card: Card, precision: str, depth: int, outputs: int, sources: int
) -> list[Tuning | str]:
    """`depth` is a source's channels. It and `outputs` are padded to a tile's side."""

    def has_room(t: Tuning) -> bool:
        weights = (12 if t.wide else 9) * (1 if t.apart else sources) * depth * t.block
        size = weights * (6 if t.split else _WEIGHT_BYTES[precision])
        return size <= _ROOM_FOR_WEIGHTS * card.shared_bytes

    table = [*FORWARD[card.generation][precision], *[MODEST] * (depth > 32)]
    table = [t._replace(apart=t.apart and sources > 1) for t in table]
    return [*filter(has_room, narrowed(table, outputs)), CUDNN]


def backward(card: Card, precision: str, depth: int, inputs: int) -> list[Tuning | str]:
    """`depth` is the outputs. It and `inputs` are padded to a tile's side."""
    table = [*BACKWARD[card.generation][precision], *[MODEST] * (depth > 32)]
    return [*narrowed(table, min(inputs, _ACCUMULATED_TAPS // depth)), CUDNN]
