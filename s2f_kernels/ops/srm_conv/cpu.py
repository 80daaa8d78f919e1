"""Launches csrc/cpu/srm_conv.cpp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from s2f_kernels.native import library, parts
from s2f_kernels.ops.srm_conv.fold import TAPS
from s2f_kernels.ops.statistics import OutputGradient


def forward(
    x: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    taps: Tensor,
    bias: Tensor | None,
    y: Tensor,
    sums: Tensor | None,
) -> None:
    sum_parts = None if sums is None else parts(*sums.shape)
    library().srm_conv(x, mean, std, taps, bias, y, sum_parts, torch.get_num_threads())
    if sum_parts is not None:
        torch.sum(sum_parts, 0, out=sums)


def grad_taps(
    x: Tensor, mean: Sequence[float], std: Sequence[float], gradient: OutputGradient
) -> Tensor:
    tap_parts = parts(3, 3, x.shape[1] * TAPS, gradient.grad.shape[1])
    library().srm_conv_grad_taps(x, mean, std, gradient, tap_parts, len(tap_parts))
    return tap_parts.sum(0)


def grad_input(gradient: OutputGradient, taps: Tensor, grad_x: Tensor) -> None:
    library().srm_conv_grad_input(gradient, taps, grad_x, torch.get_num_threads())
