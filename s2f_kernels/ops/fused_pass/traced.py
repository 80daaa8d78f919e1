"""The fused pass as a registered operator, for torch.compile, torch.export and other tracers.

A graph can hold only tensors and plain values, so a plan is flattened. And an operator with a
gradient may change no input, so running statistics are returned, and copied back in the graph.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s2f_kernels._torch import is_recording
from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.dispatch import differentiate, operator, or_none, refuse_derivative
from s2f_kernels.ops.flops import conv_flops, count_as
from s2f_kernels.ops.fused_pass import sweeps
from s2f_kernels.ops.fused_pass.layers import (
    LOADED,
    PARAMETERS,
    POOLED,
    Layer,
    Plan,
    Record,
    in_rows,
)
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.operands import (
    AFFINE_ROWS,
    GATED_ROWS,
    empty_channels_last,
    inner_planes,
    pooled_size,
)
from s2f_kernels.ops.srm_conv.op import stem_flops

_TENSORS, _NUMBERS, _FLAGS = PARAMETERS + 3, 4, 4  # of a layer
_SAVED = ("y", "written", "affine", "gated", "energy", "bin_weights")
_ABSENT = -1
_HUGE = 1e300  # stands for infinity, which AOTInductor cannot store
# torch.compile's cache on disk outlives an upgrade, and knows an operator only by its arguments.
# This one goes up whenever the shapes or strides of the outputs change.
_LAYOUT = 1


def is_traced(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    return type(x) is not Tensor or is_recording()


def fused_pass(plan: Plan, x: Tensor, keep: bool) -> Tensor:
    """One operator per stage, so that the backward pass frees each stage's tensors in turn."""
    stage: list[Layer] = []
    normalisation = plan.mean or None, plan.std or None  # AOTInductor passes no empty list
    for layer in plan.layers:
        stage.append(layer)
        if layer.ending != LOADED:
            x, *rest = _fused_pass(x, *_flatten(stage), *normalisation, plan.dtype, keep, _LAYOUT)
            for buffer, value in zip(_statistics(stage), rest, strict=False):
                buffer.copy_(value.detach())
            stage = []
    return x


def _flatten(layers: Sequence[Layer]) -> tuple[list[Tensor], list[int], list[float], str]:
    tensors, flags, numbers = [], [], []
    for layer in layers:
        norm, present = layer.norm, 0
        for place, tensor in enumerate((*layer.parameters(), *norm[3:6])):
            if tensor is not None:
                tensors.append(tensor)
                present += 1 << place
        is_release = layer.gate is not None and layer.gate.variant == "release"
        view = _ABSENT if layer.view is None else layer.view
        kind = 4 * int(layer.squashed) + 2 * int(layer.frozen) + int(is_release)
        flags += [present, view, layer.ending, kind + 8 * int(layer.subtracts)]
        momentum = _ABSENT if norm.momentum is None else norm.momentum
        numbers += [norm.eps, float(momentum), max(layer.low, -_HUGE), min(layer.high, _HUGE)]
    return tensors, flags, numbers, "\n".join([layer.group for layer in layers])


def _spread(values: Sequence[Any], flags: Sequence[int], absent: Any = None) -> list[Sequence[Any]]:
    """For each layer, the values that stand for its tensors."""
    rest = iter(values)
    return [
        [next(rest) if present >> place & 1 else absent for place in range(_TENSORS)]
        for present in flags[::_FLAGS]
    ]


def _layers(
    tensors: Sequence[Tensor], flags: Sequence[int], numbers: Sequence[float], groups: str
) -> list[Layer]:
    layers = []
    rows = (
        _spread(tensors, flags),
        in_rows(flags, _FLAGS),
        in_rows(numbers, _NUMBERS),
        groups.split("\n"),
    )
    for own, (_, view, ending, kind), (eps, momentum, *bounds), group in zip(*rows, strict=True):
        norm = Norm._make([*own[1:4], *own[6:], eps, None if momentum == _ABSENT else momentum])
        lfa = None if own[4] is None else Gate(own[4], own[5], "release" if kind % 2 else "paper")
        view = None if view == _ABSENT else view
        low, high = (bound * math.inf if abs(bound) == _HUGE else bound for bound in bounds)
        frozen, squashed = bool(kind & 2), bool(kind & 4)
        layer = Layer(own[0], norm, lfa, view, low, high, frozen, group, ending, squashed)
        layers.append(layer._replace(subtracts=bool(kind & 8)))
    return layers


def _statistics(layers: Sequence[Layer]) -> list[Any]:
    """The buffers that a call changes."""
    changing = [
        layer.norm for layer in layers if not layer.frozen and layer.norm.batches is not None
    ]
    return [buffer for norm in changing for buffer in norm[3:6]]


def _outputs(out: Tensor, statistics: list[Tensor], records: list[Record]) -> list[Tensor]:
    saved = [getattr(record, name) for record in records for name in _SAVED]
    copies = [buffer.clone() for buffer in statistics]
    return [out, *copies, *(out.new_empty(0) if tensor is None else tensor for tensor in saved)]


