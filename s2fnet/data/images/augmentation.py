"""Training's random degradations: the paper's, and strong ones."""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from s2f_kernels import smash
from s2f_kernels.nn import Smash
from s2f_kernels.pixels import from_pillow
from s2fnet.data.images import degrade
from s2fnet.data.images.decoding import BLOCK

_PAPER_CHANCE = 0.1
_MARGIN = 8  # keeps a patch clear of what bleeds in from the next tile

_RESIZED, _ENLARGED, _COMPRESSED, _WEBP = 0.3, 0.12, 0.5, 0.12
_CROPPED = 0.15  # a crop moves the blocks of an earlier compression off the new ones
_FULL_CHROMA = 0.2
_SHRINKING, _ENLARGING = (0.45, 0.95), (1.05, 1.6)
_JPEG_QUALITIES, _WEBP_QUALITIES = (65, 97), (70, 95)
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


def augment(pixels: Tensor) -> Tensor:
    """Blur (σ 0 to 1), then JPEG (quality 70 to 100), each one time in ten by torch's generator."""
    blur_draw, sigma, jpeg_draw, quality = torch.rand(4, device="cpu").tolist()
    if blur_draw < _PAPER_CHANCE:
        pixels = degrade.blur(pixels, sigma)
    return degrade.jpeg(pixels, 70 + int(31 * quality)) if jpeg_draw < _PAPER_CHANCE else pixels


@dataclass(frozen=True)
class StrongViews:
    """`plain`'s views of a random copy of an image, which is degraded only where patches are cut.

    Compressing a whole image would take longer than a small model's training step. So a tile is cut
    around each place that is drawn, and the column of tiles is resized and compressed in one go.
    """

    plain: Smash

    def __call__(self, pixels: Tensor) -> Tensor:
        resized, compressed = _happens(_RESIZED), _happens(_COMPRESSED)
        tile = -(-self.plain.patch // BLOCK) * BLOCK + BLOCK + 2 * _MARGIN
        if (resized or compressed) and min(pixels.shape[1:]) >= tile:
            views = self._of_a_copy(pixels, tile, resized, compressed)
        else:
            views = self.plain(pixels)
        return _turned(views)

    def _of_a_copy(self, pixels: Tensor, tile: int, resized: bool, compressed: bool) -> Tensor:
        plain = self.plain
        scale = random.uniform(*(_ENLARGING if _happens(_ENLARGED) else _SHRINKING))
        source = min(round(tile / scale), *pixels.shape[1:]) if resized else tile
        step = 1 if resized or _happens(_CROPPED) else BLOCK
        column = _column_of_tiles(pixels, plain.count, source, step)
        column = column.resize((tile, tile * plain.count), random.choice(_FILTERS))
        column = _compressed(column) if compressed else column
        origins = np.random.randint(_MARGIN, _MARGIN + BLOCK, (1, plain.count, 2))
        origins[0, :, 0] += tile * np.arange(plain.count)
        images, shape = from_pillow(column)[None], (plain.patch, plain.grid, plain.rich_descending)
        return smash(images, torch.from_numpy(origins), *shape)[0]


def _happens(chance: float) -> bool:
    return random.random() < chance


def _column_of_tiles(pixels: Tensor, count: int, side: int, step: int) -> Image.Image:
    image = pixels.permute(1, 2, 0).numpy()
    places = [(length - side) // step + 1 for length in image.shape[:2]]
    corners = (np.random.randint(places, size=(count, 2)) * step).tolist()
    return Image.fromarray(np.concatenate([image[y : y + side, x : x + side] for y, x in corners]))


def _compressed(column: Image.Image) -> Image.Image:
    compress = partial(degrade.compressed, column, unit=column.width)  # cut between tiles
    if _happens(_WEBP):
        return compress("WEBP", quality=random.randint(*_WEBP_QUALITIES), method=0)
    chroma = "4:4:4" if _happens(_FULL_CHROMA) else "4:2:0"
    return compress("JPEG", quality=random.randint(*_JPEG_QUALITIES), subsampling=chroma)


def _turned(views: Tensor) -> Tensor:
    """One of the eight rotations and mirror images."""
    views = views.flip([axis for axis in (2, 3) if _happens(0.5)])
    return views.mT if _happens(0.5) else views
