"""SRM and a 3×3 conv as one operator that never builds the residuals."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s2f_kernels.checks import NARROW, check_tensor
from s2f_kernels.ops.dispatch import (
    differentiate,
    has_kernel,
    if_needed,
    in_float32,
    kernels,
    operator,
    or_none,
    refuse_derivative,
    result_dtype,
    under_autocast,
)
from s2f_kernels.ops.flops import conv_flops, count_as
from s2f_kernels.ops.operands import OutputGradient, inner_planes
from s2f_kernels.ops.srm.bank import FILTERS
from s2f_kernels.ops.srm.op import srm_flops
from s2f_kernels.ops.srm_conv import reference, stock
from s2f_kernels.ops.srm_conv.fold import fold
from s2f_kernels.ops.steps import step


def srm_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """conv2d(srm(x), weight, bias, padding=1), for x [B,C,H,W] and weight [O,30·C,3,3]."""
    check_tensor("x", x, "BCHW")
    dtypes = NARROW if under_autocast(x) else (x.dtype,)
    check_tensor("weight", weight, ("O", FILTERS * x.shape[1], 3, 3), dtypes, x.device)
    if bias is not None:
        check_tensor("bias", bias, (weight.shape[0],), dtypes, x.device)
    if not has_kernel(x):
        return in_float32(stock.srm_conv, x, weight, bias)
    return _srm_conv(x, weight, bias, result_dtype(x))


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0], *x.shape[2:]), dtype=dtype)


@step(reference.stem)
def stem(
    x: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    with_moments: bool,
    inner: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """srm_conv of (x − mean) / std, where x may be uint8, and the result's moments.

    An `inner` result stays within the fused pass, and need not be contiguous.
    """
    allocate = inner_planes if inner else Tensor.new_empty
    y = allocate(x, x.shape[0], weight.shape[0], *x.shape[2:], dtype=dtype)
    bias = None if bias is None else bias.contiguous()
    return y, kernels(__package__, x).forward(x, mean, std, weight, bias, y, with_moments)


@step(reference.stem_backward)
def stem_backward(
    x: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    weight: Tensor,
    gradient: OutputGradient,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradient of x, and the weight's in float32."""
    launchers, grad_x, grad_weight = kernels(__package__, x), None, None
    if needs_x:
        grad_x, taps = x.new_empty(x.shape), fold(weight, x, centred=False)
        for channel, deviation in enumerate(std):
            taps.unflatten(2, (len(std), -1))[:, :, channel].div_(deviation)
        launchers.grad_input(gradient, taps, grad_x)
    if needs_weight:
        grad_weight = torch.empty_like(weight, dtype=torch.float32)
        launchers.grad_weight(x, mean, std, gradient, grad_weight)
    return grad_x, grad_weight


@operator(fake=_empty_output)
def _srm_conv(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return stem(x, (), (), weight, bias, dtype, False)[0]


def _empty_gradients(x: Tensor, weight: Tensor, needs: Sequence[bool], _: Tensor) -> list[Tensor]:
    grad_weight = torch.empty_like(weight) if needs[1] else weight.new_empty(0)
    return [if_needed(needs[0], x, *x.shape), grad_weight]


@operator(fake=_empty_gradients)
def _srm_conv_backward(
    x: Tensor, weight: Tensor, needs: Sequence[bool], grad: Tensor
) -> list[Tensor]:
    gradients = stem_backward(x, (), (), weight, OutputGradient(grad), needs[0], needs[1])
    pairs = zip(gradients, (x, weight), strict=True)
    return [like.new_empty(0) if value is None else value.to(like.dtype) for value, like in pairs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs = ctx.needs_input_grad
    grad_x, grad_weight = _srm_conv_backward(x, weight, needs[:2], grad)
    grad_bias = grad.sum((0, 2, 3), dtype=ctx.bias_dtype) if needs[2] else None
    return or_none(grad_x), or_none(grad_weight), grad_bias, None


def stem_flops(x: Tensor, weight: Tensor, needs: Sequence[bool] = (True, False)) -> int:
    """The reference's, for the gradients of x and of the weight. Forward takes as many as x's."""
    conv = conv_flops(x, weight)
    return needs[0] * (srm_flops(x.shape[0] * math.prod(x.shape[-3:])) + conv) + needs[1] * conv


count_as(_srm_conv, lambda x, weight, *_: stem_flops(x, weight))
count_as(_srm_conv_backward, lambda x, weight, needs, _: stem_flops(x, weight, needs))
differentiate(_srm_conv, _backward, _save)
refuse_derivative(_srm_conv_backward)
