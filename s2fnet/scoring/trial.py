"""The part of `s2fnet check` that tries a whole job: files, workers and the built-in detector."""

import math
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from s2f_kernels.selftest import Check
from s2fnet.checkpoints import load
from s2fnet.data.datasets.folders import find_images
from s2fnet.runtime.monitor import Monitor
from s2fnet.scoring.scorer import Scorer, Scoring

_NAMES = ("a.png", "b.jpg")


class _Strict(Monitor):
    def warn(self, message: str) -> None:
        raise RuntimeError(message)


def check_workers(device: torch.device) -> Check:
    """Two files, each through a worker of its own, must score exactly as they do without."""
    name, backend = "scoring two files", "worker processes"
    try:
        through_workers, without = _logits(device)
    except Exception as error:
        return Check(name, backend, math.nan, 0.0, repr(error))
    return Check(name, backend, (through_workers - without).abs().max().item(), 0.0)


def _logits(device: torch.device) -> list[Tensor]:
    model, random = load().to(device), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in _NAMES:
            Image.fromarray(random.integers(256, size=(96, 128, 3), dtype=np.uint8)).save(
                Path(folder, name)
            )
        paths = find_images(folder)
        ways = (Scoring(batch_size=1, num_workers=count) for count in (len(_NAMES), 0))
        passes = (Scorer(model, way).score(paths, _Strict()) for way in ways)
        return [torch.cat([batch.data for batch in batches]) for batches in passes]
