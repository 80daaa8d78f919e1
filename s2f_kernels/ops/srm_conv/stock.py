"""The fastest form in stock PyTorch: one 7×7 conv, and the literal form on the outermost ring."""

import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.ops.srm.bank import FILTERS
from s2f_kernels.ops.srm_conv import reference
from s2f_kernels.ops.srm_conv.fold import shifted_bank

_REACH = 4  # rows of input that the first row of output depends on


def srm_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if min(x.shape[2:]) <= 2 * _REACH:
        return reference.srm_conv(x, weight, bias)
    filters = weight.unflatten(1, (-1, FILTERS))
    taps = torch.einsum("ockij,kijyx->ocyx", filters, shifted_bank().to(weight, non_blocking=True))
    out = F.conv2d(x, taps, bias, padding=3)
    for axis in (2, 3):
        for start, edge in ((0, 0), (-_REACH, -1)):
            strip = reference.srm_conv(x.narrow(axis, start, _REACH), weight, bias)
            out.select(axis, edge).copy_(strip.select(axis, edge))
    return out
