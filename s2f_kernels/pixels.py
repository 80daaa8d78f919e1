"""From a Pillow image to RGB pixels, as they are stored."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def from_pillow(image: Image.Image) -> Tensor:
    """uint8 [3,H,W], interleaved in memory. Alpha is dropped; nothing is rotated or profiled."""
    image.load()
    if image.mode == "F":
        raise ValueError(
            "floating-point pixels have no defined range; convert them to 8 or 16 bits"
        )
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white. It keeps the high byte of colour.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGBA" if image.mode == "P" else "RGB")  # RGB warns of a clear colour
    # Pillow holds four bytes a pixel. Copying its rows whole is several times faster than
    # numpy.array(image), which packs them and then copies twice.
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    Image.fromarray(pixels).im.paste(image.im, (0, 0, *image.size))
    return torch.from_numpy(pixels[..., :3].transpose(2, 0, 1))
