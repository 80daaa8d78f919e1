"""The network on fused kernels, over the layers of any model that has its shape.

Each conv writes its raw output and, in training, that output's channel sums. The BatchNorm,
activation and gain that follow become a scale and a shift which the next kernel applies as it
loads, so one tensor per layer is all that is ever written or saved.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from s2f_kernels.batch_norm import affine_of, needs_sums
from s2f_kernels.nn import channel_gain
from s2f_kernels.ops.dispatch import family
from s2f_kernels.ops.norm_conv.op import norm_conv
from s2f_kernels.ops.norm_relu.op import norm_relu
from s2f_kernels.ops.norm_relu.reference import Activated
from s2f_kernels.ops.spectral_energy.op import activated_energy
from s2f_kernels.ops.srm_conv.op import stem

__all__ = ["Branch", "Gate", "Wiring", "fused_features", "needs_sums", "serves"]


class Gate(NamedTuple):
    """One branch of LFA. It follows a ReLU."""

    mask: Tensor
    weight: Tensor
    variant: str


class Branch(NamedTuple):
    view: int
    layers: Sequence[Any]  # the conv after SRM, its BatchNorm, and ReLU or Hardtanh
    gate: Gate | None = None


class Wiring(NamedTuple):
    """A model's parts. Build it for each call, so that it follows every change to the model."""

    branches: tuple[Branch, Branch]  # in the order they are computed and joined
    stages: Sequence[Sequence[Any]]  # each (conv, BatchNorm, ReLU) repeated, with pools between
    mean: Sequence[float]  # of the views as they come; both empty for no normalisation
    std: Sequence[float]
    subtract: bool = False  # the first branch less the second, instead of both concatenated


def serves(device: torch.device) -> bool:
    """Whether the fused pass has kernels there. Elsewhere torch's own layers are faster."""
    return family(device) != "stock"


def fused_features(wiring: Wiring, views: Tensor) -> Tensor:
    """The [B,C] input of the last layer, from views [B,2,3,H,W]."""
    sources = [_branch(branch, views, wiring) for branch in wiring.branches]
    for index, stage in enumerate(wiring.stages):
        layers = list(stage)
        for conv, norm in zip(layers[0::3], layers[1::3], strict=True):
            weight = conv.weight
            if wiring.subtract and len(sources) == 2:
                weight = torch.cat([weight, -weight], dim=1)
            # A training step's memory peaks in this layer's backward pass.
            at_peak = index == 0 and conv is layers[-3]
            y, sums = norm_conv(sources, weight, needs_sums(norm), release_output=at_peak)
            affine = affine_of(norm, y, sums, conv.bias)
            sources = [Activated(y, affine)]
        sources = [Activated(norm_relu(y, affine, pool=index + 1 < len(wiring.stages)), None)]
    # In float64, the order of this sum, which follows the batch size, leaves no trace.
    return sources[0].x.mean((2, 3), dtype=torch.float64).to(y.dtype)


def _branch(branch: Branch, views: Tensor, wiring: Wiring) -> Activated:
    conv, norm, activation = branch.layers
    y, sums = stem(views[:, branch.view], conv.weight, wiring.mean, wiring.std, needs_sums(norm))
    affine = affine_of(norm, y, sums, conv.bias)
    if branch.gate is not None:
        gain = channel_gain(activated_energy(y, affine, branch.gate.mask), *branch.gate)
        affine = affine * gain[:, None]  # no gain is negative, so it may go before the ReLU
    if isinstance(activation, nn.Hardtanh):
        return Activated(y, affine, float(activation.min_val), float(activation.max_val))
    return Activated(y, affine, 0.0, math.inf)
