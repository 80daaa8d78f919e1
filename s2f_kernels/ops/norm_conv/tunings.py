"""The candidates for the kernels in triton_kernels.py, the likeliest first. tuning.py times them.

A shape says what a program owns: `run` pixels, by `block` channels. A larger tile uses each loaded
pixel and weight more often, but its sums need more registers. More `stages` hide the wait for
loads, and cost shared memory. `apart` splits the work over launches, so that fewer weights or sums
are held at once. `wide` suits tensor cores that work in the background, and wastes a quarter of the
products of the others.
"""

from s2f_kernels.ops.tiles import Card
from s2f_kernels.ops.tuning import Tuning, narrowed

CUDNN = "cuDNN"

_WEIGHT_BYTES = {"half": 2, "tf32": 4, "exact": 8}  # in shared memory
_ACCUMULATED_TAPS = 32 * 32  # inputs × outputs whose nine gradients fit a processor's registers

# By the card's generation, and the precision.
_FORWARD = {
    "ampere": {
        "half": [Tuning(64, 32, 4, 2), Tuning(64, 32, 4, 3), Tuning(64, 16, 4, 2)],
        "tf32": [Tuning(64, 32, 4, 1), Tuning(64, 32, 4, 2, apart=True), Tuning(64, 16, 4, 1)],
        "exact": [
            Tuning(64, 16, 4, 1, apart=True),
            Tuning(64, 16, 4, 1, apart=True, split=True),
        ],
    },
    "hopper": {
        "half": [
            Tuning(64, 32, 4, 3, wide=True),
            Tuning(64, 32, 4, 2, wide=True),
            Tuning(128, 32, 8, 3, wide=True),
        ],
        "tf32": [
            Tuning(64, 32, 4, 2, wide=True),
            Tuning(128, 32, 8, 2, wide=True),
            Tuning(64, 32, 4, 2, wide=True, apart=True),
        ],
        "exact": [
            Tuning(128, 32, 8, 2, apart=True, wide=True, split=True),
            Tuning(64, 16, 4, 2, apart=True, wide=True, split=True),
            Tuning(64, 16, 4, 2, apart=True, wide=True),
        ],
    },
}
_BACKWARD = {
    "ampere": {
        "half": [Tuning(128, 16, 8, 1), Tuning(32, 16, 4, 2), Tuning(64, 32, 4, 2, apart=True)],
        "tf32": [Tuning(32, 16, 4, 1), Tuning(64, 16, 4, 1, apart=True)],
        "exact": [],
    },
    "hopper": {
        "half": [
            Tuning(128, 32, 8, 2, wide=True),
            Tuning(64, 32, 8, 3, wide=True),
            Tuning(64, 32, 4, 3, wide=True, apart=True),
        ],
        "tf32": [Tuning(64, 32, 8, 2, wide=True), Tuning(64, 32, 4, 2, wide=True, apart=True)],
        "exact": [Tuning(64, 16, 4, 1, wide=True, apart=True, split=True)],
    },
}
_MODEST = Tuning(32, 16, 4, 1, apart=True)  # for the widest layers, on the smallest cards


def forward(
    card: Card, precision: str, depth: int, outputs: int, sources: int
) -> list[Tuning | str]:
    """`depth` is a source's channels. It and `outputs` are padded to a tile's side."""

    def has_room(t: Tuning) -> bool:
        weights = (12 if t.wide else 9) * (1 if t.apart else sources) * depth * t.block
        return weights * (6 if t.split else _WEIGHT_BYTES[precision]) <= 0.75 * card.shared_bytes

    table = [
        t._replace(apart=t.apart and sources > 1) for t in _FORWARD[card.generation][precision]
    ]
    found = [*filter(has_room, narrowed(table, outputs))] or filter(has_room, [_MODEST])
    return [*found, CUDNN]


def backward(card: Card, precision: str, depth: int, inputs: int) -> list[Tuning | str]:
    """`depth` is the outputs. It and `inputs` are padded to a tile's side."""
    table = narrowed(_BACKWARD[card.generation][precision], min(inputs, _ACCUMULATED_TAPS // depth))
    return [*(table if depth <= 32 and table else [*table, _MODEST]), CUDNN]
