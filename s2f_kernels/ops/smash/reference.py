"""Smash and reconstruct, literally."""

import torch
from torch import Tensor

from s2f_kernels.ops.smash.arguments import Images, as_batches, score_dtype, sizes_of
from s2f_kernels.ops.smash.origins import check_inside


def crop(batches: list[Tensor], origins: Tensor, patch: int) -> Tensor:
    """[B,count,C,patch,patch]."""
    check_inside(origins, sizes_of(batches), patch)
    patches = [
        image[:, top : top + patch, left : left + patch]
        for image, corners in zip((i for b in batches for i in b), origins.tolist(), strict=True)
        for top, left in corners
    ]
    stacked = torch.stack(patches) if patches else batches[0][..., :patch, :patch]
    return stacked.reshape(*origins.shape[:2], batches[0].shape[1], patch, patch)


def l_div(p: Tensor, total: torch.dtype = torch.float64) -> Tensor:
    pairs = (
        (p[..., :, 1:], p[..., :, :-1]),
        (p[..., 1:, :], p[..., :-1, :]),
        (p[..., 1:, 1:], p[..., :-1, :-1]),
        (p[..., 1:, :-1], p[..., :-1, 1:]),
    )
    sums = [(a - b).abs().sum((-3, -2, -1), dtype=total) for a, b in pairs]
    return sums[0] + sums[1] + sums[2] + sums[3]


def mosaics(patches: Tensor, scores: Tensor, grid: int, rich_descending: bool) -> Tensor:
    batch, _, channels, patch, _ = patches.shape
    order = scores.argsort(dim=1, stable=True)
    poor, rich = order[:, : grid**2], order[:, -(grid**2) :]
    chosen = torch.cat([poor, rich.flip(1) if rich_descending else rich], dim=1)
    cells = patches[torch.arange(batch, device=patches.device)[:, None], chosen]
    cells = cells.reshape(batch, 2, grid, grid, channels, patch, patch).permute(0, 1, 4, 2, 5, 3, 6)
    return cells.reshape(batch, 2, channels, grid * patch, grid * patch).contiguous()


def texture_diversity(images: Images, origins: Tensor, patch: int = 32) -> Tensor:
    patches = crop(as_batches(images, origins, patch), origins, patch)
    return l_div(patches.detach().double()).to(score_dtype(patches))


def smash(
    images: Images, origins: Tensor, patch: int = 32, grid: int = 8, rich_descending: bool = False
) -> Tensor:
    patches = crop(as_batches(images, origins, patch, grid), origins, patch)
    return mosaics(patches, l_div(patches.detach().double()), grid, rich_descending)
