"""Launches csrc/cpu/srm.cpp."""

import torch
from torch import Tensor

from s2f_kernels.native import library


def forward(x: Tensor, out: Tensor) -> None:
    library().srm(x, out, torch.get_num_threads())


def backward(grad: Tensor, grad_x: Tensor) -> None:
    library().srm_backward(grad, grad_x, torch.get_num_threads())
