"""Launches csrc/cpu/norm_relu.cpp."""

import torch
from torch import Tensor

from s2f_kernels.native import library, parts_last
from s2f_kernels.ops.operands import Activated


def forward(source: Activated, pool: bool, out: Tensor) -> None:
    library().norm_relu(source, pool, out, torch.get_num_threads())


def backward(
    source: Activated,
    pool: bool,
    grad: Tensor,
    terms: Tensor | None,
    grad_x: Tensor | None,
    with_sums: bool,
) -> Tensor | None:
    sums = parts_last(grad.shape[0], 2, grad.shape[1]) if with_sums else None
    library().norm_relu_backward(source, pool, grad, terms, grad_x, sums, torch.get_num_threads())
    return sums
