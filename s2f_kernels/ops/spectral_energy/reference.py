"""Masked spectral energy, literally."""

import torch
from torch import Tensor

from s2f_kernels.checks import check_tensor
from s2f_kernels.ops.norm_relu.reference import norm_relu


def check_arguments(x: Tensor, mask: Tensor) -> None:
    check_tensor("x", x, "BCHW")
    check_tensor("mask", mask, ("G", *x.shape[2:]), device=x.device)
    if x.shape[1] % mask.shape[0]:
        raise ValueError(
            f"mask has {mask.shape[0]} groups, which must divide x's {x.shape[1]} channels"
        )


def widened(x: Tensor) -> Tensor:
    """x in float32 or wider: the energy overflows float16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def spectral_energy(x: Tensor, mask: Tensor, per_channel: bool = False) -> Tensor:
    check_arguments(x, mask)
    x = widened(x).unflatten(1, (mask.shape[0], -1))
    # torch's FFT refuses an empty batch.
    spectrum = torch.fft.fft2(x, norm="ortho") if x.shape[0] else x
    masked = torch.fft.fftshift(spectrum, dim=(-2, -1)) * mask.to(x.dtype).sigmoid()[:, None]
    energy = masked.abs().sum((-2, -1))
    return energy.flatten(1) if per_channel else energy.sum(2)


def activated_energy(x: Tensor, affine: Tensor, mask: Tensor) -> Tensor:
    return spectral_energy(norm_relu(widened(x), affine), mask, per_channel=True)
