"""Where a job runs, and at what precision."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

from s2f_kernels.precision import without_tf32
from s2fnet.settings import Precision, require, require_choice

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """By default the GPU if there is one, and under torchrun this process's own."""
    text = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    kind, colon, number = text.partition(":")
    known = kind in ("cpu", "cuda") and (not colon or number.isdecimal())
    require(known, "device", "cpu, cuda or cuda:N", text)
    if kind == "cpu":
        return torch.device("cpu")
    index, count = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"device cuda:{index} is not available: torch sees {count} GPU(s)")
    return torch.device("cuda", index)


def float32_mode(precision: Precision) -> AbstractContextManager[None]:
    """For forward and backward passes. All but "fp32" leave torch's own default: TF32 in convs."""
    require_choice("precision", precision, Precision)
    return without_tf32() if precision == "fp32" else nullcontext()


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """For forward passes."""
    return torch.autocast(device.type, _HALVES.get(precision), enabled=precision in _HALVES)
