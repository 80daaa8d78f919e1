"""The fastest form in stock PyTorch: unfold, index, and int16 differences."""

import torch
from torch import Tensor

from s2f_kernels.ops.smash import reference
from s2f_kernels.ops.smash.arguments import score_dtype, sizes_of
from s2f_kernels.ops.smash.origins import check_inside


def _crop(batches: list[Tensor], origins: Tensor, patch: int) -> Tensor:
    check_inside(origins, sizes_of(batches), patch)
    shares = origins.to(batches[0].device).split([batch.shape[0] for batch in batches])
    patches = []
    for batch, corners in zip(batches, shares, strict=True):
        windows = batch.unfold(2, patch, 1).unfold(3, patch, 1)
        image = torch.arange(batch.shape[0], device=batch.device)[:, None]
        patches.append(windows[image, :, corners[..., 0], corners[..., 1]])
    return patches[0] if len(patches) == 1 else torch.cat(patches)


def _scores(patches: Tensor) -> Tensor:
    total = score_dtype(patches)
    return reference.l_div(
        patches.detach().to(torch.int16 if total == torch.int32 else total), total
    )


def texture_diversity(batches: list[Tensor], origins: Tensor, patch: int) -> Tensor:
    return _scores(_crop(batches, origins, patch))


def smash(
    batches: list[Tensor], origins: Tensor, patch: int, grid: int, rich_descending: bool
) -> Tensor:
    patches = _crop(batches, origins, patch)
    return reference.mosaics(patches, _scores(patches), grid, rich_descending)
