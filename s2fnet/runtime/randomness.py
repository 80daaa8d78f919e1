"""Seeding the generators that a user's transform or module may draw from, and only for a while."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from s2fnet.runtime.devices import CPU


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
