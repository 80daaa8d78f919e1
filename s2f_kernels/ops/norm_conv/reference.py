"""BatchNorm, activation, concatenation and the 3×3 conv after them, literally."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.ops.norm_relu.reference import Activated, norm_relu
from s2f_kernels.ops.statistics import channel_sums


def norm_conv(
    sources: Sequence[Activated], weight: Tensor, with_sums: bool
) -> tuple[Tensor, Tensor | None]:
    inputs = [s.x if s.affine is None else norm_relu(s.x, s.affine, s.low, s.high) for s in sources]
    y = F.conv2d(torch.cat(inputs, dim=1), weight, padding=1)
    return y, channel_sums(y) if with_sums else None
