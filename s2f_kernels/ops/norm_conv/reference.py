"""BatchNorm, activation, concatenation and the 3×3 conv after them, literally."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from s2f_kernels.ops.norm_relu.reference import norm_relu, norm_relu_backward
from s2f_kernels.ops.operands import Activated, OutputGradient, moments_of, whole


def _joined(sources: list[Activated]) -> Tensor:
    return torch.cat([norm_relu(source, False) for source in sources], dim=1)


def norm_conv(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, with_moments: bool
) -> tuple[Tensor, Tensor | None]:
    y = F.conv2d(_joined(sources), weight, padding=1)
    return y, moments_of(y) if with_moments else None


def norm_conv_pooled(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, after: tuple[Tensor, float, float]
) -> Tensor:
    return norm_relu(Activated(norm_conv(sources, weight, dtype, False)[0], *after), True)


def norm_conv_backward(
    sources: list[Activated],
    weight: Tensor,
    gradient: OutputGradient,
    needs_sources: bool,
    needs_weight: bool,
) -> tuple[list[tuple[Tensor | None, Tensor | None]], Tensor | None]:
    joined, grad = _joined(sources), whole(gradient)
    shares = conv2d_input(joined.shape, weight, grad, padding=1).chunk(len(sources), dim=1)
    results = [
        norm_relu_backward(source, False, share, None, needs_sources, needs_sources)
        for source, share in zip(sources, shares, strict=True)
    ]
    return results, conv2d_weight(joined, weight.shape, grad, padding=1) if needs_weight else None
