"""The files of a run. All but TensorBoard's curves are replaced atomically."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from s2fnet.checkpoints import formats
from s2fnet.checkpoints.stored import read_stored
from s2fnet.runtime.errors import InputError, naming
from s2fnet.runtime.outputs import atomic_write, locked
from s2fnet.runtime.settings import PathLike
from s2fnet.runtime.text import csv_bytes

METRICS_FILE = "metrics.csv"

MetricsRow = dict[str, float | None]  # an epoch's, by column


class RunFolder(ExitStack):
    """Leaving its `with` block gives the folder up."""

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self.path = Path(path)
        self.state_path = self.path / "training_state.pt"
        self._curves: Any = None

    def read_state(self) -> dict[str, Any] | None:
        if not self.state_path.exists():
            return None
        with naming(self.state_path):
            state, _ = read_stored(self.state_path)
            if not formats.is_training_state(state):
                raise InputError("not a training state")
            return formats.current_training_state(state)

    def claim(self, resume: bool) -> dict[str, Any] | None:
        """Locks the folder against other runs, and returns the state to resume from, if any."""
        self.path.mkdir(parents=True, exist_ok=True)
        refusal = f"{self.path}: another run is training in this folder"
        self.enter_context(locked(self.path / ".lock", refusal))
        if self.state_path.exists() and not resume:
            raise FileExistsError(
                f"{self.path} holds a run already: go on with --resume, or use another --output-dir"
            )
        state = self.read_state()
        has_results = any(self.path.glob("model_*")) or (self.path / METRICS_FILE).exists()
        if state is None and has_results:
            raise FileExistsError(
                f"{self.path} holds another run's files, and no {self.state_path.name} to resume "
                "from: use another --output-dir"
            )
        for leftover in self.path.glob(".*.partial.*"):  # of a kill
            leftover.unlink()
        return state

    def write_state(self, state: dict[str, Any]) -> None:
        if self._curves:
            self._curves.flush()
        with atomic_write(self.state_path) as draft, draft.open("wb") as file:
            torch.save({"format_version": formats.TRAINING_STATE_VERSION, **state}, file)

    def write_metrics(self, history: list[MetricsRow]) -> None:
        rows = ([round(v, 6) if v else v for v in row.values()] for row in history)
        with atomic_write(self.path / METRICS_FILE) as draft:
            draft.write_bytes(csv_bytes([history[0].keys(), *rows]))

    def open_curves(self, steps_done: int) -> None:
        """What a killed run logged after its last checkpoint is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(str(self.path / "tensorboard"), purge_step=steps_done + 1)
        self._curves = self.enter_context(writer)

    def log(self, steps_done: int, values: Mapping[str, float | None]) -> None:
        """Adds to the curves, if they are open."""
        for name, value in values.items() if self._curves else ():
            if value is not None:
                self._curves.add_scalar(name, value, steps_done)
