"""Where a job runs."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import require

CPU = torch.device("cpu")


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """By default the GPU if there is one, and under torchrun this process's own."""
    text = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    kind, colon, number = text.partition(":")
    known = kind in ("cpu", "cuda") and (not colon or number.isdecimal())
    require(known, "device", "cpu, cuda or cuda:N", text)
    if kind == "cpu":
        return CPU
    index, count = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device cuda:{index} is not available: torch sees {count} GPU(s)")
    return torch.device("cuda", index)


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Pinned memory and NCCL open a context on the current GPU, which by default is the first."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
