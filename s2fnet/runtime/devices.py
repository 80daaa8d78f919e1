"""Where a job computes: the device, its random generators, and the threads of a forked child."""

import functools
import os
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from s2fnet.runtime.errors import InputError, require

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


@contextmanager
def seeded(*entropy: int, device: torch.device = CPU) -> Iterator[None]:
    """torch's, NumPy's and Python's generators follow `entropy` inside, and are then as before."""
    seed = np.random.SeedSequence(entropy).generate_state(1).item()
    on_gpu, before = device.type == "cuda", (random.getstate(), np.random.get_state())
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])


@functools.cache
def protect_forked_children() -> None:
    """Gives torch one thread in the children of this process, as DataLoader does for its own.

    Call it before work that starts torch's OpenMP threads. A fork does not copy them, and the child
    would wait for them for ever.
    """
    os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
