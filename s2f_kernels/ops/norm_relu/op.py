"""BatchNorm, gain, activation and pool in one pass, keeping only the input for backward."""

import math
from typing import Any

import torch
from torch import Tensor

from s2f_kernels.checks import check_tensor
from s2f_kernels.ops.dispatch import differentiate, has_kernel, kernels, operator, refuse_derivative
from s2f_kernels.ops.norm_relu import reference
from s2f_kernels.ops.norm_relu.reference import Activated, check_affine


def norm_relu(
    x: Tensor, affine: Tensor, low: float = 0.0, high: float = math.inf, pool: bool = False
) -> Tensor:
    """clamp(x·affine[:,0] + affine[:,1], low, high), then AvgPool2d(3, 2, 1) with `pool`.

    `affine` is [B,2,C], so it can hold a gain per image too. The result is channels-last.
    """
    check_tensor("x", x, "BCHW")
    check_affine(x, affine)
    return (_norm_relu if has_kernel(x) else reference.norm_relu)(x, affine, low, high, pool)


def empty_channels_last(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(
        shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _empty_output(x: Tensor, affine: Tensor, low: float, high: float, pool: bool) -> Tensor:
    size = [(side + 1) // 2 if pool else side for side in x.shape[2:]]
    return empty_channels_last(x, *x.shape[:2], *size)


@operator(fake=_empty_output)
def _norm_relu(x: Tensor, affine: Tensor, low: float, high: float, pool: bool) -> Tensor:
    out = _empty_output(x, affine, low, high, pool)
    if out.numel():
        kernels(__package__, x).forward(Activated(x, affine, low, high), pool, out)
    return out


def _empty_gradients(x: Tensor, affine: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), affine.new_empty(affine.shape)


@operator(fake=_empty_gradients)
def _norm_relu_backward(
    x: Tensor, affine: Tensor, low: float, high: float, pool: bool, grad: Tensor
) -> tuple[Tensor, Tensor]:
    gradients = _empty_gradients(x, affine)
    if x.numel():
        kernels(__package__, x).backward(Activated(x, affine, low, high), pool, grad, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, affine = ctx.saved_tensors
    low, high, pool = ctx.settings
    return *_norm_relu_backward(x, affine, low, high, pool, grad), None, None, None


differentiate(_norm_relu, _backward, _save)
refuse_derivative(_norm_relu_backward)
