"""Puts LFA's gain into a BatchNorm's affine. No gain is negative, so it may go before the ReLU."""

import torch
from torch import Tensor

from s2f_kernels.ops.dispatch import kernels
from s2f_kernels.ops.gate import reference
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.operands import GATED_ROWS
from s2f_kernels.ops.steps import step


def _description(lfa: Gate, channels: int) -> tuple[Tensor, int, float | None]:
    """The weights, how many channels share each, and the paper's constant if it has its gate."""
    if lfa.variant == "release":
        return lfa.weight.view(-1), 1, None
    groups, height, width = lfa.mask.shape
    return lfa.weight, channels // groups, groups / (channels * height * width)


@step(reference.gate)
def gate(lfa: Gate, affine: Tensor, energy: Tensor) -> Tensor:
    """Each image's affine, from its energy [B,C]."""
    batch, channels = energy.shape
    gated = affine.new_empty((batch, GATED_ROWS, channels))
    kernels(__package__, energy).forward(*_description(lfa, channels), affine, energy, gated)
    return gated


@step(reference.gate_backward)
def gate_backward(
    lfa: Gate, affine: Tensor, energy: Tensor, grad_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From the gated affine's grad_sums: BatchNorm's, and the gradients of energy and weight."""
    batch, channels = energy.shape
    sums = grad_sums.new_empty((batch, 2, channels, 1))
    gradients = sums, torch.empty_like(energy), torch.empty_like(lfa.weight)
    arguments = *_description(lfa, channels), affine, energy, grad_sums, *gradients
    kernels(__package__, energy).backward(*arguments)
    return gradients
