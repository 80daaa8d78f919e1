"""What the steps of the fused pass hand to each other.

Sums come in parts, one per thread or program, along their last axis. Whoever uses them adds the
parts up in a fixed order, so results repeat.

    moments    float64 [3,C,parts]: the count of a conv's outputs y, Σy and Σy²
    affine     [1 or B, rows, C]: the rows below. A gate's has only the first three
    grad_sums  [B,2,C,parts]: Σp·(y − centre) and Σp, where p is the gradient of y·scale + shift
    terms      [2,C]: the constant and the slope that BatchNorm adds to the gradient of y
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

SCALE, SHIFT, CENTRE, INVERSE_DEVIATION, COUNT = range(5)
AFFINE_ROWS, GATED_ROWS = 5, 3


class Activated(NamedTuple):
    """clamp(x·scale + shift, low, high), which a kernel applies as it loads. Or just x."""

    x: Tensor
    affine: Tensor | None = None
    low: float = 0.0
    high: float = math.inf


class OutputGradient(NamedTuple):
    """grad + terms[0] + terms[1]·y, which a kernel adds up as it loads. Or just grad."""

    grad: Tensor
    y: Tensor | None = None
    terms: Tensor | None = None


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def moments_of(y: Tensor) -> Tensor:
    wide = y.double()
    total, squares = wide.sum((0, 2, 3)), wide.square().sum((0, 2, 3))
    count = torch.full_like(total, y.shape[0] * y.shape[2] * y.shape[3])
    return torch.stack([count, total, squares])[..., None]


def whole(gradient: OutputGradient) -> Tensor:
    grad, y, terms = gradient
    if y is None or terms is None:
        return grad
    return grad + terms[0, :, None, None] + terms[1, :, None, None] * y


def empty_channels_last(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(
        shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last
    )


def pooled_size(x: Tensor) -> tuple[int, int]:
    return (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2
