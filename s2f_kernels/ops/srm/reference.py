"""The SRM residuals, literally. No form in stock PyTorch is faster."""

import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.checks import check_tensor
from s2f_kernels.ops.srm.bank import BANK, FILTERS

with torch.inference_mode(False):
    #: The bank as the weight of a Conv2d(1, 30, 5).
    WEIGHT = torch.tensor(BANK, dtype=torch.float32, device="cpu").view(FILTERS, 1, 5, 5)


def srm(x: Tensor) -> Tensor:
    check_tensor("x", x, "BCHW")
    batch, channels, height, width = x.shape
    planes = x.reshape(batch * channels, 1, height, width)
    residuals = F.conv2d(planes, WEIGHT.to(x, non_blocking=True), padding=2)
    return residuals.reshape(batch, channels * FILTERS, height, width)
