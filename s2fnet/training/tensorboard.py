"""Curves for TensorBoard, through torch's writer."""

from collections.abc import Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from s2fnet.runtime.errors import InputError


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError('--tensorboard needs its extra: pip install "s2f-kernels[tensorboard]"')


class Board(ExitStack):
    """Drops everything until it is opened. All curves run over the steps of the whole run."""

    _writer: Any = None

    def open(self, folder: Path, steps_done: int) -> None:
        """What a killed run logged after its last checkpoint is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = self.enter_context(SummaryWriter(str(folder), purge_step=steps_done + 1))

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        for name, value in values.items() if self._writer else ():
            if value is not None:
                self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()
