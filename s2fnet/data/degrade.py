"""JPEG, blur and downsampling of uint8 [3,H,W]: the paper's augmentation and robustness tests."""

import functools
import io
from collections.abc import Callable

import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

from s2f_kernels.pixels import from_pillow
from s2fnet.data.images import decoded_image

_CHANCE = 0.1


def to_pillow(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())


def jpeg(pixels: Tensor, quality: int) -> Tensor:
    file = io.BytesIO()
    to_pillow(pixels).save(file, "JPEG", quality=quality)
    return from_pillow(decoded_image(file))


def blur(pixels: Tensor, sigma: float) -> Tensor:
    return torch.from_numpy(gaussian_filter(pixels.numpy(), (0, sigma, sigma)))


def downsample(pixels: Tensor) -> Tensor:
    size = max(pixels.shape[2] // 2, 1), max(pixels.shape[1] // 2, 1)
    return from_pillow(to_pillow(pixels).resize(size, Image.Resampling.BILINEAR))


def augment(pixels: Tensor) -> Tensor:
    """Blur (σ 0 to 1), then JPEG (quality 70 to 100), each one time in ten by torch's generator."""
    blur_draw, sigma, jpeg_draw, quality = torch.rand(4, device="cpu").tolist()
    if blur_draw < _CHANCE:
        pixels = blur(pixels, sigma)
    return jpeg(pixels, 70 + int(31 * quality)) if jpeg_draw < _CHANCE else pixels


DEGRADATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "jpeg": functools.partial(jpeg, quality=95),
    "blur": functools.partial(blur, sigma=1),
    "downsample": downsample,
}
