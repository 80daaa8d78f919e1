"""norm_conv on the GPU: cuDNN's conv, channels-last, between single passes in Triton.

One pass activates every source into a shared buffer, so nothing is concatenated, and one sums the
output. The backward pass makes the buffer again. Programs own tiles as norm_relu's do.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.ops.norm_relu import triton as norm_relu
from s2f_kernels.ops.norm_relu.op import empty_channels_last
from s2f_kernels.ops.norm_relu.reference import Activated
from s2f_kernels.ops.norm_relu.triton import CHANNELS, PIXELS, ROWS, WARPS, own_tile, tile_counts
from s2f_kernels.ops.statistics import OutputGradient
from s2f_kernels.ops.tiles import (
    DITHER,
    at,
    gradient_arguments,
    launch,
    load,
    load_gradient,
    store_sums,
)


@triton.jit
def sums_kernel(out, strides, parts, channels, height, width):
    b, c, top, x, part = own_tile(channels, height, width)
    mask = (c < channels)[None, :] & (x < width)[:, None]
    values = tl.zeros((PIXELS, CHANNELS), tl.float32)
    squares = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for row in tl.static_range(ROWS):  # unrolled, so that all loads are in flight at once
        value = load(
            out, strides, b, c[None, :], top + row, x[:, None], mask & (top + row < height)
        )
        values += value
        squares += value * value
    store_sums(parts, part, channels, c, tl.sum(values, 0), tl.sum(squares, 0))


@triton.jit
def gradient_kernel(
    grad, grad_strides, out, out_strides, grad_sums, total, total_strides, channels, height, width
):
    b, c, top, x, _ = own_tile(channels, height, width)
    c, x = c[None, :], x[:, None]
    mask = (c < channels) & (x < width)
    for y in range(top, tl.minimum(top + ROWS, height)):
        value = load_gradient(
            grad, grad_strides, out, out_strides, grad_sums, channels, b, c, y, x, mask
        )
        tl.store(at(total, total_strides, b, c, y, x), value, mask)


def _activate(sources: list[Activated], dtype: torch.dtype) -> Tensor:
    first = sources[0].x
    if sources[0].affine is None:
        joined = first if len(sources) == 1 else torch.cat([source.x for source in sources], dim=1)
        return _for_cudnn(joined, dtype)
    batch, channels, height, width = first.shape
    joined = empty_channels_last(first, batch, len(sources) * channels, height, width, dtype=dtype)
    for source, share in zip(sources, joined.split(channels, dim=1), strict=True):
        norm_relu.forward(source, False, share)
    return joined


def _for_cudnn(x: Tensor, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last
    return x.to(dtype, memory_format=layout).contiguous(memory_format=layout)


def forward(
    sources: list[Activated], weight: Tensor, dtype: torch.dtype, sums: Tensor | None
) -> Tensor:
    y = _for_cudnn(F.conv2d(_activate(sources, dtype), _for_cudnn(weight, dtype), padding=1), dtype)
    if sums is not None:
        programs, per_image = tile_counts(y)
        parts = y.new_empty(len(y) * per_image, *sums.shape, dtype=torch.float32)
        launch(sums_kernel, programs, y, y, y.stride(), parts, *y.shape[1:], num_warps=WARPS)
        torch.sum(parts, 0, dtype=torch.float64, out=sums)
    return y


def _total(gradient: OutputGradient) -> Tensor:
    """Times DITHER, if there is anything to add."""
    grad = gradient.grad
    if gradient.grad_sums is None:
        return _for_cudnn(grad, grad.dtype)
    total = empty_channels_last(grad, *grad.shape)
    arguments = *gradient_arguments(gradient), total, total.stride(), *grad.shape[1:]
    launch(gradient_kernel, tile_counts(grad)[0], grad, *arguments, num_warps=WARPS)
    return total


def backward(
    sources: list[Activated],
    weight: Tensor,
    gradient: OutputGradient,
    grad_xs: list[Tensor | None],
    grad_affines: list[Tensor | None],
    grad_weight: Tensor | None,
) -> None:
    dtype, factor = gradient.grad.dtype, 1.0 if gradient.grad_sums is None else 1 / DITHER.value
    geometry = (1, 1), (1, 1), (1, 1), False, (0, 0), 1  # stride, padding, dilation, ..., groups
    wanted = grad_xs[0] is not None, grad_weight is not None, False
    grad_joined, by_weight, _ = torch.ops.aten.convolution_backward(
        _total(gradient),
        _activate(sources, dtype),
        _for_cudnn(weight, dtype),
        None,
        *geometry,
        wanted,
    )
    if grad_weight is not None:
        grad_weight.copy_(by_weight).mul_(factor)
    for i, (source, grad_x) in enumerate(zip(sources, grad_xs, strict=True)):
        if grad_x is None:
            continue
        share, grad_affine = grad_joined.chunk(len(sources), dim=1)[i], grad_affines[i]
        if grad_affine is None:
            torch.mul(share, factor, out=grad_x)
        else:
            norm_relu.backward(source, False, share, grad_x, grad_affine, factor)
