"""The per-channel sums that a conv hands to the BatchNorm after it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.dispatch import if_needed


def channel_sums(y: Tensor) -> Tensor:
    """The definition: float64 [2,C], the sums of y and of y² over batch and pixels."""
    wide = y.double()
    return torch.stack([wide.sum((0, 2, 3)), wide.square().sum((0, 2, 3))])


def empty_sums(weight: Tensor, needed: bool) -> Tensor:
    return if_needed(needed, weight, 2, weight.shape[0], dtype=torch.float64)


class OutputGradient(NamedTuple):
    """grad + grad_sums[0] + 2·grad_sums[1]·y. Kernels add it up as they load it."""

    grad: Tensor
    y: Tensor | None
    grad_sums: Tensor | None


class AddSumsGradient(torch.autograd.Function):
    """Passes y and its sums through, and adds the sums' gradient to y's, in place.

    y is then freed before its conv's backward pass, which needs room for two more such tensors.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(y)
        return y.view_as(y), sums.view_as(sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_sums: Tensor) -> tuple[Tensor, None]:
        constant, slope = grad_sums.to(grad.dtype)[..., None, None]
        return grad.addcmul_(ctx.saved_tensors[0], slope, value=2).add_(constant), None
