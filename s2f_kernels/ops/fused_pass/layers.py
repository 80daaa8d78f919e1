"""What the fused pass runs: a list of layers, each a conv with what follows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.operands import Activated

#: What becomes of a layer's output: the next conv activates it as it loads, or it is written out.
LOADED, WRITTEN, POOLED = range(3)


class Layer(NamedTuple):
    """Stems come first, and each filters one view. The conv after them takes all their outputs."""

    weight: Tensor
    norm: Norm
    gate: Gate | None
    view: int | None  # a stem's
    low: float
    high: float
    frozen: bool  # uses running statistics
    group: str  # the name of the process group that shares the batch statistics, or empty
    ending: int
    squashed: bool = False  # the gate's mask needs no sigmoid
    mixes: bool = False  # others in the group may run the conv and its BatchNorm one by one
    subtracts: bool = False  # its weight is [w, −w], which stands for a conv of a difference

    def subtracting(self) -> "Layer":
        """The same conv, of the first of two stems less the second."""
        return self._replace(weight=torch.cat([self.weight, -self.weight], dim=1), subtracts=True)

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.weight, *self.norm[:3], *((None, None) if self.gate is None else self.gate[:2])


PARAMETERS = 6


class Plan(NamedTuple):
    """The input is [B,views,C,H,W] if there are stems, and else [B,C,H,W]."""

    layers: Sequence[Layer]
    mean: Sequence[float]  # of the views; both empty for no normalisation
    std: Sequence[float]
    dtype: torch.dtype  # of the convs' outputs
    planar: bool = False  # the output is contiguous. Only on the CPU, and not in a graph


class Record(NamedTuple):
    """What the backward pass needs of a layer. Only the first two are as large as an image."""

    y: Any  # the conv's raw output
    written: Any  # unless the next conv loads y
    affine: Any
    weight: Any
    gated: Any = None
    energy: Any = None
    bin_weights: Any = None
    gate_weight: Any = None
    moments: Any = None  # this process's own, if the layer mixes

    def normalised(self, layer: Layer) -> Activated:
        return Activated(self.y, self.affine, layer.low, layer.high)

    def output(self, layer: Layer) -> Activated:
        affine = self.affine if self.gated is None else self.gated
        return Activated(self.y, affine, layer.low, layer.high)


def in_rows(values: Sequence[Any], length: int) -> list[Sequence[Any]]:
    return [values[start : start + length] for start in range(0, len(values), length)]
