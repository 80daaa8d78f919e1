"""Images that are decoded once, and then read from a temporary file that all workers share."""

import math
import random
import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from s2fnet.data.images.degrade import BLOCK
from s2fnet.data.loading.batch import Batch
from s2fnet.runtime.monitor import Monitor


def window(pixels: Tensor, side: int) -> Tensor:
    """[H,W,3], a random part of at most `side`² pixels. It starts where a JPEG's block does."""
    top, left = (random.randrange(0, max(n - side, 0) + 1, BLOCK) for n in pixels.shape[1:])
    return pixels[:, top : top + side, left : left + side].permute(1, 2, 0)


class Decoded:
    """Holds the windows in `batches`, of one each, from among `count` files."""

    def __init__(self, batches: Iterable[Batch], count: int, monitor: Monitor) -> None:
        self._places = np.full((count, 3), -1)  # offset, height and width
        with tempfile.TemporaryFile() as file:
            for batch in batches:
                batch.report(monitor)
                if batch.indices:
                    self._places[batch.indices] = file.tell(), *batch.data.shape[1:3]
                    try:
                        file.write(batch.data.numpy().data)
                    except OSError as error:
                        place = f"decoded images in {tempfile.gettempdir()} (TMPDIR moves them)"
                        raise OSError(error.errno, error.strerror, place) from None
            file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            self._bytes = np.asarray(np.memmap(file, np.uint8, "r+"))

    def get(self, index: int) -> Tensor | None:
        """[3,H,W], not to be changed. None if the file could not be decoded."""
        offset, *size = self._places[index].tolist()
        if offset < 0:
            return None
        pixels = self._bytes[offset : offset + 3 * math.prod(size)]
        return torch.from_numpy(pixels.reshape(*size, 3).transpose(2, 0, 1))
