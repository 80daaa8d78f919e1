"""BatchNorm as a scale and a shift, literally. operands.py describes the tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.operands import CENTRE, COUNT, INVERSE_DEVIATION, SCALE


class Norm(NamedTuple):
    """A BatchNorm's tensors and settings, with the bias of the conv before it."""

    conv_bias: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None  # all three are None if batch statistics leave no trace
    running_var: Tensor | None
    batches: Tensor | None
    eps: float
    momentum: float | None


def _affine(norm: Norm, centre: Tensor, variance: Tensor, count: Tensor) -> Tensor:
    inverse = torch.rsqrt(variance + norm.eps)
    scale = inverse if norm.weight is None else inverse * norm.weight
    shift = -centre * scale if norm.bias is None else norm.bias - centre * scale
    return torch.stack([scale, shift, centre, inverse, count])[None]


def batch_norm(norm: Norm, moments: Tensor) -> Tensor:
    count, total, squares = moments.sum(2)
    mean = total / count.clamp_min(1)
    variance = (squares / count.clamp_min(1) - mean.square()).clamp_min(0)
    if norm.running_mean is not None and norm.running_var is not None and norm.batches is not None:
        norm.batches.add_(1)
        share = 1 / norm.batches.double() if norm.momentum is None else norm.momentum
        biased = mean if norm.conv_bias is None else mean + norm.conv_bias
        unbiased = variance * count / (count - 1)
        for running, value in ((norm.running_mean, biased), (norm.running_var, unbiased)):
            running.add_(torch.where(count > 0, (value - running) * share, 0))
    return _affine(norm, mean, variance, count)


def frozen_batch_norm(norms: list[Norm]) -> list[Tensor]:
    affines = []
    for norm in norms:
        assert norm.running_mean is not None
        assert norm.running_var is not None
        centre = norm.running_mean - (0 if norm.conv_bias is None else norm.conv_bias)
        affines.append(_affine(norm, centre, norm.running_var, torch.zeros_like(centre)))
    return affines


def batch_norm_backward(
    affine: Tensor, grad_sums: list[Tensor], shared: Tensor | None, frozen: bool, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    rows, own = affine[0], torch.stack([sums.sum((0, 3)) for sums in grad_sums]).sum(0)
    gradients = own[0] * rows[INVERSE_DEVIATION], own[1]
    if frozen:
        return None, own[1] * rows[SCALE], *gradients
    by_scale, by_shift = (
        (own if shared is None else shared) * -rows[SCALE] / rows[COUNT].clamp_min(1)
    )
    slope = by_scale * rows[INVERSE_DEVIATION].square()
    return torch.stack([by_shift - slope * rows[CENTRE], slope]), own[1] * 0, *gradients
