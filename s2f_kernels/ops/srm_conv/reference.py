"""SRM and the 3×3 conv after it, literally."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.ops.srm.reference import srm
from s2f_kernels.ops.statistics import channel_sums


def srm_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(srm(x), weight, bias, padding=1)


def normalise(x: Tensor, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype) -> Tensor:
    """(x − mean) / std per channel, or x where both are empty."""
    if not mean:
        return x.to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    terms = torch.tensor([mean, std], dtype=wide).to(x.device, non_blocking=True)[..., None, None]
    return ((x - terms[0]) / terms[1]).to(dtype)


def stem(
    x: Tensor, weight: Tensor, mean: Sequence[float], std: Sequence[float], with_sums: bool
) -> tuple[Tensor, Tensor | None]:
    y = srm_conv(normalise(x, mean, std, weight.dtype), weight)
    return y, channel_sums(y) if with_sums else None
