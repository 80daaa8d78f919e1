"""Somebody's model, read through its layout. Nothing is kept, so every change to it shows."""

from typing import Any

import torch
from torch import Tensor, nn

from s2f_kernels.fused import Branch, Gate, Wiring, fused_features
from s2fnet.models.fusing import Parts, in_units_of, layers_of
from s2fnet.models.layouts import Layout


def find(model: nn.Module, path: str) -> Any:
    """The module or parameter at a dotted path, or None."""
    part: Any = model
    for name in path.split(".") if path else ():
        part = getattr(part, name, None)
    return part


def stage_layers(model: nn.Module, layout: Layout, path: str) -> list[nn.Module]:
    """A stage without the pool that may end it."""
    layers = layers_of(find(model, path))
    return layers[:-1] if layout.pool_ends_stage and path != layout.stages[-1] else layers


def parts_of(model: nn.Module, layout: Layout) -> Parts:
    return Parts(
        [(path, find(model, path)) for path in layout.stems],
        [(path, find(model, path)) for path in layout.stages],
        layout.stem_activation,
        srm=(layout.srm, find(model, layout.srm)),
        pool_ends_stage=layout.pool_ends_stage,
    )


def normalisation(layout: Layout, views: Tensor) -> tuple[list[float], list[float]]:
    """uint8 views get what the authors' loaders do to pixels. Floating ones have had it."""
    if views.dtype != torch.uint8:
        return [], []
    return in_units_of(views, layout.ours.mean), in_units_of(views, layout.ours.std)


def wiring_of(model: nn.Module, layout: Layout, views: Tensor) -> Wiring:
    gates = [Gate(find(model, mask), find(model, w), "release") for mask, w in layout.gates]
    first, second = (
        Branch(branch.view, list(find(model, layout.stems[i])), gates[i] if gates else None)
        for i, branch in enumerate(layout.branches)
    )
    stages = [stage_layers(model, layout, path) for path in layout.stages]
    return Wiring((first, second), stages, *normalisation(layout, views), layout.ours.subtracts)


def fused_forward(model: nn.Module, layout: Layout, views: Tensor) -> Tensor:
    return find(model, layout.head)(fused_features(wiring_of(model, layout, views), views))
