"""BatchNorm's affine map, the activation and the pool, literally."""

import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.ops.operands import CENTRE, SCALE, SHIFT, Activated, OutputGradient, whole


def average_pool(x: Tensor) -> Tensor:
    """AvgPool2d(3, stride=2, padding=1)."""
    if x.is_cpu or not x.requires_grad or x.is_contiguous():
        return F.avg_pool2d(x, 3, stride=2, padding=1)
    # Some versions of torch give CUDA's pool a wrong gradient if it pads channels-last input
    # itself: https://github.com/pytorch/pytorch/issues/188344
    return F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, stride=2)


def _normalised(source: Activated) -> Tensor:
    x, affine = source.x, source.affine
    return (
        x
        if affine is None
        else x * affine[:, SCALE, :, None, None] + affine[:, SHIFT, :, None, None]
    )


def _activated(z: Tensor, source: Activated, pool: bool) -> Tensor:
    z = z if source.affine is None else F.hardtanh(z, source.low, source.high)
    return average_pool(z) if pool else z


def norm_relu(source: Activated, pool: bool) -> Tensor:
    return _activated(_normalised(source), source, pool).to(source.x.dtype)


def norm_relu_backward(
    source: Activated, pool: bool, grad: Tensor, terms: Tensor | None, with_x: bool, with_sums: bool
) -> tuple[Tensor | None, Tensor | None]:
    with torch.enable_grad():
        z = _normalised(source).detach().requires_grad_()
        (passed,) = torch.autograd.grad(_activated(z, source, pool), z, grad)
    if source.affine is None:
        return passed if with_x else None, None
    rows = source.affine[..., None, None]
    grad_x = whole(OutputGradient(passed * rows[:, SCALE], source.x, terms))
    sums = torch.stack([passed * (source.x - rows[:, CENTRE]), passed], dim=1).sum((3, 4))
    return grad_x if with_x else None, sums[..., None] if with_sums else None
