"""Where our own conv is too narrow or slower: cuDNN's, channels-last, between passes in Triton.

A program owns a tile of rows, pixels and channels, as in norm_relu/triton.py.

    y = conv3×3(the sources, each as clamp(x·scale + shift, low, high), joined along the channels)

One kernel then sums y and y² for the next BatchNorm. Backward, another writes
grad + constant + slope·y, the gradient with BatchNorm's share, for cuDNN to read.

It saves passes over memory: every source is activated straight into one shared buffer, so nothing
is concatenated. The backward pass makes that buffer again, so it is not kept.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels._torch import convolution
from s2f_kernels.ops.norm_relu import triton as norm_relu
from s2f_kernels.ops.norm_relu.triton import TILE, own_tile, tile_counts
from s2f_kernels.ops.operands import Activated, OutputGradient, empty_channels_last
from s2f_kernels.ops.tiles import (
    DITHER,
    add_to_moments,
    at,
    empty_moments,
    gradient_arguments,
    launch,
    load,
    load_gradient,
    moments_along,
    store_parts,
)
from s2f_kernels.precision import allows_tf32, overrules_torch

_GEOMETRY = (1, 1), (1, 1), (1, 1), False, (0, 0), 1  # stride, padding, dilation, ..., groups


@triton.jit
def conv_moments_kernel(
    out, strides, moments, all_parts, channels, height, width, TILE: tl.constexpr
):
    b, c, top, end, x, part, parts = own_tile(channels, height, width, TILE)
    mean = tl.full((TILE[1], TILE[2]), 0, tl.float32)
    squares = tl.full((TILE[1], TILE[2]), 0, tl.float32)
    for y in range(top, end):
        value = load(out, strides, b, c, y, x, (c < channels) & (x < width))
        mean, squares = add_to_moments(mean, squares, value, y - top + 1)
    rows = moments_along(0, mean, squares, (end - top) * (x < width))
    store_parts(moments, rows, c, channels, b * parts + part, all_parts)


@triton.jit
def conv_gradient_kernel(
    grad, grad_strides, out, out_strides, terms, total, total_strides, channels, height, width,
    TILE: tl.constexpr,
):  # fmt: skip
    b, c, top, end, x, _, _ = own_tile(channels, height, width, TILE)
    mask = (c < channels) & (x < width)
    for y in range(top, end):
        value = load_gradient(
            grad, grad_strides, out, out_strides, terms, channels, b, c, y, x, mask
        )
        tl.store(at(total, total_strides, b, c, y, x), value, mask)


def _activate(sources: list[Activated], dtype: torch.dtype) -> Tensor:
    first = sources[0].x
    if len(sources) == 1 and sources[0].affine is None:
        return _for_cudnn(first, dtype)
    batch, channels, height, width = first.shape
    joined = empty_channels_last(first, batch, len(sources) * channels, height, width, dtype=dtype)
    for source, share in zip(sources, joined.split(channels, dim=1), strict=True):
        norm_relu.forward(source, False, share)
    return joined


def _for_cudnn(x: Tensor, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last
    return x.to(dtype, memory_format=layout).contiguous(memory_format=layout)


def forward(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, with_moments: bool
) -> tuple[Tensor, Tensor | None]:
    cudnn = torch.backends.cudnn
    settings = cudnn.benchmark, True, cudnn.enabled, allows_tf32()
    # Unlike conv2d, this is told for one call to be deterministic, and whether to use TF32.
    y = convolution(
        _activate(sources, dtype), _for_cudnn(weight, dtype), None, *_GEOMETRY, *settings
    )
    y = _for_cudnn(y, dtype)
    if not with_moments:
        return y, None
    programs, per_image = tile_counts(y)
    moments = empty_moments(y, len(y) * per_image)
    arguments = y, y.stride(), moments, len(y) * per_image, *y.shape[1:]
    launch(conv_moments_kernel, programs, y, *arguments, **TILE)
    return y, moments


def _whole(gradient: OutputGradient) -> tuple[Tensor, float]:
    """The gradient, and the factor that its results still need."""
    grad = gradient.grad
    if gradient.terms is None:
        return _for_cudnn(grad, grad.dtype), 1.0
    total = empty_channels_last(grad, *grad.shape)
    arguments = *gradient_arguments(gradient), total, total.stride(), *grad.shape[1:]
    launch(conv_gradient_kernel, tile_counts(grad)[0], grad, *arguments, **TILE)
    return total, 1 / DITHER.value


@contextmanager
def _repeatable() -> Iterator[None]:
    """As our own conv is. The switch is the process's, but it can only slow other threads down."""
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before


def backward(
    sources: list[Activated],
    weight: Tensor,
    gradient: OutputGradient,
    needs_sources: bool,
    grad_weight: Tensor | None,
) -> list[tuple[Tensor | None, Tensor | None]]:
    grad, factor = _whole(gradient)
    operands = [grad, _activate(sources, grad.dtype), _for_cudnn(weight, grad.dtype)]
    if grad.dtype == torch.float32 and overrules_torch():  # this call cannot be told to avoid TF32
        operands = [operand.double() for operand in operands]
    wanted = needs_sources, grad_weight is not None, False
    with _repeatable():
        grad_joined, by_weight, _ = torch.ops.aten.convolution_backward(
            *operands, None, *_GEOMETRY, wanted
        )
    if grad_weight is not None:
        grad_weight.copy_(by_weight).mul_(factor)
    if not needs_sources:
        return [(None, None)] * len(sources)
    results: list[tuple[Tensor | None, Tensor | None]] = []
    for source, share in zip(sources, grad_joined.chunk(len(sources), dim=1), strict=True):
        grad_x, with_sums = torch.empty_like(source.x), source.affine is not None
        sums = norm_relu.backward(source, False, share, None, grad_x, with_sums, factor)
        results.append((grad_x, sums))
    return results
