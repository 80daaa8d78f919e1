"""Checks shared by every form of the patch operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from s2f_kernels.checks import PIXELS, check_fits, check_positive, check_tensor

Images = Tensor | Sequence[Tensor]


def as_batches(
    images: Images, origins: Tensor, patch: int, grid: int | None = None
) -> list[Tensor]:
    """The images as [b,C,H,W] batches: one for a tensor, one per image for a list."""
    check_positive(patch=patch)
    if isinstance(images, list | tuple):
        if not images:
            raise ValueError("images is an empty list; for no images pass a [0, C, H, W] tensor")
        first, total = images[0], len(images)
        check_tensor("images[0]", first, "CHW", PIXELS)
        for i, image in enumerate(images):
            axes = (first.shape[0], "H", "W")
            check_tensor(f"images[{i}]", image, axes, (first.dtype,), first.device)
            check_fits(image.shape[1], image.shape[2], patch, f"images[{i}]")
        batches = [image[None] for image in images]
    else:
        batches = [images]  # type: ignore[list-item]
        check_tensor("images", batches[0], "BCHW", PIXELS)
        total, _, height, width = batches[0].shape
        check_fits(height, width, patch, "images")

    first = batches[0]
    check_tensor("origins", origins, (total, "count", 2), (torch.int32, torch.int64))
    if not origins.is_cpu and origins.device != first.device:
        raise ValueError(f"origins must be on the CPU or on {first.device}, got {origins.device}")
    if first.dtype == torch.uint8 and 4 * 255 * first.shape[1] * patch**2 >= 2**31:
        raise ValueError(f"patch {patch} is too large: its score would not fit in int32")
    if grid is not None:
        check_positive(grid=grid)
        if origins.shape[1] < 2 * grid**2:
            raise ValueError(
                f"origins must hold at least 2·grid² = {2 * grid**2} patches per image, "
                f"got {origins.shape[1]}"
            )
    return batches


def sizes_of(batches: list[Tensor]) -> list[tuple[int, int]]:
    """(height, width) of each batch. It broadcasts over origins' images."""
    return [(batch.shape[2], batch.shape[3]) for batch in batches]


def score_dtype(images: Tensor) -> torch.dtype:
    return {torch.uint8: torch.int32, torch.float64: torch.float64}.get(images.dtype, torch.float32)
