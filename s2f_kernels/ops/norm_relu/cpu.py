"""Launches csrc/cpu/norm_relu.cpp."""

import torch
from torch import Tensor

from s2f_kernels.native import library, parts
from s2f_kernels.ops.norm_relu.reference import Activated


def forward(source: Activated, pool: bool, out: Tensor) -> None:
    library().norm_relu(source, pool, out, torch.get_num_threads())


def backward(
    source: Activated, pool: bool, grad: Tensor, grad_x: Tensor, grad_affine: Tensor
) -> None:
    affine_parts = parts(*grad_affine.shape)
    library().norm_relu_backward(source, pool, grad, grad_x, affine_parts, len(affine_parts))
    grad_affine.copy_(affine_parts.sum(0))
