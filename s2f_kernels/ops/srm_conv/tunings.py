"""The candidates for the stem's two products, the likeliest first. tuning.py times them.

A program takes `run` windows at a time, for `block` outputs. A narrower block needs less room for
its taps, or for their gradient, and reads the windows once more.
"""

from s2f_kernels.ops.tiles import Card
from s2f_kernels.ops.tuning import Tuning, narrowed

_SMALLEST_TILE = 16  # of tensor cores

_FORWARD = [Tuning(64, 32, 4, 1), Tuning(128, 32, 8, 1), Tuning(64, 32, 4, 2)]
_GRADIENT = [Tuning(32, 32, 8, 3), Tuning(64, 32, 8, 2), Tuning(32, 16, 8, 2), Tuning(16, 16, 8, 1)]


def _narrowest(span: int) -> int:
    return _SMALLEST_TILE // span**2


def forward(card: Card, span: int, tap_bytes: int, outputs: int) -> list[Tuning]:
    """The taps stay in shared memory, and may fill half of it."""
    block = 32
    while block * span**2 * 256 * tap_bytes > 0.67 * card.shared_bytes:
        block //= 2
    return narrowed(_FORWARD, max(min(block, outputs), _narrowest(span)))


def gradient(card: Card, span: int, outputs: int) -> list[Tuning]:
    return narrowed(_GRADIENT, max(outputs, _narrowest(span)))
