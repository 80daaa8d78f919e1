"""Full float32 arithmetic, whatever torch's settings allow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """torch lets cuDNN use TF32 by default, which moves logits. oneDNN can be told to as well."""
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
