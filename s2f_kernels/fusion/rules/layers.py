"""Recognises SRM, convs, BatchNorm, activations, the pool and joins, by their arguments.

Each rule takes the arguments of a torch function, with nodes in place of lazy tensors. It returns
a node, or None or a NearMiss to leave the call to PyTorch, which also reports any mistake in it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.checks import NARROW
from s2f_kernels.fusion.rules.bank import holds_bank
from s2f_kernels.fusion.rules.planes import Index, in_order
from s2f_kernels.fusion.rules.synchronised import shared_batch_norm
from s2f_kernels.fusion.tape.nodes import Kind, NearMiss, Node, blank, is_a
from s2f_kernels.ops.dispatch import result_dtype
from s2f_kernels.ops.srm.bank import FILTERS
from s2f_kernels.ops.srm.op import srm
from s2f_kernels.patterns import RELU, is_channels_last, is_our_pool, keeps_size, outruns_stock

SRM_CONV = torch.ops.s2f_kernels.srm_conv.default
LAYER_OUTPUTS = Kind.NORM, Kind.CLAMP, Kind.POOL, Kind.GATED, Kind.VIEW


class Residuals(NamedTuple):
    """In `places`, 30·p + k is filter k on plane p of the sources, counted through them all."""

    sources: tuple[Tensor, ...]
    summed: bool  # each source's channels are added up first
    places: Index


class Statistics(NamedTuple):
    mean: Tensor | None
    variance: Tensor | None
    training: bool
    momentum: float
    eps: float
    group: str


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node | None:
    def call(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)

    if input.ndim != 4:
        return None
    outputs, inputs, side, other_side = weight.shape
    batch, channels, height, width = input.shape
    is_bank = side == 5 and outputs == FILTERS * groups
    if side != other_side or not (side == 3 or is_bank) or inputs * groups != channels:
        return None
    dtype, tensors = result_dtype(weight), [input, weight, *([] if bias is None else [bias])]
    if any(x.dtype not in NARROW or _dtype_in_conv(x) != dtype for x in tensors):
        return None
    if (
        isinstance(weight, Node)
        or isinstance(bias, Node)
        or (bias is not None and bias.shape != (outputs,))
    ):
        return None
    if is_bank:
        _require_bank(weight, bias)
    if not keeps_size(side, stride, padding, dilation):
        raise NearMiss(
            f"a {side}×{side} conv needs stride 1, no dilation and zero padding {side // 2}"
        )
    last = is_channels_last(input) or is_channels_last(weight)
    if last and weight.is_cuda and not torch.backends.cudnn.enabled:
        raise NearMiss("without cuDNN, the strides of a conv's output are not known beforehand")
    meta = blank((batch, outputs, height, width), dtype, last)
    if is_bank:
        if isinstance(input, Node) or (inputs > 1 and (groups > 1 or input.dtype != torch.float32)):
            return None
        residuals = Residuals((input,), inputs > 1, in_order(meta.shape[:2]))
        return Node(Kind.RESIDUALS, call, [input, weight, bias], meta, residuals)
    if groups != 1:
        raise NearMiss("a 3×3 conv has groups")
    continues = is_a(input, Kind.JOIN, *LAYER_OUTPUTS)
    if not is_a(input, Kind.RESIDUALS) and not outruns_stock(weight, height, width, continues):
        raise NearMiss(f"PyTorch is as fast at {inputs}→{outputs} channels and {height}×{width}")
    return Node(Kind.CONV, call, [input, weight, bias], meta)


def srm_conv(x: Any, weight: Any, bias: Any, dtype: torch.dtype) -> Node | None:
    """Our own operator, so that what follows it can join it. It means its residuals."""
    if any(isinstance(value, Node) for value in (x, weight, bias)) or dtype != result_dtype(weight):
        return None
    shape = x.shape[0], weight.shape[1], *x.shape[2:]
    meaning = Residuals((x,), False, in_order(shape[:2]))
    residuals = Node(Kind.RESIDUALS, srm, [x], blank(shape, dtype), meaning)
    meta = blank((shape[0], weight.shape[0], *shape[2:]), dtype)
    return Node(Kind.CONV, lambda *a: SRM_CONV(*a, dtype), [x, weight, bias], meta, residuals)


def _dtype_in_conv(x: Any) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


class _Trainable(NearMiss):
    def __str__(self) -> str:
        """Empty for an ordinary conv. Only the report asks, since reading waits for a GPU."""
        return "the SRM bank is trainable" if holds_bank(self.args[0]) else ""


def _require_bank(weight: Tensor, bias: Tensor | None) -> None:
    if weight.requires_grad and (torch.is_grad_enabled() or not holds_bank(weight)):
        raise _Trainable(weight)
    if not weight.requires_grad and not holds_bank(weight):
        raise NearMiss("a 5×5 conv with 30 filters does not hold the standard SRM bank")
    if bias is not None:
        raise NearMiss("the SRM conv has a bias")


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    group: str = "",
) -> Node | None:
    if not is_a(input, Kind.CONV) or (running_mean is None) != (running_var is None):
        return None
    vectors = [v for v in (running_mean, running_var, weight, bias) if v is not None]
    if any(
        isinstance(v, Node) or v.shape != input.shape[1:2] or not v.is_contiguous() for v in vectors
    ):
        return None
    if {v.dtype for v in vectors} not in (set(), {input.dtype}, {torch.float32}) or not eps > 0:
        return None
    if input.meta.numel() == input.shape[1] if training else running_mean is None:
        return None
    if running_mean is not None and (running_mean.requires_grad or running_var.requires_grad):
        return None

    def call(
        x: Tensor,
        weight: Any,
        bias: Any,
        mean: Any = None,
        variance: Any = None,
        momentum: float = momentum,
    ) -> Tensor:
        if group:
            return shared_batch_norm(x, mean, variance, weight, bias, True, momentum, eps, group)
        return F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)

    # In training the running statistics are no inputs, so that a replay leaves them alone.
    inputs = [input, weight, bias, *(() if training else (running_mean, running_var))]
    statistics = Statistics(running_mean, running_var, training, float(momentum), float(eps), group)
    return Node(Kind.NORM, call, inputs, input.meta, statistics)


def relu(input: Any, inplace: bool = False) -> Node | None:
    if not is_a(input, Kind.NORM):
        return None
    return Node(Kind.CLAMP, torch.relu, [input], input.meta, RELU, in_place=inplace)


def hardtanh(
    input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False
) -> Node | None:
    if not is_a(input, Kind.NORM) or not {type(min_val), type(max_val)} <= {int, float}:
        return None
    bounds = float(min_val), float(max_val)
    node = Node(
        Kind.CLAMP, lambda x: F.hardtanh(x, *bounds), [input], input.meta, bounds, in_place=inplace
    )
    return node if min_val < max_val else None


def avg_pool2d(input: Any, *args: Any, **kwargs: Any) -> Node | None:
    if not is_a(input, *LAYER_OUTPUTS) or input.ndim != 4:
        return None
    if not is_our_pool(*args, **kwargs):
        raise NearMiss("the pool is not AvgPool2d(3, stride=2, padding=1)")
    batch, channels, height, width = input.shape
    shape = batch, channels, (height + 1) // 2, (width + 1) // 2
    meta = blank(shape, input.dtype, is_channels_last(input))
    return Node(Kind.POOL, lambda x: F.avg_pool2d(x, 3, 2, 1), [input], meta)


def cat(tensors: Any, dim: int = 0) -> Node | None:
    first, parts = tensors[0], list(tensors)
    if dim not in (1, -3) or not _are_alike(parts):
        return None
    shape = first.shape[0], len(parts) * first.shape[1], *first.shape[2:]
    meta = blank(shape, first.dtype, all(map(is_channels_last, parts)))

    def call(*values: Tensor) -> Tensor:
        return torch.cat(values, 1)

    if all(is_a(x, *LAYER_OUTPUTS) for x in parts):
        return Node(Kind.JOIN, call, parts, meta, "concatenation")
    if not all(is_a(x, Kind.RESIDUALS) and not x.meaning.summed for x in parts):
        return None
    sources: tuple[Tensor, ...] = ()
    indices = []
    for part in parts:
        indices.append(part.meaning.places + FILTERS * sum(x.shape[:2].numel() for x in sources))
        sources += part.meaning.sources
    return Node(Kind.RESIDUALS, call, parts, meta, Residuals(sources, False, np.hstack(indices)))


def sub(input: Any, other: Any) -> Node | None:
    parts = [input, other]
    if not all(is_a(x, *LAYER_OUTPUTS) for x in parts) or not _are_alike(parts):
        return None
    meta = blank(input.shape, input.dtype, is_channels_last(input))
    return (
        Node(Kind.JOIN, torch.sub, parts, meta, "difference")
        if meta.stride() == input.stride()
        else None
    )


def _are_alike(parts: list[Any]) -> bool:
    return parts[0].ndim == 4 and len({(x.shape, x.dtype) for x in parts}) == 1
