"""Compression, blur and downsampling of uint8 [3,H,W]: what pictures go through on the web."""

import io
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

from s2f_kernels.pixels import from_pillow
from s2fnet.data.images.decoding import BLOCK, raised_limits
from s2fnet.runtime.settings import parse_degradation

_LONGEST_SIDE = {"JPEG": 65_500, "WEBP": 16_383}
_SURE_PIXELS = 2**24  # of more, the blocks' headers may overflow the 512 KB that WebP gives them


def to_pillow(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())


def compressed(
    image: Image.Image, file_format: str, unit: int = BLOCK, **options: Any
) -> Image.Image:
    """One too large for the format goes through in parts, which are cut at multiples of `unit`."""
    (width, height), longest = image.size, max(image.size)
    if longest <= _LONGEST_SIDE[file_format]:
        try:
            image.save(file := io.BytesIO(), file_format, **options)
        except ValueError:
            if width * height <= _SURE_PIXELS:
                raise
        else:
            with raised_limits():
                (result := Image.open(file, formats=[file_format])).load()
            return result
    cut = longest // 2 // unit * unit
    if width == longest:
        boxes = (0, 0, cut, height), (cut, 0, width, height)
    else:
        boxes = (0, 0, width, cut), (0, cut, width, height)
    whole = Image.new("RGB", image.size)
    for box in boxes:
        with raised_limits():
            part = image.crop(box)
        whole.paste(compressed(part, file_format, unit, **options), box)
    return whole


def jpeg(pixels: Tensor, quality: float) -> Tensor:
    return from_pillow(compressed(to_pillow(pixels), "JPEG", quality=int(quality)))


def webp(pixels: Tensor, quality: float) -> Tensor:
    return from_pillow(compressed(to_pillow(pixels), "WEBP", quality=int(quality)))


def blur(pixels: Tensor, sigma: float) -> Tensor:
    return torch.from_numpy(gaussian_filter(pixels.numpy(), (0, sigma, sigma)))


def downsample(pixels: Tensor, scale: float) -> Tensor:
    height, width = (max(int(round(side * scale, 6)), 1) for side in pixels.shape[1:])
    return from_pillow(to_pillow(pixels).resize((width, height), Image.Resampling.BILINEAR))


_BY_NAME: dict[str, Callable[[Tensor, float], Tensor]] = {
    function.__name__: function for function in (jpeg, webp, blur, downsample)
}


def degraded(degradation: str, pixels: Tensor) -> Tensor:
    """By names, perhaps with strengths, such as `downsample:0.75,jpeg`."""
    for name, strength in parse_degradation(degradation):
        pixels = _BY_NAME[name](pixels, strength)
    return pixels
