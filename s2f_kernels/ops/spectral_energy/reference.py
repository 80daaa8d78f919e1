"""Masked spectral energy, literally."""

import torch
from torch import Tensor

from s2f_kernels.checks import check_tensor
from s2f_kernels.ops.norm_relu.reference import norm_relu, norm_relu_backward
from s2f_kernels.ops.operands import Activated, widened


def check_arguments(x: Tensor, mask: Tensor) -> None:
    check_tensor("x", x, "BCHW")
    check_tensor("mask", mask, ("G", *x.shape[2:]), device=x.device)
    if x.shape[1] % mask.shape[0]:
        raise ValueError(
            f"mask has {mask.shape[0]} groups, which must divide x's {x.shape[1]} channels"
        )


def _weighted(x: Tensor, weights: Tensor) -> Tensor:
    x = x.unflatten(1, (weights.shape[0], -1))
    # torch's FFT refuses an empty batch.
    spectrum = torch.fft.fft2(x, norm="ortho") if x.shape[0] else x
    return (torch.fft.fftshift(spectrum, dim=(-2, -1)) * weights[:, None]).abs().sum((-2, -1))


def spectral_energy(x: Tensor, mask: Tensor, per_channel: bool = False) -> Tensor:
    check_arguments(x, mask)
    x = widened(x)  # the energy overflows float16
    energy = _weighted(x, mask.to(x.dtype).sigmoid())
    return energy.flatten(1) if per_channel else energy.sum(2)


def activated_energy(source: Activated, weights: Tensor) -> Tensor:
    return _weighted(norm_relu(source, False), weights).flatten(1)


def activated_energy_backward(
    source: Activated, weights: Tensor, grad: Tensor, grad_x: Tensor | None, needs_weights: bool
) -> tuple[Tensor | None, Tensor | None]:
    with torch.enable_grad():
        leaves = [leaf.detach().requires_grad_() for leaf in (norm_relu(source, False), weights)]
        by_planes, by_weights = torch.autograd.grad(_weighted(*leaves).flatten(1), leaves, grad)
    own, sums = norm_relu_backward(source, False, by_planes, None, True, grad_x is not None)
    if grad_x is not None and own is not None:
        grad_x.copy_(own if source.affine is None else grad_x + own)
    return sums, by_weights if needs_weights else None
