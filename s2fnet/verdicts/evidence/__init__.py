"""Checks for images whose evidence is gone, or of a kind that detectors are not trained on.

They look at a sample of the pixels and never at the file, so a copy in another format, a tensor
and a degraded image all get the same answer, at a cost that hardly grows with the size.
"""

from collections.abc import Callable, Iterable

from torch import Tensor

from s2fnet.verdicts.evidence.colour import is_blank, is_grey
from s2fnet.verdicts.evidence.layout import has_border, is_graphics
from s2fnet.verdicts.evidence.picture import TILE, Picture
from s2fnet.verdicts.evidence.texture import is_compressed, is_enlarged

# The patches of a draw would mostly overlap.
FEWEST_PATCHES_ACROSS = 2
# Generators make 256² and more, and training goes down to three quarters of that. A smaller
# picture is a thumbnail, whose texture is the resizer's.
FEWEST_PIXELS = 192**2


def _is_small(picture: Picture) -> bool:
    height, width = picture.green.shape
    narrowest = FEWEST_PATCHES_ACROSS * max(picture.patch, TILE)
    return min(height, width) < narrowest or height * width < FEWEST_PIXELS


CHECKS: dict[str, Callable[[Picture], bool]] = {
    "blank": is_blank,
    "small": _is_small,
    "border": has_border,
    "graphics": is_graphics,
    "grey": is_grey,
    "compressed": is_compressed,
    "enlarged": is_enlarged,
}


def first_doubt(pixels: Tensor, patch: int, checks: Iterable[str] = CHECKS) -> str | None:
    """The first of the `checks` that uint8 [3,H,W] fails, for a model with patches of that side."""
    picture = Picture(pixels, patch)
    return next((name for name in checks if CHECKS[name](picture)), None)
