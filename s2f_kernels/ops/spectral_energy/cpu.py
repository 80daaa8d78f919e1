"""Launches csrc/cpu/spectral_energy.cpp."""

import math

import torch
from torch import Tensor

from s2f_kernels.native import library


def splits(x: Tensor, groups: int) -> int:
    """Into how many jobs each group's planes are cut, so that all threads get as many."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, groups), x.shape[0] * x.shape[1] // groups)


def forward(x: Tensor, affine: Tensor | None, weights: Tensor, energy: Tensor) -> None:
    jobs = splits(x, len(weights))
    library().spectral_energy(x, affine, weights, energy, jobs, torch.get_num_threads())


def backward(
    x: Tensor,
    affine: Tensor | None,
    weights: Tensor,
    grad: Tensor,
    grad_x: Tensor | None,
    grad_affine: Tensor | None,
    weight_parts: Tensor | None,
) -> None:
    gradients, jobs = (grad_x, grad_affine, weight_parts), splits(x, len(weights))
    library().spectral_energy_backward(
        x, affine, weights, grad, *gradients, jobs, torch.get_num_threads()
    )
