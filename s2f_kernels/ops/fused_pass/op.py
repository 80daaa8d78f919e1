"""Runs a plan as one node of autograd's graph, which takes far less Python than a node per step."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from s2f_kernels.ops import flops
from s2f_kernels.ops.dispatch import no_second_derivative
from s2f_kernels.ops.fused_pass import sweeps, traced
from s2f_kernels.ops.fused_pass.layers import Plan, Record, in_rows
from s2f_kernels.ops.steps import profiled

# Under the names of the operators that a graph has in their place.
_forward = profiled("fused_pass", sweeps.forward)
_backward = profiled("fused_pass_backward", sweeps.backward)


def fused_pass(plan: Plan, x: Tensor) -> Tensor:
    """The last layer's output, channels-last."""
    parameters = [tensor for layer in plan.layers for tensor in layer.parameters()]
    keep = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, *parameters)
    )
    if traced.is_traced(x) or flops.are_counted():
        return traced.fused_pass(plan, x, keep)
    return _FusedPass.apply(plan, x, *parameters) if keep else _forward(plan, x, False)[0]


class _FusedPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, *_: Tensor | None) -> Tensor:
        out, records = _forward(plan, x, True)
        ctx.plan = plan
        ctx.save_for_backward(x, *(tensor for record in records for tensor in record))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        records = [Record(*row) for row in in_rows(saved, len(Record._fields))]
        del saved
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, records are the last holder
        with torch.no_grad():
            gradients = _backward(ctx.plan, x, records, grad, ctx.needs_input_grad[1:])
        if torch.is_grad_enabled():
            inputs = [t for layer in ctx.plan.layers for t in layer.parameters()]
            return None, *NoDerivative.apply(gradients, x, grad, *inputs)
        return None, *gradients


class NoDerivative(torch.autograd.Function):
    """Ties gradients to what they depend on, so that differentiating them is an error, not zero."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *_: Any) -> tuple[Tensor | None, ...]:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        no_second_derivative("The fused pass's backward")
