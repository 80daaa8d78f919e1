"""Compression, blur and downsampling of uint8 [3,H,W]: augmentation, and tests of robustness."""

from collections.abc import Callable

import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

from s2f_kernels.pixels import from_pillow
from s2fnet.data.images.codecs import compressed
from s2fnet.data.loading.batch import Transform
from s2fnet.runtime.settings import parse_degradation

_CHANCE = 0.1


def to_pillow(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())


def _compressed(pixels: Tensor, file_format: str, quality: float) -> Tensor:
    return from_pillow(compressed(to_pillow(pixels), file_format, quality=int(quality)))


def jpeg(pixels: Tensor, quality: float) -> Tensor:
    return _compressed(pixels, "JPEG", quality)


def webp(pixels: Tensor, quality: float) -> Tensor:
    return _compressed(pixels, "WEBP", quality)


def blur(pixels: Tensor, sigma: float) -> Tensor:
    return torch.from_numpy(gaussian_filter(pixels.numpy(), (0, sigma, sigma)))


def downsample(pixels: Tensor, scale: float) -> Tensor:
    height, width = (max(int(round(side * scale, 6)), 1) for side in pixels.shape[1:])
    return from_pillow(to_pillow(pixels).resize((width, height), Image.Resampling.BILINEAR))


def augment(pixels: Tensor) -> Tensor:
    """Blur (σ 0 to 1), then JPEG (quality 70 to 100), each one time in ten by torch's generator."""
    blur_draw, sigma, jpeg_draw, quality = torch.rand(4, device="cpu").tolist()
    if blur_draw < _CHANCE:
        pixels = blur(pixels, sigma)
    return jpeg(pixels, 70 + int(31 * quality)) if jpeg_draw < _CHANCE else pixels


_DEGRADATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    function.__name__: function for function in (jpeg, webp, blur, downsample)
}


def degradation(text: str) -> Transform:
    """From names, perhaps with strengths, such as `downsample:0.75,jpeg`."""
    steps = parse_degradation(text)

    def degrade(pixels: Tensor) -> Tensor:
        for name, strength in steps:
            pixels = _DEGRADATIONS[name](pixels, strength)
        return pixels

    return degrade
