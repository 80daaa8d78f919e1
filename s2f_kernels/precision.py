"""Whether float32 products may be rounded to TF32, the 10-bit format of tensor cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_thread = threading.local()


def allows_tf32() -> bool:
    """Our convs follow the setting for cuDNN's, since those are what they replace."""
    return not getattr(_thread, "exact", False) and _torch_allows_tf32()


def overrules_torch() -> bool:
    """Whether torch's convs would use TF32 where ours may not."""
    return _torch_allows_tf32() and not allows_tf32()


def _torch_allows_tf32() -> bool:
    backends: Any = torch.backends
    return bool(backends.cudnn.conv.fp32_precision == "tf32")


def rounds_convs(device: torch.device) -> bool:
    """Whether torch's settings let its own float32 convs round their operands there."""
    backends: Any = torch.backends
    return _rounds(backends.cudnn.conv if device.type == "cuda" else backends.mkldnn.conv)


def rounds_matrix_products(device: torch.device) -> bool:
    backends: Any = torch.backends
    return _rounds(backends.cuda.matmul if device.type == "cuda" else backends.mkldnn.matmul)


def _rounds(setting: Any) -> bool:
    return setting.fp32_precision in ("tf32", "bf16")


@contextmanager
def exact_kernels() -> Iterator[None]:
    """Keeps TF32 out of our kernels, on this thread alone. torch's own are not affected."""
    before, _thread.exact = getattr(_thread, "exact", False), True
    try:
        yield
    finally:
        _thread.exact = before


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keeps TF32 out of torch's operators too. That changes settings of the whole process."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for setting in (
            backends.cudnn.conv,
            backends.cuda.matmul,
            backends.mkldnn.conv,
            backends.mkldnn.matmul,
        ):
            stack.callback(_restore, setting, setting.fp32_precision)
            setting.fp32_precision = "ieee"
        yield


def _restore(setting: Any, precision: str) -> None:
    setting.fp32_precision = "none"  # what we read may have been inherited: let it inherit again
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision
