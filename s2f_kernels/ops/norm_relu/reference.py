"""BatchNorm's affine map, the activation and the pool, literally."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.checks import check_tensor


class Activated(NamedTuple):
    """norm_relu(x, affine, low, high), for a kernel to apply as it loads. Just x without affine."""

    x: Tensor
    affine: Tensor | None
    low: float = 0.0
    high: float = math.inf


def check_affine(x: Tensor, affine: Tensor) -> None:
    dtype = torch.promote_types(x.dtype, torch.float32)
    check_tensor("affine", affine, (x.shape[0], 2, x.shape[1]), (dtype,), x.device)


def average_pool(x: Tensor) -> Tensor:
    """AvgPool2d(3, stride=2, padding=1)."""
    return F.avg_pool2d(x, 3, stride=2, padding=1)


def norm_relu(
    x: Tensor, affine: Tensor, low: float = 0.0, high: float = math.inf, pool: bool = False
) -> Tensor:
    scale, shift = affine[..., None, None].unbind(1)
    activated = F.hardtanh(x * scale + shift, low, high)
    return (average_pool(activated) if pool else activated).to(x.dtype)
