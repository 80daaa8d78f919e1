"""Launches csrc/cpu/srm_conv.cpp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from s2f_kernels.native import library, parts, parts_last
from s2f_kernels.ops.operands import OutputGradient
from s2f_kernels.ops.srm_conv.fold import TAPS, fold, unfold


def forward(
    x: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    with_moments: bool,
) -> Tensor | None:
    taps, bias = fold(weight, x, centred=True), None if bias is None else bias.float()
    moments = parts_last(3, len(weight)) if with_moments else None
    library().srm_conv(x, mean, std, taps, bias, y, moments, torch.get_num_threads())
    return moments


def grad_weight(
    x: Tensor, mean: Sequence[float], std: Sequence[float], gradient: OutputGradient, out: Tensor
) -> None:
    tap_parts = parts(3, 3, x.shape[1] * TAPS, len(out))
    library().srm_conv_grad_taps(x, mean, std, gradient, tap_parts, len(tap_parts))
    out.copy_(unfold(tap_parts.sum(0), x))


def grad_input(gradient: OutputGradient, taps: Tensor, grad_x: Tensor) -> None:
    library().srm_conv_grad_input(gradient, taps, grad_x, torch.get_num_threads())
