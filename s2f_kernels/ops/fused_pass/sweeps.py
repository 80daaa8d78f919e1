"""The fused pass, forward and backward, as the steps that it takes on any device.

A conv writes its raw output and that output's moments. One small step turns those into an affine,
which stands for the conv's bias, BatchNorm and LFA's gain, and the next conv applies it as it
loads. Going back, a conv sums what that affine's gradient needs, one small step turns the sums into
terms, and the conv before it adds those as it loads.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from s2f_kernels._torch import process_group
from s2f_kernels.ops.batch_norm.op import batch_norm, batch_norm_backward, frozen_batch_norm
from s2f_kernels.ops.fused_pass.layers import LOADED, PARAMETERS, POOLED, Layer, Plan, Record
from s2f_kernels.ops.gate.op import gate, gate_backward
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.norm_conv.op import norm_conv, norm_conv_backward, norm_conv_pooled
from s2f_kernels.ops.norm_relu.op import norm_relu, norm_relu_backward, norm_relu_planar
from s2f_kernels.ops.operands import SCALE, Activated, OutputGradient
from s2f_kernels.ops.spectral_energy.op import activated_energy, activated_energy_backward
from s2f_kernels.ops.srm_conv.op import stem, stem_backward

Gradients = list[Tensor | None]


def forward(plan: Plan, x: Tensor, keep: bool) -> tuple[Tensor, list[Record]]:
    """The last layer's output, and with `keep` the records for `backward`."""
    norms = [layer.norm for layer in plan.layers if layer.frozen]
    frozen = iter(frozen_batch_norm(norms) if norms else ())
    sources, records = [Activated(x)] if x.ndim == 4 else [], []
    for layer in plan.layers:
        weight, bounds, written = layer.weight, (layer.low, layer.high), None
        planar = plan.planar and layer is plan.layers[-1]
        if layer.view is not None:
            pixels = x[:, layer.view], plan.mean, plan.std
            y, moments = stem(*pixels, weight, None, plan.dtype, not layer.frozen, True)
        elif layer.frozen and layer.ending == POOLED and not (keep or planar):
            after = next(frozen), *bounds
            sources = [Activated(norm_conv_pooled(sources, weight, plan.dtype, after))]
            continue
        else:
            y, moments = norm_conv(sources, weight, plan.dtype, not layer.frozen)
            sources = []
        affine = next(frozen) if moments is None else _batch_affine(layer, moments)
        lfa = _gated(layer, Activated(y, affine, *bounds))
        output = Activated(y, lfa[0] if lfa else affine, *bounds)
        if layer.ending != LOADED:
            written = (norm_relu_planar if planar else norm_relu)(output, layer.ending == POOLED)
            output = Activated(written)
        if keep:
            record = Record(y, written, affine, weight, *lfa)
            records.append(record._replace(moments=moments) if layer.mixes else record)
            del record
        sources.append(output)
        del y, output, written  # without records, each is freed as soon as the next conv is done
    if keep:
        records[-1] = records[-1]._replace(written=None)
    return sources[0].x, records


def summed_over_ranks(local: Tensor, group: str) -> Tensor:
    dist.all_reduce(local, group=process_group(group))
    return local


def _batch_affine(layer: Layer, moments: Tensor) -> Tensor:
    if layer.group:
        # A BatchNorm on its own counts the conv's bias in.
        moments, bias = moments.sum(2, keepdim=True), layer.norm.conv_bias if layer.mixes else None
        _shift(moments, bias, 1)
        _shift(summed_over_ranks(moments, layer.group), bias, -1)
    return batch_norm(layer.norm, moments)


def _shift(moments: Tensor, bias: Tensor | None, sign: int) -> None:
    """Turns the moments of y into those of y + sign·bias."""
    if bias is not None:
        bias, (count, total, squares) = bias.detach(), moments[..., 0]
        squares.addcmul_(total, bias, value=sign)
        total.addcmul_(count, bias, value=sign)
        squares.addcmul_(total, bias, value=sign)


def _gated(layer: Layer, source: Activated) -> tuple[Tensor, ...]:
    if (lfa := layer.gate) is None:
        return ()
    assert source.affine is not None
    mask = lfa.mask.float().contiguous()
    bin_weights = mask if layer.squashed else mask.sigmoid()
    energy = activated_energy(source, bin_weights)
    return gate(lfa, source.affine, energy), energy, bin_weights, lfa.weight


