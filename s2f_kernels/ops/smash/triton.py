"""Patch scoring and gathering on the GPU. A program owns one patch.

    score = Σ |a − b| over the patch's channels and its horizontal, vertical and diagonal neighbours
    rank = the number of patches with a lower score, or with the same score and drawn earlier

The first kernel scores a patch straight from the image. The second finds its rank by counting, and
copies it if a mosaic wants it. That is why it is fast: nothing is sorted, and only the chosen
patches are copied. A list of images is described by a table of addresses, so mixed sizes take the
same two launches.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels._torch import assert_async
from s2f_kernels.ops.smash.arguments import sizes_of
from s2f_kernels.ops.smash.origins import check_inside
from s2f_kernels.ops.tiles import NO_SPILLS, launch, peel

TILE = tl.constexpr(32)  # the side of the paper's patch, so that a channel of one is a single step
KEYS = tl.constexpr(256)  # scores compared at a time: the paper's 192 take a single step


@triton.jit
def _locate(images, layout, table, origins, origin_strides, image, n, PATCH: tl.constexpr):
    """The patch's corner and strides, after clamping it into its image, and whether it was in."""
    image = image.to(tl.int64)
    if table is None:
        base = images + image * layout[2]
        height, width, by_channel, by_row, by_column = (
            layout[0], layout[1], layout[3], layout[4], layout[5]
        )  # fmt: skip
    else:
        entry = table + image * 7
        base = tl.load(entry + 6).to(images.dtype)
        height, width = tl.load(entry), tl.load(entry + 1)
        by_channel, by_row, by_column = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    origin = origins + image * origin_strides[0] + n.to(tl.int64) * origin_strides[1]
    top, left = tl.load(origin).to(tl.int64), tl.load(origin + origin_strides[2]).to(tl.int64)
    safe_top = tl.minimum(tl.maximum(top, 0), height - PATCH)
    safe_left = tl.minimum(tl.maximum(left, 0), width - PATCH)
    corner = base + safe_top * by_row + safe_left * by_column
    return corner, by_channel, by_row, by_column, (top == safe_top) & (left == safe_left)


