"""SRM and a 3×3 conv as one operator that never builds the residuals."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s2f_kernels.checks import NARROW, PIXELS, check_tensor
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
from s2f_kernels.ops.srm.bank import FILTERS
from s2f_kernels.ops.srm_conv import stock
from s2f_kernels.ops.srm_conv.fold import fold, unfold
from s2f_kernels.ops.srm_conv.reference import normalise
from s2f_kernels.ops.statistics import OutputGradient, channel_sums, empty_sums


def srm_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """conv2d(srm(x), weight, bias, padding=1), for x [B,C,H,W] and weight [O,30·C,3,3]."""
    check_tensor("x", x, "BCHW")
    dtypes = NARROW if under_autocast(x) else (x.dtype,)
    check_tensor("weight", weight, ("O", FILTERS * x.shape[1], 3, 3), dtypes, x.device)
    if bias is not None:
        check_tensor("bias", bias, (weight.shape[0],), dtypes, x.device)
    if not has_kernel(x):
        return in_float32(stock.srm_conv, x, weight, bias)
    return _srm_conv(x, weight, bias, [], [], result_dtype(x), False)[0]


def stem(
    x: Tensor, weight: Tensor, mean: Sequence[float], std: Sequence[float], with_sums: bool
) -> tuple[Tensor, Tensor | None]:
    """srm_conv of (x − mean) / std, where x may be uint8, and the result's channel sums.

    There is no bias: the BatchNorm that takes the sums absorbs it.
    """
    check_tensor("x", x, ("B", len(mean) or "C", "H", "W"), PIXELS)
    check_tensor("weight", weight, ("O", FILTERS * x.shape[1], 3, 3), device=x.device)
    if not has_kernel(weight):
        y = srm_conv(normalise(x, mean, std, weight.dtype), weight)
        return y, channel_sums(y) if with_sums else None
    x = x.float() if x.dtype == torch.float64 else x
    y, sums = _srm_conv(x, weight, None, mean, std, result_dtype(weight), with_sums)
    return y, sums if with_sums else None


def _empty_outputs(
    x: Tensor, weight: Tensor, bias: Any, mean: Any, std: Any, dtype: torch.dtype, with_sums: bool
) -> tuple[Tensor, Tensor]:
    y = x.new_empty((x.shape[0], weight.shape[0], *x.shape[2:]), dtype=dtype)
    return y, empty_sums(weight, with_sums)


@operator(fake=_empty_outputs)
def _srm_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Sequence[float],
    std: Sequence[float],
    dtype: torch.dtype,
    with_sums: bool,
) -> tuple[Tensor, Tensor]:
    y, sums = _empty_outputs(x, weight, bias, mean, std, dtype, with_sums)
    if not y.numel():
        return y, sums.zero_()
    taps, bias = fold(weight, x, centred=True), None if bias is None else bias.float().contiguous()
    kernels(__package__, x).forward(x, mean, std, taps, bias, y, or_none(sums))
    return y, sums


def _empty_gradients(x: Tensor, weight: Tensor, needs: Sequence[bool], *_: Any) -> list[Tensor]:
    return [if_needed(needs[0], x, *x.shape), if_needed(needs[1], weight, *weight.shape)]


@operator(fake=_empty_gradients)
def _srm_conv_backward(
    x: Tensor,
    weight: Tensor,
    needs: Sequence[bool],
    mean: Sequence[float],
    std: Sequence[float],
    grad: Tensor,
    y: Tensor | None,
    grad_sums: Tensor | None,
) -> list[Tensor]:
    grad_x, grad_weight = _empty_gradients(x, weight, needs)
    if not x.numel():
        return [grad_x, grad_weight.zero_()]
    launchers, gradient = kernels(__package__, x), OutputGradient(grad, y, grad_sums)
    if needs[0]:
        taps = fold(weight, x, centred=False)
        for channel, deviation in enumerate(std):
            taps.unflatten(2, (len(std), -1))[:, :, channel].div_(deviation)
        launchers.grad_input(gradient, taps, grad_x)
    if needs[1]:
        grad_weight.copy_(unfold(launchers.grad_taps(x, mean, std, gradient), x))
    return [grad_x, grad_weight]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.mean, ctx.std, _, with_sums = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight, output[0] if with_sums else None)


def _backward(ctx: Any, grad: Tensor, grad_sums: Tensor) -> tuple[Any, ...]:
    x, weight, y = ctx.saved_tensors
    needs = ctx.needs_input_grad
    grad_x, grad_weight = _srm_conv_backward(
        x, weight, needs[:2], ctx.mean, ctx.std, grad, y, None if y is None else grad_sums
    )
    grad_bias = grad.sum((0, 2, 3), dtype=ctx.bias_dtype) if needs[2] else None
    return or_none(grad_x), or_none(grad_weight), grad_bias, None, None, None, None


differentiate(_srm_conv, _backward, _save)
refuse_derivative(_srm_conv_backward)