def _empty_outputs(x: Tensor, *arguments: Any) -> list[Tensor]:
    *flat, _, _, dtype, keep, _ = arguments
    layers, records, batch = _layers(*flat), [], x.shape[0]
    for layer in layers:
        channels = layer.weight.shape[0]
        shape = batch, channels, *x.shape[-2:]
        y = (empty_channels_last if layer.view is None else inner_planes)(x, *shape, dtype=dtype)
        shapes: list[Sequence[int]] = [(1, AFFINE_ROWS, channels)]
        if layer.gate is not None:
            shapes += [(batch, GATED_ROWS, channels), (batch, channels), layer.gate.mask.shape]
        affine, *lfa = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
        records.append(Record(y, None, affine, None, *lfa))
    size = pooled_size(y) if layers[-1].ending == POOLED else y.shape[2:]
    out = empty_channels_last(y, *y.shape[:2], *size)
    return _outputs(out, _statistics(layers), records if keep else [])


@operator(fake=_empty_outputs)
def _fused_pass(
    x: Tensor,
    tensors: list[Tensor],
    flags: Sequence[int],
    numbers: Sequence[float],
    groups: str,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    dtype: torch.dtype,
    keep: bool,
    layout: int,
) -> list[Tensor]:
    """The output, the new running statistics, and with `keep` what the backward pass needs."""
    # By address, since one BatchNorm may serve two stems.
    copies = {
        b.data_ptr(): b.clone() for b in _statistics(_layers(tensors, flags, numbers, groups))
    }
    layers = _layers([copies.get(t.data_ptr(), t) for t in tensors], flags, numbers, groups)
    out, records = sweeps.forward(Plan(layers, mean or (), std or (), dtype), x, keep)
    for index, (layer, record) in enumerate(zip(layers, records, strict=False)):
        if layer.squashed and layer.gate:  # they are the mask itself, and no output may be an input
            records[index] = record._replace(bin_weights=record.bin_weights.clone())
    return _outputs(out, _statistics(layers), records)


def _empty_gradients(x: Tensor, tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    pairs = zip((x, *tensors), arguments[-1], strict=True)
    return [torch.empty_like(t) if needed else t.new_empty(0) for t, needed in pairs]


@operator(fake=_empty_gradients)
def _fused_pass_backward(
    x: Tensor,
    tensors: list[Tensor],
    flags: Sequence[int],
    numbers: Sequence[float],
    groups: str,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    saved: list[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
) -> list[Tensor]:
    """The gradients of x and of `tensors`."""
    layers, records = _layers(tensors, flags, numbers, groups), []
    for layer, row in zip(layers, in_rows(saved, len(_SAVED)), strict=True):
        own = dict(zip(_SAVED, map(or_none, row), strict=True))
        records.append(Record(**own, weight=layer.weight, gate_weight=layer.parameters()[5]))
    places = [0, *(p for row in _spread(range(1, len(needs)), flags) for p in row[:PARAMETERS])]
    wanted = [place is not None and needs[place] for place in places]
    found = sweeps.backward(
        Plan(layers, mean or (), std or (), grad.dtype), x, records, grad, wanted
    )
    results = _empty_gradients(x, tensors, needs)
    for place, value in zip(places, found, strict=True):
        if value is not None:
            fits = (value.dtype, value.stride()) == (results[place].dtype, results[place].stride())
            results[place] = value if fits else results[place].copy_(value)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, *ctx.plan, _, keep, _ = inputs
    flags = ctx.plan[0]
    ctx.count, ctx.kept = len(tensors), keep
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    # The statistics are about to change, and the backward pass reads none.
    constant = [place for row in _spread(range(len(tensors)), flags) for place in row[PARAMETERS:]]
    tensors = [t.new_empty(0) if place in constant else t for place, t in enumerate(tensors)]
    ctx.save_for_backward(
        x, *tensors, *output[-len(flags) // _FLAGS * len(_SAVED) :] if keep else ()
    )


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    if not ctx.kept:
        raise RuntimeError("this graph was traced without gradients: trace it again with them on")
    x, *rest = ctx.saved_tensors
    tensors, saved = rest[: ctx.count], rest[ctx.count :]
    needs = [ctx.needs_input_grad[0], *ctx.needs_input_grad[1]]
    arguments: Any = x, tensors, *ctx.plan, saved, grads[0], needs
    grad_x, *others = map(or_none, _fused_pass_backward(*arguments))
    return grad_x, others, *[None] * 8


def _conv_flops(x: Tensor, layer: Layer) -> int:
    return conv_flops(x, layer.weight) // (2 if layer.subtracts else 1)


def _forward_flops(x: Tensor, *arguments: Any) -> int:
    return sum(
        _conv_flops(x, layer) if layer.view is None else stem_flops(x, layer.weight)
        for layer in _layers(*arguments[:4])
    )


def _backward_flops(x: Tensor, *arguments: Any) -> int:
    needs_x, *needs = arguments[-1]
    total, needs_input = 0, needs_x
    for layer, own in zip(
        _layers(*arguments[:4]), _spread(needs, arguments[1], False), strict=True
    ):
        if layer.view is None:
            total += (needs_input + own[0]) * _conv_flops(x, layer)
        else:
            total += stem_flops(x, layer.weight, (needs_x, own[0]))
        needs_input = needs_input or any(own)
    return total


count_as(_fused_pass, _forward_flops)
count_as(_fused_pass_backward, _backward_flops)
differentiate(_fused_pass, _backward, _save)
refuse_derivative(_fused_pass_backward)
