"""LFA's gain, and how it joins a BatchNorm's affine, literally."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.operands import CENTRE, SCALE, SHIFT


class Gate(NamedTuple):
    """One branch of LFA. It follows a ReLU."""

    mask: Tensor
    weight: Tensor
    variant: str


def channel_gain(energy: Tensor, mask: Tensor, weight: Tensor, variant: str) -> Tensor:
    """LFA's gain [B,C], never negative, from the energy [B,C] under `mask`."""
    if variant == "release":
        return torch.sigmoid(energy * weight.flatten())
    grouped = energy.unflatten(1, (mask.shape[0], -1))
    # The paper's E is about 1e7. W absorbs this constant, which makes it trainable.
    gain = torch.relu(grouped.mean(2) / math.prod(mask.shape[1:]) * weight)
    return gain[..., None].expand(grouped.shape).flatten(1)


def gate(lfa: Gate, affine: Tensor, energy: Tensor) -> Tensor:
    gain = channel_gain(energy, *lfa)
    rows = affine[:, SCALE] * gain, affine[:, SHIFT] * gain, affine[:, CENTRE].expand_as(gain)
    return torch.stack(rows, dim=1)


def gate_backward(
    lfa: Gate, affine: Tensor, energy: Tensor, grad_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    sums = grad_sums.sum(3)
    at_centre = affine[:, SHIFT] + affine[:, CENTRE] * affine[:, SCALE]
    grad_gain = sums[:, 0] * affine[:, SCALE] + sums[:, 1] * at_centre
    with torch.enable_grad():
        leaves = energy.detach().requires_grad_(), lfa.weight.detach().requires_grad_()
        gain = channel_gain(leaves[0], lfa.mask, leaves[1], lfa.variant)
        grad_energy, grad_weight = torch.autograd.grad(gain, leaves, grad_gain)
    return (sums * gain.detach()[:, None])[..., None], grad_energy, grad_weight
