"""BatchNorm's statistics on the GPU. A program owns one channel, and adds up its parts in float64.

From the count n, Σy and Σy² that the conv before it left (operands.py describes the tensors):

    mean = Σy / n      variance = Σy² / n − mean²      inverse = 1 / √(variance + eps)
    scale = weight · inverse      shift = bias − mean · scale

Backward, with p the gradient of y·scale + shift, the gradient of y gains constant + slope·y:

    slope = −scale · inverse² · Σp(y − mean) / n      constant = −scale · Σp / n − slope · mean

It is fast because it reads no image: the kernels on either side make the sums and apply the
results as they load. Layers that use their running statistics all share one launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.tiles import launch, padded

_PARTS_PER_STEP = 512  # about what a layer of the paper's model has, so the loop is short


@triton.jit
def _value(vector, c, mask, default):
    if vector is None:
        return tl.cast(default, tl.float64)
    else:
        return tl.load(vector + c, mask, other=1).to(tl.float32).to(tl.float64)


@triton.jit
def _store(vector, value, mask):
    tl.store(vector, value.to(tl.float32), mask)


@triton.jit
def _store_affine(affine, c, channels, weight, bias, eps, centre, variance, count):
    mask = c < channels
    inverse = 1 / tl.sqrt(variance + eps)
    # The shift cancels centre·scale, so it must be made from the scale as that is stored.
    scale = (inverse * _value(weight, c, mask, 1.0)).to(tl.float32).to(tl.float64)
    rows = scale, _value(bias, c, mask, 0.0) - centre * scale, centre, inverse, count
    for row in tl.static_range(5):
        _store(affine + row * channels + c, rows[row], mask)


@triton.jit
def _track(running, value, share, count):
    old = tl.load(running).to(tl.float32).to(tl.float64)
    tl.debug_barrier()  # every thread reads it, and one writes
    _store(running, old + (value - old) * share, count > 0)


@triton.jit(do_not_specialize=["parts", "channels"])
def batch_norm_kernel(
    conv_bias, weight, bias, running_mean, running_var, batches, eps, momentum, steps, moments,
    affine, channels, parts, PARTS: tl.constexpr,
):  # fmt: skip
    """Without a momentum, `batches` counts this batch already."""
    c = tl.program_id(0)
    zeros = tl.zeros((PARTS,), tl.float64)
    counts, totals, all_squares = zeros, zeros, zeros
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)
        row, next_row = moments + c.to(tl.int64) * parts + part, channels.to(tl.int64) * parts
        counts += tl.load(row, part < parts, other=0)
        totals += tl.load(row + next_row, part < parts, other=0)
        all_squares += tl.load(row + 2 * next_row, part < parts, other=0)
    count = tl.sum(counts)
    mean = tl.sum(totals) / tl.maximum(count, 1.0)
    variance = tl.sum(all_squares) / tl.maximum(count, 1.0) - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)
    _store_affine(affine, c, channels, weight, bias, eps, mean, variance, count)
    if running_mean is not None:
        if momentum is None:
            share = 1 / tl.load(batches).to(tl.float64)
        else:
            share = momentum
            tl.atomic_add(batches, 1, c == 0)
        biased = mean + _value(conv_bias, c, c < channels, 0.0)
        _track(running_mean + c * steps[0], biased, share, count)
        _track(running_var + c * steps[1], variance * count / (count - 1), share, count)


@triton.jit
def frozen_batch_norm_kernel(
    conv_biases, weights, biases, means, variances, epsilons, affines, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A program owns one layer."""
    c = tl.arange(0, BLOCK)
    for i in tl.static_range(len(affines)):
        if tl.program_id(0) == i:
            mask = c < CHANNELS[i]
            centre = _value(means[i], c, mask, 0.0) - _value(conv_biases[i], c, mask, 0.0)
            _store_affine(
                affines[i], c, CHANNELS[i], weights[i], biases[i], epsilons[i],
                centre, _value(variances[i], c, mask, 1.0), tl.zeros_like(centre),
            )  # fmt: skip


