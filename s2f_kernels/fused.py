"""The network on fused kernels, over the layers of any model that has its shape."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from s2f_kernels.checks import NARROW, PIXELS, check_tensor
from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.dispatch import family, result_dtype, serves
from s2f_kernels.ops.fused_pass.layers import LOADED, POOLED, WRITTEN, Layer, Plan
from s2f_kernels.ops.fused_pass.op import fused_pass
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.srm.bank import FILTERS

__all__ = ["Branch", "Gate", "Wiring", "family", "fused_features", "needs_sums", "serves"]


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


def needs_sums(norm: nn.BatchNorm2d | nn.SyncBatchNorm) -> bool:
    """Whether it uses the batch's statistics."""
    return norm.training or norm.running_mean is None


def fused_features(wiring: Wiring, views: Tensor) -> Tensor:
    """The [B,C] input of the last layer, from views [B,2,C,H,W]."""
    check_tensor("views", views, ("B", 2, len(wiring.mean) or "C", "H", "W"), PIXELS)
    layers = []
    for view, (conv, norm, activation), gate in wiring.branches:
        bounds = 0.0, math.inf
        if isinstance(activation, nn.Hardtanh):
            bounds = float(activation.min_val), float(activation.max_val)
        lfa = gate and Gate(gate.mask, gate.weight.contiguous(), gate.variant)
        layers.append(_layer(conv, norm, lfa, view, bounds, LOADED))
    for index, stage in enumerate(wiring.stages):
        modules, ending = list(stage), POOLED if index + 1 < len(wiring.stages) else WRITTEN
        for start in range(0, len(modules), 3):
            conv, norm = modules[start : start + 2]
            last = start + 3 >= len(modules)
            layers.append(
                _layer(conv, norm, None, None, (0.0, math.inf), ending if last else LOADED)
            )
    if wiring.subtract:
        layers[2] = layers[2]._replace(
            weight=torch.cat([layers[2].weight, -layers[2].weight], dim=1)
        )
    _check(layers, views)
    views = views.float() if views.dtype == torch.float64 else views
    plan = Plan(layers, wiring.mean, wiring.std, result_dtype(layers[0].weight))
    out = fused_pass(plan, views)
    if family(out.device) != "cpu":
        return out.mean((2, 3))
    # In float64, the order of this sum, which follows the batch size, leaves no trace.
    return out.mean((2, 3), dtype=torch.float64).to(out.dtype)


def _layer(
    conv: Any,
    norm: Any,
    gate: Gate | None,
    view: int | None,
    bounds: tuple[float, float],
    ending: int,
) -> Layer:
    frozen, group = not needs_sums(norm), ""
    vectors = [v if v is None else v.contiguous() for v in (conv.bias, norm.weight, norm.bias)]
    buffers: tuple[Any, ...] = None, None, None
    if frozen:
        buffers = norm.running_mean, norm.running_var, None
    elif norm.training and norm.track_running_stats:
        buffers = norm.running_mean, norm.running_var, norm.num_batches_tracked
    if norm.training and isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized():
        shared = norm.process_group or dist.group.WORLD
        group = shared.group_name if shared.size() > 1 else ""
    momentum = None if norm.momentum is None else float(norm.momentum)
    settings = Norm(*vectors, *buffers, float(norm.eps), momentum)  # type: ignore[call-arg]
    return Layer(conv.weight, settings, gate, view, *bounds, frozen, group, ending)


def _check(layers: list[Layer], views: Tensor) -> None:
    """Kernels trust these shapes with raw memory."""
    device, (batch, _, channels, height, width) = views.device, views.shape
    inputs, stem_width = FILTERS * channels, layers[0].weight.shape[0]
    for index, layer in enumerate(layers):
        name = f"conv {index + 1} of the model"
        outputs = layer.weight.shape[0] if layer.view is None else stem_width
        expected = [("weight", layer.weight, (outputs, inputs, 3, 3))]
        expected += zip(_NORM_TENSORS, layer.norm, [(outputs,)] * 5, strict=False)
        if layer.gate is not None:
            groups = math.gcd(layer.gate.mask.shape[0], outputs)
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
        inputs = inputs if index == 0 else 2 * outputs if index == 1 else outputs
        if layer.ending == POOLED:
            height, width = (height + 1) // 2, (width + 1) // 2


_NORM_TENSORS = "bias", "BatchNorm's weight", "BatchNorm's bias", "running_mean", "running_var"
