"""The 30 high-pass residuals of the spatial rich model."""

from typing import Any

import torch
from torch import Tensor

from s2f_kernels.checks import check_tensor
from s2f_kernels.ops.dispatch import (
    differentiate,
    has_kernel,
    in_float32,
    kernels,
    operator,
    result_dtype,
)
from s2f_kernels.ops.flops import count_as
from s2f_kernels.ops.srm import reference
from s2f_kernels.ops.srm.bank import FILTERS


def srm(x: Tensor) -> Tensor:
    """[B,30·C,H,W] from [B,C,H,W]. Channel 30·c + k is filter k on channel c, zero-padded."""
    check_tensor("x", x, "BCHW")
    return _srm(x, result_dtype(x)) if has_kernel(x) else in_float32(reference.srm, x)


def srm_flops(pixels: int) -> int:
    """Of the reference on so many values of x, in either direction."""
    return 2 * pixels * reference.WEIGHT.numel()


def _empty_residuals(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1] * FILTERS, *x.shape[2:]), dtype=dtype)


@operator(fake=_empty_residuals)
def _srm(x: Tensor, dtype: torch.dtype) -> Tensor:
    out = _empty_residuals(x, dtype)
    if out.numel():
        kernels(__package__, x).forward(x, out)
    return out


def _empty_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.new_empty((grad.shape[0], grad.shape[1] // FILTERS, *grad.shape[2:]), dtype=dtype)


@operator(fake=_empty_gradient)
def _srm_backward(grad: Tensor, dtype: torch.dtype) -> Tensor:
    grad_x = _empty_gradient(grad, dtype)
    if grad_x.numel():
        kernels(__package__, grad).backward(grad, grad_x)
    return grad_x


def _save(ctx: Any, inputs: tuple[Tensor, torch.dtype], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


# The filter is linear, so each direction is the other's derivative.
differentiate(_srm, lambda ctx, grad: (_srm_backward(grad, ctx.dtype), None), _save)
differentiate(_srm_backward, lambda ctx, grad: (_srm(grad, ctx.dtype), None), _save)
count_as(_srm, lambda x, _: srm_flops(x.numel()))
count_as(_srm_backward, lambda grad, _: srm_flops(grad.numel() // FILTERS))
