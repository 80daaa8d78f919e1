"""From a Pillow image to RGB pixels, as they are stored."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image


def from_pillow(image: "Image") -> Tensor:
    """uint8 [3,H,W], interleaved in memory. Alpha is dropped; nothing is rotated or profiled."""
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white. It keeps the high byte of colour.
        grey = (np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)
        return torch.from_numpy(np.stack([grey] * 3, axis=2)).permute(2, 0, 1)
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    return torch.from_numpy(np.array(rgb)).permute(2, 0, 1)