def backward(
    plan: Plan, x: Tensor, records: list[Record], grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    """The gradients of x and of each layer's parameters, as far as `needs` asks for them.

    `records` is emptied on the way, which frees each layer's memory.
    """
    layers, first_needed = plan.layers, needs.index(True)
    gradients: Gradients = [None] * len(needs)
    arriving: list[tuple[Tensor | None, Tensor | None]] = [(grad, None)]
    for index in reversed(range(len(layers))):
        layer, start = layers[index], 1 + index * PARAMETERS
        if first_needed >= start + PARAMETERS:
            break
        own = needs[start : start + PARAMETERS]
        weight, is_stem = records[-1].weight, layer.view is not None
        needs_input = needs[0] if is_stem else first_needed < start
        gradient, gradients[start + 1 : start + PARAMETERS] = _to_raw_output(
            layer, records, arriving, needs_input or any(own[:4]), own[4]
        )
        if gradient is None or not (needs_input or own[0]):
            continue
        if is_stem:
            pixels = x[:, layer.view], plan.mean, plan.std
            by_view, gradients[start] = stem_backward(*pixels, weight, gradient, needs[0], own[0])
            if by_view is not None:
                gradients[0] = grad_x = (
                    torch.zeros_like(x) if gradients[0] is None else gradients[0]
                )
                grad_x[:, layer.view] += by_view
        else:
            arriving, gradients[start] = norm_conv_backward(
                _sources(layers[:index], records, x), weight, gradient, needs_input, own[0]
            )
            if index == 0:
                gradients[0] = arriving[0][0]
        del gradient
    return [value if needed else None for value, needed in zip(gradients, needs, strict=True)]


def _sources(before: Sequence[Layer], records: list[Record], x: Tensor) -> list[Activated]:
    if not before:
        return [Activated(x)]
    if before[-1].ending != LOADED:
        return [Activated(records[-1].written)]
    if before[-1].view is None:
        return [records[-1].output(before[-1])]
    return [record.output(layer) for record, layer in zip(records, before, strict=True)]


def _to_raw_output(
    layer: Layer,
    records: list[Record],
    arriving: list[tuple[Tensor | None, Tensor | None]],
    needs_y: bool,
    needs_mask: bool,
) -> tuple[OutputGradient | None, Gradients]:
    """Back through all that follows a conv, with the gradients of all but the conv's weight."""
    record, (grad, sums) = records.pop()._replace(written=None), arriving.pop()
    assert grad is not None
    pool, grad_mask, grad_gate = layer.ending == POOLED, None, None
    # Summing first lets the second pass add the terms itself. y is then freed before the conv's
    # backward pass, which is where a step's memory would peak.
    in_two_passes = layer.ending != LOADED and not layer.frozen and layer.gate is None
    if layer.ending != LOADED:
        by_y, sums = norm_relu_backward(
            record.output(layer), pool, grad, None, not in_two_passes, True
        )
        grad = grad if by_y is None else by_y
    assert sums is not None
    all_sums = [sums]
    if layer.gate is not None:
        lfa = Gate(record.bin_weights, record.gate_weight, layer.gate.variant)
        sums, grad_energy, grad_gate = gate_backward(lfa, record.affine, record.energy, sums)
        if needs_y or needs_mask:
            more, grad_mask = activated_energy_backward(
                record.normalised(layer),
                lfa.mask,
                grad_energy,
                grad if needs_y else None,
                needs_mask,
            )
            all_sums = [sums] if more is None else [sums, more]
            if grad_mask is not None and not layer.squashed:
                grad_mask = torch.ops.aten.sigmoid_backward.default(grad_mask, lfa.mask)
    if not needs_y:
        return None, [None, None, None, grad_mask, grad_gate]
    shared = None
    if layer.group:
        local = torch.stack([sums.sum((0, 3), dtype=torch.float64) for sums in all_sums]).sum(0)
        shared = summed_over_ranks(local.clone() if layer.mixes else local, layer.group)
    dtype = (record.weight if layer.norm.weight is None else layer.norm.weight).dtype
    terms, *of_norm = batch_norm_backward(record.affine, all_sums, shared, layer.frozen, dtype)
    if layer.mixes:  # the conv's bias has a zero gradient only in the sum over all processes
        assert terms is not None
        through_terms = (terms * record.moments[:2].sum(2)).sum(0)
        of_norm[0] = (local[1] * record.affine[0, SCALE] + through_terms).to(dtype)
    if in_two_passes:
        grad, terms = (
            norm_relu_backward(record.output(layer), pool, grad, terms, True, False)[0],
            None,
        )
        assert grad is not None
    gradient = OutputGradient(grad, None if terms is None else record.y, terms)
    return gradient, [*of_norm, grad_mask, grad_gate]
