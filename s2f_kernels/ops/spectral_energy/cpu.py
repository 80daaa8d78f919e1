"""Launches csrc/cpu/spectral_energy.cpp."""

import math

import torch
from torch import Tensor

from s2f_kernels.native import library
from s2f_kernels.ops.spectral_energy import stock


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
    grad_sums: Tensor | None,
    weight_parts: Tensor | None,
) -> None:
    gradients, jobs = (grad_x, grad_sums, weight_parts), splits(x, len(weights))
    library().spectral_energy_backward(
        x, affine, weights, grad, *gradients, jobs, torch.get_num_threads()
    )


def weigh(half: Tensor, weights: Tensor, scale: float) -> Tensor:
    return stock.weigh(half, weights * scale)


def to_phases(
    half: Tensor, weights: Tensor, scale: float, grad: Tensor, needs_weights: bool
) -> Tensor | None:
    groups, _, width = weights.shape
    folded, shares = stock.fold_weights(weights)
    half, grad = half.unflatten(1, (groups, -1)), (grad * scale).view(len(grad), groups, -1, 1, 1)
    magnitude = half.abs()
    sums = (magnitude * grad).sum((0, 2)) * shares if needs_weights else None
    half.mul_((folded[:, None] * (grad / 2)).div_(magnitude).masked_fill_(magnitude == 0, 0))
    if sums is None:
        return None
    sums = torch.nn.functional.pad(sums, (0, width - sums.shape[2]))
    return torch.fft.fftshift(sums + stock.mirrored(sums), dim=(1, 2))
