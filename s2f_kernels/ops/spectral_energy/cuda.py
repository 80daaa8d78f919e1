"""Compiles csrc/cuda/spectral_energy.cu through CuPy at first use, and launches it."""

import functools
import re
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
from torch import Tensor

from s2f_kernels import native
from s2f_kernels.ops.operands import Activated
from s2f_kernels.ops.samples import Sampler
from s2f_kernels.ops.spectral_energy import op
from s2f_kernels.ops.spectral_energy.cuda_layout import Layout, layouts
from s2f_kernels.ops.tuning import Trial, Work, chosen

CUFFT = "cuFFT"
OPTIONS = ("-std=c++17",)
_ELEMENTS = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}


def source() -> str:
    """One text, headers included, so that CuPy's cache key covers all of it."""
    names = ("fft.h", "elements.h", "spectral_energy.cu")
    text = "".join((native.folder() / name).read_text() for name in names)
    return re.sub(r"^#(include|pragma once).*", "", text, flags=re.MULTILINE)


@functools.cache
def _limits(device: int) -> tuple[int, int]:
    attributes = cupy.cuda.Device(device).attributes
    return attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"]


@functools.cache
def _kernel(name: str, shape: Layout, dtype: torch.dtype, device: int) -> Any:
    """Call this with `device` current: the opt-in to large shared memory is per device."""
    expression = f"{name}<{_ELEMENTS[dtype]}, {shape}>"
    module = cupy.RawModule(code=source(), options=OPTIONS, name_expressions=[expression])
    kernel = module.get_function(expression)
    kernel.max_dynamic_shared_size_bytes = shape.shared_bytes
    return kernel


def _address(tensor: Tensor | None) -> np.uint64:
    return np.uint64(0 if tensor is None else tensor.data_ptr())


class Launchers(NamedTuple):
    """The functions of cpu.py, for one layout."""

    shape: Layout

    def __str__(self) -> str:
        return f"{self.shape.blocks_per_processor} × {self.shape.threads} threads"

    def _resident_blocks(self, x: Tensor) -> int:
        return _limits(x.get_device())[0] * self.shape.blocks_per_processor

    def splits(self, x: Tensor, groups: int) -> int:
        """Into how many jobs each group's planes are cut, so that all jobs run at once."""
        return max(1, min(self._resident_blocks(x) // groups, x.shape[0] * x.shape[1] // groups))

    def _launch(
        self, name: str, x: Tensor, affine: Tensor | None, weights: Tensor, *rest: Tensor | None
    ) -> None:
        x = x.contiguous()
        if x.data_ptr() % (2 * x.element_size()):  # pixels are loaded in pairs
            x = x.clone()
        (batch, channels), shape = x.shape[:2], self.shape
        groups, per_group = len(weights), self.splits(x, len(weights))
        blocks = min(groups * per_group, self._resident_blocks(x))
        # Per block, not per input: torch's allocator keeps it safe on this stream.
        scratch = weights.new_empty(blocks, shape.scratch_floats)
        pointers = [_address(tensor) for tensor in (x, affine, weights, scratch, *rest)]
        counts = [np.int64(count) for count in (batch, channels, groups, per_group)]
        stream, arguments = torch.cuda.current_stream(x.device), (*pointers, *counts)
        with cupy.cuda.Device(x.get_device()), cupy.cuda.Stream.from_external(stream):
            kernel = _kernel(name, shape, x.dtype, x.get_device())
            kernel((blocks,), (shape.threads,), arguments, shared_mem=shape.shared_bytes)

    def forward(self, x: Tensor, affine: Tensor | None, weights: Tensor, energy: Tensor) -> None:
        self._launch("energy_forward", x, affine, weights, energy)

    def backward(
        self,
        x: Tensor,
        affine: Tensor | None,
        weights: Tensor,
        grad: Tensor,
        grad_x: Tensor | None,
        *sums: Tensor | None,
    ) -> None:
        planes = None if grad_x is None else grad_x.contiguous()
        self._launch("energy_backward", x, affine, weights, grad.contiguous(), planes, *sums)
        if grad_x is not None and planes is not None and planes is not grad_x:
            grad_x.copy_(planes)


def candidates(x: Tensor) -> list[Launchers | str]:
    return [*map(Launchers, layouts(x.shape[2], x.shape[3], _limits(x.get_device())[1])), CUFFT]


def choose(source: Activated, weights: Tensor, *needs: bool) -> Launchers | None:
    """None where cuFFT is faster. Backward, it `needs` the gradient of x, and of the weights."""
    x = source.x

    def call(like: Sampler) -> Any:
        own, bins = like.source(source), like.values(weights).sigmoid()
        if not needs:
            return partial(op.activated_energy, own, bins)
        grad = like.values(weights.new_empty(own.x.shape[:2]))
        grad_x = like.image(x) / 256 if needs[0] else None
        return partial(op.activated_energy_backward, own, bins, grad, grad_x, needs[1])

    sizes = ("height", x.shape[2]), ("width", x.shape[3])
    traits = ("activated", source.affine is not None), *zip(("dx", "dw"), needs, strict=False)
    work = Work("FFT backward" if needs else "FFT", x.dtype, "", sizes, traits)
    found = chosen(work, x, lambda: Trial(candidates(x), call))
    return found if isinstance(found, Launchers) else None
