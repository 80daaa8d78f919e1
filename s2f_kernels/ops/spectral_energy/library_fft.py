"""The fused pass's energy where our own FFT does not serve: torch's, between our kernels."""

import math

import torch
from torch import Tensor

from s2f_kernels.ops import norm_relu
from s2f_kernels.ops.dispatch import kernels
from s2f_kernels.ops.operands import Activated


def _half_spectra(source: Activated) -> tuple[Tensor, float]:
    """And the factor that makes them orthonormal, which torch would apply in a pass of its own."""
    planes = source.x.new_empty(source.x.shape, dtype=torch.float32)
    kernels(norm_relu.__name__, planes).forward(source, False, planes)
    return torch.fft.rfft2(planes), 1 / math.sqrt(planes.shape[2] * planes.shape[3])


def forward(source: Activated, weights: Tensor) -> Tensor:
    half, scale = _half_spectra(source)
    return kernels(__package__, weights).weigh(half, weights, scale)


def backward(
    source: Activated, weights: Tensor, grad: Tensor, grad_x: Tensor | None, needs_weights: bool
) -> tuple[Tensor | None, Tensor | None]:
    half, scale = _half_spectra(source)
    grad_weights = kernels(__package__, weights).to_phases(
        half, weights, scale, grad, needs_weights
    )
    if grad_x is None:
        return None, grad_weights
    planes, with_sums = (
        torch.fft.irfft2(half, weights.shape[1:], norm="forward"),
        source.affine is not None,
    )
    own = torch.empty_like(grad_x) if with_sums else grad_x
    sums = kernels(norm_relu.__name__, planes).backward(source, False, planes, None, own, with_sums)
    if with_sums:
        grad_x.add_(own)
    return sums, grad_weights
