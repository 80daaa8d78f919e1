"""The network on fused kernels, over the layers of any model that has its shape."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from s2f_kernels._torch import hooks_of
from s2f_kernels.checks import NARROW, PIXELS, check_tensor
from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.dispatch import family, no_second_derivative, result_dtype, serves, uncompiled
from s2f_kernels.ops.fused_pass.layers import LOADED, POOLED, WRITTEN, Layer, Plan
from s2f_kernels.ops.fused_pass.op import fused_pass
from s2f_kernels.ops.fused_pass.sweeps import summed_over_ranks
from s2f_kernels.ops.fused_pass.traced import is_traced
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.spectral_energy import op as energy
from s2f_kernels.ops.spectral_energy.stock import weighted_magnitude
from s2f_kernels.ops.srm.bank import FILTERS

__all__ = [
    "FILTERS",
    "LOADED",
    "POOLED",
    "WRITTEN",
    "Branch",
    "Gate",
    "Layer",
    "Norm",
    "Wiring",
    "bounds_of",
    "family",
    "fused_features",
    "fused_layers",
    "is_channels_last",
    "is_hooked",
    "is_our_pool",
    "is_plain_conv",
    "is_traced",
    "layer_of",
    "needs_sums",
    "no_second_derivative",
    "outruns_stock",
    "pair",
    "result_dtype",
    "serves",
    "shared_group",
    "summed_over_ranks",
    "uncompiled",
    "weighted_energy",
]

_WIDEST = {"cpu": 128, "gpu": 64}  # beyond this, the vendors' convs are as fast as ours
_WEIGHTS_PER_PIXEL = 8  # on the CPU, a smaller plane does not repay transforming the weights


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


def shared_group(norm: nn.Module) -> str:
    """The name of the process group that shares this BatchNorm's batch statistics, or empty."""
    if not (norm.training and isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized()):
        return ""
    shared: Any = norm.process_group or dist.group.WORLD
    return shared.group_name if shared.size() > 1 else ""


def is_hooked(module: nn.Module) -> bool:
    """Whether skipping a call of this module would skip somebody's code."""
    return any(hooks_of(module)) or "forward" in module.__dict__


def is_plain_conv(conv: nn.Module) -> bool:
    """Whether it is a 3×3 Conv2d that keeps the size by padding with zeros."""
    if type(conv) is not nn.Conv2d:
        return False
    geometry = (conv.kernel_size, conv.stride, conv.dilation, conv.groups, conv.padding_mode)
    return conv.padding in ((1, 1), "same") and geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros")


def is_channels_last(x: Any) -> bool:
    """As PyTorch decides it for the result of a conv."""
    strides = x.stride()
    least = strides[1]
    for axis in (1, 3, 2, 0):
        if not least or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * x.shape[axis]
    return True


def pair(value: Any) -> tuple[Any, ...]:
    """A conv's or a pool's setting, for both axes."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * 2 if len(values) == 1 else values


def is_our_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> bool:
    """Whether these arguments of avg_pool2d are those of AvgPool2d(3, 2, 1)."""
    usual = not ceil_mode and count_include_pad and divisor_override is None
    return usual and (pair(kernel_size), pair(stride), pair(padding)) == ((3, 3), (2, 2), (1, 1))


def outruns_stock(weight: Tensor, height: int, width: int, continues: bool) -> bool:
    """Whether our conv with its BatchNorm is the faster one, alone or where it continues a run.

    The batch size has no say, so that all processes of a job decide alike.
    """
    outputs, inputs = weight.shape[:2]
    kernels = family(weight.device)
    narrowest = 8 if weight.requires_grad and torch.is_grad_enabled() else 16
    if min(outputs, inputs) < narrowest or max(outputs, inputs) > _WIDEST.get(kernels, 0):
        return False
    if kernels == "gpu" or (continues and outputs <= 32):
        return True
    return height * width * _WEIGHTS_PER_PIXEL >= outputs * inputs


def weighted_energy(x: Tensor, weights: Tensor) -> Tensor:
    """`spectral_energy` per channel, under any float32 weights in place of sigmoid(mask)."""
    return (energy._spectral_energy if energy.uses_kernel(x) else weighted_magnitude)(x, weights)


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
    for view, (conv, norm, activation), gate in wiring.branches:
        lfa = gate and Gate(gate.mask, gate.weight.contiguous(), gate.variant)
        layers.append(layer_of(conv, norm, lfa, view, bounds_of(activation), LOADED))
    for index, stage in enumerate(wiring.stages):
        modules, ending = list(stage), POOLED if index + 1 < len(wiring.stages) else WRITTEN
        for start in range(0, len(modules), 3):
            conv, norm = modules[start : start + 2]
            last = start + 3 >= len(modules)
            layers.append(
                layer_of(conv, norm, None, None, (0.0, math.inf), ending if last else LOADED)
            )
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


def bounds_of(activation: nn.Module) -> tuple[float, float]:
    if isinstance(activation, nn.Hardtanh):
        return float(activation.min_val), float(activation.max_val)
    return 0.0, math.inf


def layer_of(
    conv: Any,
    norm: Any,
    gate: Gate | None,
    view: int | None,
    bounds: tuple[float, float],
    ending: int,
) -> Layer:
    frozen, group = not needs_sums(norm), shared_group(norm)
    vectors = [v if v is None else v.contiguous() for v in (conv.bias, norm.weight, norm.bias)]
    buffers: tuple[Any, ...] = None, None, None
    if frozen:
        buffers = norm.running_mean, norm.running_var, None
    elif norm.training and norm.track_running_stats:
        buffers = norm.running_mean, norm.running_var, norm.num_batches_tracked
    momentum = None if norm.momentum is None else float(norm.momentum)
    settings = Norm._make([*vectors, *buffers, float(norm.eps), momentum])
    return Layer(conv.weight, settings, gate, view, *bounds, frozen, group, ending)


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
