"""The fastest form in stock PyTorch: half the spectrum, with the mask folded onto it."""

import torch
from torch import Tensor

from s2f_kernels.ops.operands import widened


def mirrored(plane: Tensor) -> Tensor:
    """Bin −k in place of k, for [G,H,W] with the zero frequency first."""
    return plane.flip(1, 2).roll((1, 1), (1, 2))


def fold_weights(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each bin's weight plus its mirror's, over half the spectrum, and each column's share."""
    width = weights.shape[2]
    weights = torch.fft.ifftshift(weights, dim=(1, 2))
    # These columns are their own mirror image, so the half spectrum holds both bins.
    own_mirror = torch.arange(width // 2 + 1, device=weights.device) * 2 % width == 0
    return (weights + mirrored(weights))[..., : width // 2 + 1], torch.where(own_mirror, 0.5, 1.0)


def weigh(half: Tensor, weights: Tensor) -> Tensor:
    """[B,C], from half spectra and centred weights [G,H,W]."""
    folded, shares = fold_weights(weights)
    magnitude = half.abs().unflatten(1, (weights.shape[0], -1))
    return (magnitude * (folded * shares)[:, None]).sum((3, 4)).flatten(1)


def weighted_magnitude(x: Tensor, weights: Tensor) -> Tensor:
    # torch's FFT refuses an empty batch.
    half = (
        torch.fft.rfft2(widened(x), norm="ortho") if x.shape[0] else x[..., : x.shape[3] // 2 + 1]
    )
    return weigh(half, weights)