@triton.jit
def _add_parts(sums, c, channels, batch, parts, PARTS: tl.constexpr):
    by_scale, by_shift = tl.zeros((PARTS,), tl.float64), tl.zeros((PARTS,), tl.float64)
    for start in range(0, batch * parts, PARTS):
        index = start + tl.arange(0, PARTS)
        b, mask = (index // parts).to(tl.int64), index < batch * parts
        row = sums + (b * 2 * channels + c) * parts + index % parts
        by_scale += tl.load(row, mask, other=0).to(tl.float64)
        by_shift += tl.load(row + channels * parts, mask, other=0).to(tl.float64)
    return tl.sum(by_scale), tl.sum(by_shift)


@triton.jit(do_not_specialize=["channels", "batch", "parts", "more_parts"])
def batch_norm_backward_kernel(
    affine, sums, more_sums, shared, terms, grad_conv_bias, grad_weight, grad_bias, channels, batch,
    parts, more_parts, PARTS: tl.constexpr,
):  # fmt: skip
    c = tl.program_id(0)
    by_scale, by_shift = _add_parts(sums, c, channels, batch, parts, PARTS)
    if more_sums is not None:
        more = _add_parts(more_sums, c, channels, batch, more_parts, PARTS)
        by_scale, by_shift = by_scale + more[0], by_shift + more[1]
    mask = c < channels
    scale, centre = _value(affine, c, mask, 0.0), _value(affine + 2 * channels, c, mask, 0.0)
    inverse = _value(affine + 3 * channels, c, mask, 0.0)
    _store(grad_weight + c, by_scale * inverse, mask)
    _store(grad_bias + c, by_shift, mask)
    _store(grad_conv_bias + c, by_shift * (scale if terms is None else 0.0), mask)
    if terms is not None:
        if shared is not None:
            by_scale, by_shift = tl.load(shared + c), tl.load(shared + channels + c)
        per_value = -scale / tl.maximum(_value(affine + 4 * channels, c, mask, 0.0), 1.0)
        slope = (by_scale * per_value * inverse * inverse).to(tl.float32).to(tl.float64)
        _store(terms + c, by_shift * per_value - slope * centre, mask)
        _store(terms + channels + c, slope, mask)


def forward(norm: Norm, moments: Tensor, affine: Tensor) -> None:
    steps = None
    if norm.running_mean is not None and norm.running_var is not None and norm.batches is not None:
        steps = norm.running_mean.stride(0), norm.running_var.stride(0)
        if norm.momentum is None:  # all programs read it, so none may write it
            norm.batches.add_(1)
    _, channels, parts = moments.shape
    sizes = channels, parts, _PARTS_PER_STEP
    launch(batch_norm_kernel, channels, affine, *norm, steps, moments, affine, *sizes)


def frozen(norms: list[Norm], affines: list[Tensor]) -> None:
    *parameters, means, variances, _, epsilons, _ = zip(*norms, strict=True)
    statistics = (tuple(t.contiguous() for t in tensors) for tensors in (means, variances))
    channels = tuple(affine.shape[2] for affine in affines)
    arguments = *parameters, *statistics, epsilons, tuple(affines), channels, padded(max(channels))
    launch(frozen_batch_norm_kernel, len(norms), affines[0], *arguments)


def backward(
    affine: Tensor,
    grad_sums: list[Tensor],
    shared: Tensor | None,
    terms: Tensor | None,
    *gradients: Tensor,
) -> None:
    sums, more = grad_sums[0], grad_sums[1] if len(grad_sums) > 1 else None
    batch, _, channels, parts = sums.shape
    sizes = channels, batch, parts, 0 if more is None else more.shape[3], _PARTS_PER_STEP
    launch(
        batch_norm_backward_kernel,
        channels,
        affine,
        affine,
        sums,
        more,
        shared,
        terms,
        *gradients,
        *sizes,
    )
