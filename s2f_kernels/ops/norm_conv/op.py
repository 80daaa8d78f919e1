"""A 3×3 conv with the BatchNorm and activation before it. Only raw conv outputs are ever saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s2f_kernels.checks import check_tensor
from s2f_kernels.ops.dispatch import (
    differentiate,
    has_kernel,
    if_needed,
    kernels,
    operator,
    or_none,
    refuse_derivative,
    result_dtype,
)
from s2f_kernels.ops.norm_conv import reference
from s2f_kernels.ops.norm_relu.op import empty_channels_last
from s2f_kernels.ops.norm_relu.reference import Activated, check_affine
from s2f_kernels.ops.statistics import AddSumsGradient, OutputGradient, empty_sums


def norm_conv(
    sources: Sequence[Activated], weight: Tensor, with_sums: bool, release_output: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The conv, padding 1, of the concatenated sources, and the result's channel sums.

    The sources share their shape and bounds, and all or none have an affine. The result is
    channels-last. There is no bias: the BatchNorm that takes the sums absorbs it.

    `release_output` lowers the backward pass's memory for one more pass over the result's
    gradient, which it overwrites: nobody else may hold that tensor.
    """
    x, affine, low, high = sources[0]
    check_tensor("x", x, "BCHW")
    for i, source in enumerate(sources):
        check_tensor(f"sources[{i}].x", source.x, x.shape, (x.dtype,), x.device)
        if (source.affine is None, source.low, source.high) != (affine is None, low, high):
            raise ValueError(f"sources[{i}] must be activated as sources[0] is")
        if source.affine is not None:
            check_affine(x, source.affine)
    check_tensor("weight", weight, ("O", len(sources) * x.shape[1], 3, 3), device=x.device)
    if not has_kernel(x):
        return reference.norm_conv(sources, weight, with_sums)
    affines = [source.affine for source in sources if source.affine is not None]
    xs = [source.x for source in sources]
    dtype = result_dtype(x)
    # Half precision would round the sums' share away, and the compiler plans memory itself.
    release = release_output and dtype == torch.float32 and not torch.compiler.is_compiling()
    y, sums = _norm_conv(
        xs, affines, weight, low, high, with_sums and not release, dtype, with_sums
    )
    if with_sums and release:
        return AddSumsGradient.apply(y, sums.detach())
    return y, sums if with_sums else None


def _sources(xs: list[Tensor], affines: list[Tensor], low: float, high: float) -> list[Activated]:
    return [Activated(x, affines[i] if affines else None, low, high) for i, x in enumerate(xs)]


def _empty_outputs(xs: list[Tensor], _: Any, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, dtype, with_sums = rest
    y = empty_channels_last(weight, xs[0].shape[0], weight.shape[0], *xs[0].shape[2:], dtype=dtype)
    return y, empty_sums(weight, with_sums)


@operator(fake=_empty_outputs)
def _norm_conv(
    xs: list[Tensor],
    affines: list[Tensor],
    weight: Tensor,
    low: float,
    high: float,
    sums_have_gradient: bool,
    dtype: torch.dtype,
    with_sums: bool,
) -> tuple[Tensor, Tensor]:
    if not xs[0].numel():
        y, sums = _empty_outputs(xs, affines, weight, dtype, with_sums)
        return y, sums.zero_()
    sums, sources = empty_sums(weight, with_sums), _sources(xs, affines, low, high)
    return kernels(__package__, weight).forward(sources, weight, dtype, or_none(sums)), sums


def _empty_gradients(
    xs: list[Tensor], affines: list[Tensor], weight: Tensor, needs: Sequence[bool], *_: Any
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    return (
        [torch.empty_like(x) if needs[0] else x.new_empty(0) for x in xs],
        [if_needed(needs[0], affine, *affine.shape) for affine in affines],
        if_needed(needs[1], weight, *weight.shape),
    )


def _flat_gradients(*args: Any) -> list[Tensor]:
    grad_xs, grad_affines, grad_weight = _empty_gradients(*args)
    return [*grad_xs, *grad_affines, grad_weight]


@operator(fake=_flat_gradients)
def _norm_conv_backward(
    xs: list[Tensor],
    affines: list[Tensor],
    weight: Tensor,
    needs: Sequence[bool],
    low: float,
    high: float,
    grad: Tensor,
    y: Tensor | None,
    grad_sums: Tensor | None,
) -> list[Tensor]:
    """`needs` is (xs and affines, weight). The gradients come in the order of the arguments."""
    grad_xs, grad_affines, grad_weight = _empty_gradients(xs, affines, weight, needs)
    if grad.numel():
        kernels(__package__, weight).backward(
            _sources(xs, affines, low, high),
            weight,
            OutputGradient(grad, y, grad_sums),
            [or_none(grad_x) for grad_x in grad_xs],
            [or_none(grad_affine) for grad_affine in grad_affines] or [None] * len(xs),
            or_none(grad_weight),
        )
    else:
        grad_weight.zero_()
    return [*grad_xs, *grad_affines, grad_weight]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    xs, affines, weight, ctx.low, ctx.high, sums_have_gradient, _, _ = inputs
    ctx.count = len(xs)
    ctx.save_for_backward(weight, output[0] if sums_have_gradient else None, *xs, *affines)


def _backward(ctx: Any, grad: Tensor, grad_sums: Tensor) -> tuple[Any, ...]:
    weight, y, *inputs = ctx.saved_tensors
    xs, affines = inputs[: ctx.count], inputs[ctx.count :]
    needs_xs, needs_affines, needs_weight = ctx.needs_input_grad[:3]
    needs = [any([*needs_xs, *needs_affines]), needs_weight]
    gradient = OutputGradient(grad, y, None if y is None else grad_sums)
    flat = _norm_conv_backward(xs, affines, weight, needs, ctx.low, ctx.high, *gradient)
    *grads, grad_weight = (or_none(g) for g in flat)
    return grads[: ctx.count], grads[ctx.count :], grad_weight, *[None] * 5


differentiate(_norm_conv, _backward, _save)
refuse_derivative(_norm_conv_backward)
