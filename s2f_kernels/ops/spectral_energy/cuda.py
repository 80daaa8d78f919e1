"""Compiles csrc/cuda/spectral_energy.cu through CuPy at first use, and launches it."""

import functools
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
from torch import Tensor

from s2f_kernels import native

OPTIONS = ("-std=c++17",)
_ELEMENTS = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
_STATIC_SHARED = 8 * 1024  # twiddles and partial sums; the kernel asserts that they fit


class Shape(NamedTuple):
    threads: int
    shared: int  # bytes of dynamic shared memory that would hold the whole half spectrum too
    blocks_per_processor: int


SHAPES = {
    64: Shape(256, 36 * 1024, 2),
    128: Shape(512, 137 * 1024, 1),
    256: Shape(512, 325 * 1024, 1),
    512: Shape(256, 1093 * 1024, 1),
}


def source() -> str:
    """One text, header included, so that CuPy's cache key covers all of it."""
    folder = native.folder()
    header = (folder / "fft.h").read_text().replace("#pragma once", "")
    return (folder / "spectral_energy.cu").read_text().replace('#include "../fft.h"', header)


def instantiation(name: str, size: int, dtype: torch.dtype, shared_limit: int) -> tuple[str, int]:
    """The kernel's C++ name on a card that allows a block this much, and its dynamic bytes."""
    shared = min(SHAPES[size].shared, shared_limit - _STATIC_SHARED)
    return f"{name}<{_ELEMENTS[dtype]}, {size}, {SHAPES[size].threads}, {shared}>", shared


@functools.cache
def _limits(device: int) -> tuple[int, int]:
    attributes = cupy.cuda.Device(device).attributes
    return attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"]


@functools.cache
def _kernel(name: str, size: int, dtype: torch.dtype, device: int) -> tuple[Any, int]:
    """Call this with `device` current: the opt-in to large shared memory is per device."""
    expression, shared = instantiation(name, size, dtype, _limits(device)[1])
    module = cupy.RawModule(code=source(), options=OPTIONS, name_expressions=[expression])
    kernel = module.get_function(expression)
    kernel.max_dynamic_shared_size_bytes = shared
    return kernel, shared


def _resident_blocks(x: Tensor) -> int:
    return _limits(x.get_device())[0] * SHAPES[x.shape[2]].blocks_per_processor


def splits(x: Tensor, groups: int) -> int:
    """Into how many jobs each group's planes are cut, so that all jobs run at once."""
    return max(1, min(_resident_blocks(x) // groups, x.shape[0] * x.shape[1] // groups))


def _address(tensor: Tensor | None) -> np.uint64:
    return np.uint64(0 if tensor is None else tensor.data_ptr())


def _launch(
    name: str, x: Tensor, affine: Tensor | None, weights: Tensor, *rest: Tensor | None
) -> None:
    x = x.contiguous()
    if x.data_ptr() % (2 * x.element_size()):  # pixels are loaded in pairs
        x = x.clone()
    batch, channels, size, _ = x.shape
    groups, per_group = len(weights), splits(x, len(weights))
    blocks = min(groups * per_group, _resident_blocks(x))
    # A plane per block, not per input: torch's allocator keeps it safe on this stream.
    scratch = weights.new_empty(blocks, size, size)
    pointers = [_address(tensor) for tensor in (x, affine, weights, scratch, *rest)]
    counts = [np.int64(count) for count in (batch, channels, groups, per_group)]
    stream = torch.cuda.current_stream(x.device)
    with cupy.cuda.Device(x.get_device()), cupy.cuda.Stream.from_external(stream):
        kernel, shared = _kernel(name, size, x.dtype, x.get_device())
        kernel((blocks,), (SHAPES[size].threads,), (*pointers, *counts), shared_mem=shared)


def forward(x: Tensor, affine: Tensor | None, weights: Tensor, energy: Tensor) -> None:
    _launch("energy_forward", x, affine, weights, energy)


def backward(
    x: Tensor,
    affine: Tensor | None,
    weights: Tensor,
    grad: Tensor,
    grad_x: Tensor | None,
    grad_sums: Tensor | None,
    weight_parts: Tensor | None,
) -> None:
    planes = None if grad_x is None else grad_x.contiguous()
    _launch(
        "energy_backward", x, affine, weights, grad.contiguous(), planes, grad_sums, weight_parts
    )
    if grad_x is not None and planes is not None and planes is not grad_x:
        grad_x.copy_(planes)
