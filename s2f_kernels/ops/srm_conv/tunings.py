"""The candidates for the stem's two products, the likeliest first. tuning.py times them.

A program takes `run` windows at a time, for `block` outputs. A narrower block needs less room for
its taps, or for their gradient, and reads the windows once more.
"""

from s2f_kernels.ops.tiles import Card
from s2f_kernels.ops.tuning import Tuning, narrowed

_SMALLEST_TILE = 16  # of tensor cores
_ROOM_FOR_TAPS = 0.67  # of shared memory

# By the card's generation. The last of each list fits its cards in any precision.
FORWARD = {
    "ampere": [Tuning(64, 32, 4, 1), Tuning(128, 32, 8, 1), Tuning(32, 16, 4, 1)],
    "hopper": [Tuning(64, 32, 4, 1), Tuning(64, 32, 4, 2), Tuning(128, 32, 8, 1)],
    "blackwell": [Tuning(128, 32, 8, 2), Tuning(128, 32, 8, 1), Tuning(64, 32, 4, 1)],
    "desktop": [Tuning(64, 32, 4, 1), Tuning(64, 16, 4, 2), Tuning(32, 16, 4, 1)],
}
GRADIENT = {
    "ampere": [Tuning(32, 32, 8, 2), Tuning(32, 16, 8, 2), Tuning(16, 16, 8, 1)],
    "hopper": [Tuning(32, 32, 8, 3), Tuning(64, 16, 8, 2), Tuning(32, 16, 8, 2)],
    "blackwell": [Tuning(32, 32, 8, 3), Tuning(64, 32, 8, 2), Tuning(32, 16, 8, 2)],
    "desktop": [Tuning(32, 32, 8, 3), Tuning(32, 16, 8, 2), Tuning(16, 16, 8, 1)],
}


def _narrowest(span: int) -> int:
    return _SMALLEST_TILE // span**2


def forward(card: Card, span: int, tap_bytes: int, outputs: int) -> list[Tuning]:
    block = 32
    while block * span**2 * 256 * tap_bytes > _ROOM_FOR_TAPS * card.shared_bytes:
        block //= 2
    return narrowed(FORWARD[card.generation], max(min(block, outputs), _narrowest(span)))


def gradient(card: Card, span: int, outputs: int) -> list[Tuning]:
    return narrowed(GRADIENT[card.generation], max(outputs, _narrowest(span)))
