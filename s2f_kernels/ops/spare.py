"""Memory for the fused pass's large tensors on the CPU, kept from one call to the next.

glibc hands a large block back to the system when it is freed, and the system zeroes every page of
the next one. That would cost inference a quarter of its time.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from s2f_kernels._torch import count_dispatch_modes

MOST_BYTES = 2**30  # unused at any time: a training step of 16 images at 256² fits
_LEAST_BYTES = 2**20  # smaller blocks come from glibc's heap
_LIBC = ctypes.CDLL(None)

# By id, oldest first. A block may come back from any thread, or from the collector in the middle of
# a call, so there is no lock: whoever pops a block has it.
_unused: dict[int, Tensor] = {}


def release_memory() -> None:
    """Frees what the CPU kernels keep between calls, at most 1 GiB, and returns it to the system.

    glibc puts blocks of up to 32 MiB on its heap, and would keep their pages once they are free.
    """
    _unused.clear()
    _LIBC.malloc_trim(0)


def _before_fork() -> None:
    if _unused:  # or each page would be copied when it is next written
        release_memory()


os.register_at_fork(before=_before_fork)


def empty(like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On `like`'s device. The first stride is the longest. The tensor cannot be resized."""
    size = shape[0] * strides[0] * dtype.itemsize
    if not like.is_cpu or not _is_real(like) or size < _LEAST_BYTES:
        return like.new_empty_strided(shape, strides, dtype=dtype)
    block = _take(size)
    lease = block.numpy()  # lives as long as any tensor that shares the memory
    weakref.finalize(lease, _keep, block).atexit = False
    storage = torch.from_numpy(lease).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)


def _is_real(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not count_dispatch_modes()


def _take(size: int) -> Tensor:
    for key, block in reversed(_unused.copy().items()):  # the newest may still be in the cache
        if block.nbytes == size and _unused.pop(key, None) is not None:
            return block
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _keep(block: Tensor) -> None:
    if block.nbytes > MOST_BYTES:
        return
    _unused[id(block)] = block
    room = MOST_BYTES
    for key, kept in reversed(_unused.copy().items()):
        if (room := room - kept.nbytes) < 0:
            _unused.pop(key, None)