@triton.jit
def _tile(index, PATCH: tl.constexpr):
    """Channel, rows and columns of one of a patch's tiles."""
    across, rest = peel(tl.cast(index, tl.int32), (PATCH + TILE - 1) // TILE)
    down, c = peel(rest, (PATCH + TILE - 1) // TILE)
    steps = tl.arange(0, TILE).to(tl.int64)
    return tl.cast(c, tl.int64), (down * TILE + steps)[:, None], (across * TILE + steps)[None, :]


@triton.jit
def patch_score_kernel(
    images, layout, table, origins, origin_strides, count, tiles, scores, all_inside,
    PATCH: tl.constexpr,
):  # fmt: skip
    n, image = peel(tl.program_id(0), count)
    corner, by_channel, by_row, by_column, inside = _locate(
        images, layout, table, origins, origin_strides, image, n, PATCH
    )
    if all_inside is not None:
        tl.store(all_inside, 0, ~inside)
    # Exact for uint8. For floats, wide enough that the order of the sum cannot change a rank.
    wide: tl.constexpr = tl.int32 if images.dtype.element_ty == tl.uint8 else tl.float64
    total = tl.zeros((TILE, TILE), wide)
    for index in range(tiles):
        c, y, x = _tile(index, PATCH)
        pixel = corner + c * by_channel + y * by_row + x * by_column
        has_right, has_below = (y < PATCH) & (x < PATCH - 1), (y < PATCH - 1) & (x < PATCH)
        has_both = has_right & has_below
        here = _widen(tl.load(pixel, (y < PATCH) & (x < PATCH), other=0), wide)
        right = _widen(tl.load(pixel + by_column, has_right, other=0), wide)
        below = _widen(tl.load(pixel + by_row, has_below, other=0), wide)
        diagonal = _widen(tl.load(pixel + by_row + by_column, has_both, other=0), wide)
        total += tl.where(has_right, tl.abs(here - right), 0)
        total += tl.where(has_below, tl.abs(here - below), 0)
        total += tl.where(has_both, tl.abs(here - diagonal) + tl.abs(right - below), 0)
    tl.store(scores + tl.program_id(0), tl.sum(total).to(tl.float64))


@triton.jit
def _widen(value, wide: tl.constexpr):
    if wide == tl.float64:
        value = value.to(tl.float32)
    return value.to(wide)


@triton.jit
def _key(score):
    """No score is negative, so its bits order as it does. NaN comes last."""
    return tl.where(score == score, score.to(tl.int64, bitcast=True), 0x7FFF_FFFF_FFFF_FFFF)


@triton.jit
def patch_gather_kernel(
    images, layout, table, origins, origin_strides, count, tiles, scores, views, chosen, channels,
    PATCH: tl.constexpr, GRID: tl.constexpr, DESCEND: tl.constexpr,
):  # fmt: skip
    n, image = peel(tl.program_id(0), count)
    own = _key(tl.load(scores + tl.program_id(0)))
    lower = tl.zeros((KEYS,), tl.int32)
    for start in range(0, count, KEYS):
        m = start + tl.arange(0, KEYS)
        other = _key(tl.load(scores + image * count + m, m < count, other=0))
        lower += ((m < count) & ((other < own) | ((other == own) & (m < n)))).to(tl.int32)
    rank = tl.sum(lower)

    cells: tl.constexpr = GRID * GRID
    rich = (rank >= count - cells).to(tl.int32)
    if (rank < cells) | (rich == 1):
        cell = tl.where(rich == 1, count - 1 - rank if DESCEND else rank - count + cells, rank)
        view = image.to(tl.int64) * 2 + rich
        tl.store(chosen + view * cells + cell, n.to(tl.int64))
        corner, by_channel, by_row, by_column, _ = _locate(
            images, layout, table, origins, origin_strides, image, n, PATCH
        )
        size: tl.constexpr = GRID * PATCH
        for index in range(tiles):
            c, y, x = _tile(index, PATCH)
            mask = (y < PATCH) & (x < PATCH)
            pixels = tl.load(corner + c * by_channel + y * by_row + x * by_column, mask)
            row = (view * channels + c) * size + cell // GRID * PATCH + y
            tl.store(views + row * size + cell % GRID * PATCH + x, pixels, mask)


def _upload(host: Tensor, like: Tensor) -> Tensor:
    """From pinned memory, so that the host does not wait for the stream."""
    if not like.is_cuda:
        return host
    pinned = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=True).copy_(host)
    return pinned.to(like.device, non_blocking=True)


def _score(batches: list[Tensor], origins: Tensor, patch: int) -> tuple[Any, ...]:
    """Scores all patches. Returns the arguments that both kernels start with, scores last."""
    first, table, all_inside = batches[0], None, None
    layouts = [(*batch.shape[2:], *batch.stride()) for batch in batches]
    if len(batches) > 1:
        rows = [(*layout, batch.data_ptr()) for layout, batch in zip(layouts, batches, strict=True)]
        table = _upload(torch.tensor(rows, device="cpu"), first)
    if origins.device == first.device:
        all_inside = first.new_ones((), dtype=torch.int32)
    else:
        check_inside(origins, sizes_of(batches), patch)
        origins = _upload(origins, first)
    scores = first.new_empty(origins.shape[:2], dtype=torch.float64)
    tiles = first.shape[1] * triton.cdiv(patch, TILE.value) ** 2
    # Triton compiles anew for each pattern of sizes divisible by 16; a table needs none of them.
    layout = layouts[0] if table is None else None
    common = first, layout, table, origins, origins.stride(), origins.shape[1], tiles, scores
    launch(patch_score_kernel, scores.numel(), first, *common, all_inside, PATCH=patch, **NO_SPILLS)
    if all_inside is not None:
        assert_async(all_inside, "origins must lie inside their image")
    return common


def texture_diversity(batches: list[Tensor], origins: Tensor, patch: int, scores: Tensor) -> None:
    scores.copy_(_score(batches, origins, patch)[-1])


def smash(
    batches: list[Tensor], origins: Tensor, patch: int, descend: bool, views: Tensor, chosen: Tensor
) -> None:
    common = _score(batches, origins, patch)
    constants = {"PATCH": patch, "GRID": views.shape[3] // patch, "DESCEND": descend}
    programs = origins.shape[0] * origins.shape[1]
    launch(
        patch_gather_kernel, programs, views, *common, views, chosen, views.shape[2], **constants
    )
