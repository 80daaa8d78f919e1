"""Texture scores of random patches, and the two mosaics made of the plainest and the busiest."""

from typing import Any

import torch
from torch import Tensor

from s2f_kernels.ops.dispatch import differentiate, has_kernel, kernels, operator
from s2f_kernels.ops.smash import stock
from s2f_kernels.ops.smash.arguments import Images, as_batches, score_dtype


def texture_diversity(images: Images, origins: Tensor, patch: int = 32) -> Tensor:
    """l_div [B,count]: the absolute differences of all neighbouring pixels in each patch, summed.

    `images` is [B,C,H,W] or a list of [C,H,W]; `origins` is [B,count,2], (top, left).
    The result is int32 for uint8, else float32 (float64 for float64), and has no gradient.
    """
    batches = [batch.detach() for batch in as_batches(images, origins, patch)]
    form = _texture_diversity if has_kernel(batches[0]) else stock.texture_diversity
    return form(batches, origins, patch)


def smash(
    images: Images, origins: Tensor, patch: int = 32, grid: int = 8, rich_descending: bool = False
) -> Tensor:
    """[B,2,C,grid·patch,grid·patch]: the grid² lowest-scoring patches, then the grid² highest.

    Both mosaics ascend in score, row by row, unless `rich_descending` reverses the second.
    """
    batches = as_batches(images, origins, patch, grid)
    if not has_kernel(batches[0]):
        return stock.smash(batches, origins, patch, grid, rich_descending)
    op = _smash_uint8 if batches[0].dtype == torch.uint8 else _smash_floating
    return op(batches, origins, patch, grid, rich_descending)[0]


def _empty_scores(batches: list[Tensor], origins: Tensor, patch: int) -> Tensor:
    return batches[0].new_empty(origins.shape[:2], dtype=score_dtype(batches[0]))


@operator(fake=_empty_scores)
def _texture_diversity(batches: list[Tensor], origins: Tensor, patch: int) -> Tensor:
    scores = _empty_scores(batches, origins, patch)
    if scores.numel():
        kernels(__package__, scores).texture_diversity(batches, origins, patch, scores)
    return scores


def _empty_views(
    batches: list[Tensor], origins: Tensor, patch: int, grid: int, rich_descending: bool
) -> tuple[Tensor, Tensor]:
    first, total, size = batches[0], origins.shape[0], grid * patch
    views = first.new_empty((total, 2, first.shape[1], size, size))
    return views, first.new_empty((total, 2 * grid * grid), dtype=torch.int64)


def _smash(
    batches: list[Tensor], origins: Tensor, patch: int, grid: int, rich_descending: bool
) -> tuple[Tensor, Tensor]:
    """The views, and for each of their cells the index of its patch."""
    views, chosen = _empty_views(batches, origins, patch, grid, rich_descending)
    if views.numel():
        kernels(__package__, views).smash(batches, origins, patch, rich_descending, views, chosen)
    return views, chosen


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    batches, origins, ctx.patch, ctx.grid, _ = inputs
    ctx.shapes = [batch.shape for batch in batches]
    ctx.save_for_backward(origins, output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    # One scatter per batch. It turns deterministic when torch is told to be.
    origins, chosen = ctx.saved_tensors
    corners = origins.to(grad.device, non_blocking=True).gather(
        1, chosen[..., None].expand(-1, -1, 2)
    )
    corners = corners.long().unflatten(1, (2 * ctx.grid, 1, ctx.grid, 1))
    steps = torch.arange(ctx.patch, device=grad.device)
    rows, columns = corners[..., 0] + steps[:, None, None], corners[..., 1] + steps
    values = grad.transpose(1, 2).flatten(2).float()
    grads, start = [], 0
    for count, channels, height, width in ctx.shapes:
        share = slice(start, start + count)
        pixels = (rows[share] * width + columns[share]).flatten(1)[:, None].expand(-1, channels, -1)
        total = values.new_zeros(count, channels, height * width)
        total.scatter_add_(2, pixels, values[share])
        grads.append(total.view(count, channels, height, width).to(grad.dtype))
        start += count
    return grads, None, None, None, None


# Autograd's Python layer would add a fifth to the time, and uint8 has no gradient.
_smash_uint8 = operator(fake=_empty_views, suffix="_uint8")(_smash)
_smash_floating = operator(fake=_empty_views)(_smash)
differentiate(_smash_floating, _backward, _save)
