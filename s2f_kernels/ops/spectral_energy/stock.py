"""The fastest form in stock PyTorch: half the spectrum, with the mask folded onto it."""

import torch
from torch import Tensor

from s2f_kernels.ops.spectral_energy.reference import widened


def weighted_magnitude(x: Tensor, weights: Tensor) -> Tensor:
    """[B,C], for centred weights [G,H,W]."""
    width = x.shape[3]
    weights = torch.fft.ifftshift(weights, dim=(1, 2))
    folded = (weights + weights.flip(1, 2).roll((1, 1), (1, 2)))[..., : width // 2 + 1]
    # These columns are their own mirror image, so the half spectrum holds both bins.
    own_mirror = torch.arange(width // 2 + 1, device=x.device) * 2 % width == 0
    folded = folded * torch.where(own_mirror, 0.5, 1.0)
    # torch's FFT refuses an empty batch.
    half = torch.fft.rfft2(widened(x), norm="ortho") if x.shape[0] else x[..., : width // 2 + 1]
    magnitude = half.abs().unflatten(1, (weights.shape[0], -1))
    return (magnitude * folded[:, None]).sum((3, 4)).flatten(1)
