"""A 3×3 conv with the BatchNorm and activation before it, and the sums for the one after it."""

import torch
from torch import Tensor

from s2f_kernels.ops.dispatch import kernels
from s2f_kernels.ops.norm_conv import reference
from s2f_kernels.ops.operands import Activated, OutputGradient, empty_channels_last, pooled_size
from s2f_kernels.ops.steps import step


@step(reference.norm_conv)
def norm_conv(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, with_moments: bool
) -> tuple[Tensor, Tensor | None]:
    """The conv, padding 1 and channels-last, of the concatenated sources, and its moments.

    The sources share their shape and bounds. There is no bias: the next BatchNorm absorbs it.
    """
    return kernels(__package__, weight).forward(sources, weight, dtype, with_moments)


@step(reference.norm_conv_pooled)
def norm_conv_pooled(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, after: tuple[Tensor, float, float]
) -> Tensor:
    """norm_conv, activated by the affine and bounds in `after`, and pooled."""
    x = sources[0].x
    out = empty_channels_last(x, x.shape[0], weight.shape[0], *pooled_size(x), dtype=dtype)
    kernels(__package__, weight).forward_pooled(sources, weight, after, out)
    return out


@step(reference.norm_conv_backward)
def norm_conv_backward(
    sources: list[Activated],
    weight: Tensor,
    gradient: OutputGradient,
    needs_sources: bool,
    needs_weight: bool,
) -> tuple[list[tuple[Tensor | None, Tensor | None]], Tensor | None]:
    """Each source's gradient with its grad_sums, and the weight's gradient in float32."""
    grad_weight = torch.empty_like(weight, dtype=torch.float32) if needs_weight else None
    launchers = kernels(__package__, weight)
    return launchers.backward(sources, weight, gradient, needs_sources, grad_weight), grad_weight
