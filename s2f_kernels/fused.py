"""The fused pass over a model's modules. Importing this registers all our operators."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from s2f_kernels.checks import NARROW, PIXELS, check_tensor
from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.dispatch import family, result_dtype
from s2f_kernels.ops.fused_pass.layers import LOADED, POOLED, WRITTEN, Layer, Plan, in_rows
from s2f_kernels.ops.fused_pass.op import fused_pass
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.srm.bank import FILTERS
from s2f_kernels.patterns import bounds_of, shared_group


class SelfFusing(nn.Module):
    """A model that calls the fused pass itself. `fuse` watches it only when it does not."""

    def runs_fused(self, device: torch.device | None) -> bool:
        """Whether a call on that device, or on any with our kernels, takes the fused pass."""
        raise NotImplementedError


class Branch(NamedTuple):
    view: int
    stem: Any  # the conv after SRM, its BatchNorm, and ReLU or Hardtanh
    gate: Any = None  # with a `mask`, a `weight` and a `variant`, as FrequencyAttention has


class Wiring(NamedTuple):
    """A model's parts. Build it for each call, so that it follows every change to the model."""

    branches: tuple[Branch, Branch]  # in the order they are computed and joined
    stages: Sequence[Any]  # each (conv, BatchNorm, ReLU) repeated, with pools between
    mean: Sequence[float]  # of the views as they come; both empty for no normalisation
    std: Sequence[float]
    subtract: bool = False  # the first branch less the second, instead of both concatenated


def fused_layers(layers: list[Layer], x: Tensor, dtype: torch.dtype, planar: bool) -> Tensor:
    """The last layer's output: contiguous if `planar`, and else channels-last.

    x is [B,C,H,W], or [B,views,C,H,W] if the first layers are stems.
    """
    _check(layers, x)
    out = fused_pass(Plan(layers, (), (), dtype, planar and family(x.device) == "cpu"), x)
    return out.contiguous() if planar else out


def fused_features(wiring: Wiring, views: Tensor) -> Tensor:
    """The [B,C] input of the last layer, from views [B,2,C,H,W]."""
    check_tensor("views", views, ("B", 2, len(wiring.mean) or "C", "H", "W"), PIXELS)
    layers = []
    for view, stem, gate in wiring.branches:
        lfa = None if gate is None else Gate(gate.mask, gate.weight.contiguous(), gate.variant)
        layers.append(layer_of(stem, LOADED, lfa, view))
    for index, stage in enumerate(wiring.stages):
        *inner, last = in_rows(list(stage), 3)
        layers += [layer_of(modules, LOADED) for modules in inner]
        layers.append(layer_of(last, POOLED if index + 1 < len(wiring.stages) else WRITTEN))
    if wiring.subtract:
        layers[2] = layers[2].subtracting()
    _check(layers, views)
    views = views.float() if views.dtype == torch.float64 else views
    plan = Plan(layers, wiring.mean, wiring.std, result_dtype(layers[0].weight))
    out = fused_pass(plan, views)
    if family(out.device) != "cpu":
        return out.mean((2, 3))
    # In float64, the order of this sum, which follows the batch size, leaves no trace.
    return out.mean((2, 3), dtype=torch.float64).to(out.dtype)


def layer_of(
    modules: Iterable[Any], ending: int, gate: Gate | None = None, view: int | None = None
) -> Layer:
    """From a conv, its BatchNorm and its activation."""
    conv, norm, activation = modules
    frozen, group = not norm.training and norm.running_mean is not None, shared_group(norm)
    vectors = [v if v is None else v.contiguous() for v in (conv.bias, norm.weight, norm.bias)]
    buffers: tuple[Any, ...] = None, None, None
    if frozen:
        buffers = norm.running_mean, norm.running_var, None
    elif norm.training and norm.track_running_stats:
        buffers = norm.running_mean, norm.running_var, norm.num_batches_tracked
    momentum = None if norm.momentum is None else float(norm.momentum)
    settings = Norm._make([*vectors, *buffers, float(norm.eps), momentum])
    return Layer(conv.weight, settings, gate, view, *bounds_of(activation), frozen, group, ending)


def _check(layers: list[Layer], x: Tensor) -> None:
    """Kernels trust these shapes with raw memory."""
    device, batch, (channels, height, width) = x.device, x.shape[0], x.shape[-3:]
    stems = len([layer for layer in layers if layer.view is not None])
    inputs, stem_width = FILTERS * channels if stems else channels, layers[0].weight.shape[0]
    for index, layer in enumerate(layers):
        name = f"conv {index + 1} of the model"
        outputs = layer.weight.shape[0] if layer.view is None else stem_width
        expected: list[Any] = [("weight", layer.weight, (outputs, inputs, 3, 3))]
        expected += zip(_NORM_TENSORS, layer.norm, [(outputs,)] * 5, strict=False)
        if layer.gate is not None:
            groups = layer.gate.mask.shape[0]
            if not groups or outputs % groups:
                raise ValueError(
                    f"LFA's mask ({name}) has {groups} groups, which must divide "
                    f"the {outputs} channels"
                )
            per_channel = layer.gate.variant == "release"
            expected.append(("LFA's mask", layer.gate.mask, (groups, height, width)))
            gate_weight = layer.gate.weight.flatten() if per_channel else layer.gate.weight
            expected.append(("LFA's weight", gate_weight, (outputs if per_channel else groups,)))
        for part, tensor, shape in expected:
            if tensor is None or (
                tensor.shape == shape and tensor.device == device and tensor.dtype in NARROW
            ):
                continue
            check_tensor(f"{part} ({name})", tensor, shape, NARROW, device)
        if not layer.frozen and not layer.group and height * width == 1 and batch == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, at {name}")
        if index + 1 >= stems:
            inputs = outputs if layer.view is None else stems * outputs
        if layer.ending == POOLED:
            height, width = (height + 1) // 2, (width + 1) // 2


_NORM_TENSORS = "bias", "BatchNorm's weight", "BatchNorm's bias", "running_mean", "running_var"
