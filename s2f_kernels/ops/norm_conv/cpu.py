"""Launches csrc/cpu/norm_conv.cpp."""

import torch
from torch import Tensor

from s2f_kernels.native import library, parts
from s2f_kernels.ops.norm_relu.op import empty_channels_last
from s2f_kernels.ops.norm_relu.reference import Activated
from s2f_kernels.ops.statistics import OutputGradient


def forward(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, sums: Tensor | None
) -> Tensor:
    batch, _, height, width = sources[0].x.shape
    y = empty_channels_last(weight, batch, len(weight), height, width, dtype=dtype)
    sum_parts = None if sums is None else parts(*sums.shape)
    library().norm_conv(sources, weight.float(), y, sum_parts, torch.get_num_threads())
    if sum_parts is not None:
        torch.sum(sum_parts, 0, out=sums)
    return y


def backward(
    sources: list[Activated],
    weight: Tensor,
    gradient: OutputGradient,
    grad_xs: list[Tensor | None],
    grad_affines: list[Tensor | None],
    grad_weight: Tensor | None,
) -> None:
    batch, channels = sources[0].x.shape[:2]
    for i, (source, grad_x, grad_affine) in enumerate(
        zip(sources, grad_xs, grad_affines, strict=True)
    ):
        share = slice(i * channels, (i + 1) * channels)
        affine_parts = None if grad_affine is None else parts(batch, 2, channels)
        weight_parts = None if grad_weight is None else parts(3, 3, channels, len(weight))
        gradients = grad_x, affine_parts, weight_parts
        library().norm_conv_backward(
            source, weight[:, share].float(), gradient, *gradients, torch.get_num_threads()
        )
        if grad_affine is not None and affine_parts is not None:
            grad_affine.copy_(affine_parts.sum(0))
        if grad_weight is not None and weight_parts is not None:
            grad_weight[:, share] = weight_parts.sum(0).permute(3, 2, 0, 1)
