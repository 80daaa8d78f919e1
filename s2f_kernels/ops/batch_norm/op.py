"""Finishes a BatchNorm, in one kernel for each direction. The next kernel applies the result."""

import torch
from torch import Tensor

from s2f_kernels.ops.batch_norm import reference
from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.dispatch import kernels
from s2f_kernels.ops.operands import AFFINE_ROWS
from s2f_kernels.ops.steps import step


def _empty_affine(like: Tensor, channels: int) -> Tensor:
    return like.new_empty((1, AFFINE_ROWS, channels), dtype=torch.float32)


@step(reference.batch_norm)
def batch_norm(norm: Norm, moments: Tensor) -> Tensor:
    """The affine for these moments. Running statistics change as in a call of the module."""
    affine = _empty_affine(moments, moments.shape[1])
    kernels(__package__, moments).forward(norm, moments, affine)
    return affine


@step(reference.frozen_batch_norm)
def frozen_batch_norm(norms: list[Norm]) -> list[Tensor]:
    """The affines for running statistics, all in one launch."""
    means = [norm.running_mean for norm in norms if norm.running_mean is not None]
    affines = [_empty_affine(mean, mean.shape[0]) for mean in means]
    kernels(__package__, affines[0]).frozen(norms, affines)
    return affines


@step(reference.batch_norm_backward)
def batch_norm_backward(
    affine: Tensor, grad_sums: list[Tensor], shared: Tensor | None, frozen: bool, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """The terms unless `frozen`, then the gradients of the conv's bias, the weight and the bias.

    `shared` is float64 [2,C]: the grad_sums of all processes, if they share their statistics.
    """
    channels = affine.shape[2]
    terms = None if frozen else affine.new_empty((2, channels))
    conv_bias = affine.new_empty(channels, dtype=dtype)
    gradients = conv_bias, torch.empty_like(conv_bias), torch.empty_like(conv_bias)
    kernels(__package__, affine).backward(affine, grad_sums, shared, terms, *gradients)
    return terms, *gradients
