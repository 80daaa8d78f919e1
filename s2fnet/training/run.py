"""A training run: epochs, checkpoints, and going on after a break."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from s2fnet.data.loading.batch import Batch
from s2fnet.data.loading.workers import WorkerDied
from s2fnet.runtime.devices import seeded
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.ranks import RankMonitor
from s2fnet.scoring.files import Scoring
from s2fnet.training.feed import Feed
from s2fnet.training.folder import Row, RunFolder
from s2fnet.training.inputs import Inputs
from s2fnet.training.learner import Learner
from s2fnet.training.medians import FEWEST_BATCHES, batches_after, statistics_of, whole_batches
from s2fnet.training.step import Trainer
from s2fnet.training.tensorboard import Board
from s2fnet.training.unreadable import Census, Tally
from s2fnet.training.validation import Validation, is_best

_GPU_STEPS_PER_LOOK = 25  # reading the loss makes the host wait for the GPU


class Stopped(Exception):
    """Training was asked to stop, and has saved its state."""


class Controls(NamedTuple):
    """What may differ between the parts of a resumed run, since it moves no weight."""

    monitor: RankMonitor
    board: Board
    stop: threading.Event
    workers: int | None
    checkpoint_seconds: float


@dataclass
class _Epoch:
    """How far the current epoch has come, over all processes."""

    steps: int = 0
    images: int = 0
    skipped: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0


class Run:
    def __init__(
        self,
        learner: Learner,
        trainer: Trainer,
        inputs: Inputs,
        folder: RunFolder,
        controls: Controls,
    ) -> None:
        self.learner, self.trainer, self.inputs, self.folder = learner, trainer, inputs, folder
        self.model, self.recipe, self.ranks = trainer.model, trainer.recipe, trainer.ranks
        self.monitor, self.board, self.stop, self.workers, self.checkpoint_seconds = controls
        self.history: list[Row] = []
        self.epoch, self.saved_at = _Epoch(), time.monotonic()
        self.census = Census(inputs.training, self.recipe.train_root)
        self.feed = Feed(inputs.training, trainer.views, self.recipe, self.ranks)
        self.steps_per_epoch = -(-self.feed.epoch_size // self.recipe.batch_size)
        self.validation = None
        if inputs.validation:
            seed, precision, root = self.recipe.seed, self.recipe.precision, self.recipe.val_root
            scoring = Scoring(
                seed, precision, num_workers=self.workers, transform=learner.transform
            )
            self.validation = Validation(inputs.validation, str(root), scoring, self.monitor)

    @property
    def steps_done(self) -> int:
        return len(self.history) * self.steps_per_epoch + self.epoch.steps

    def start(self) -> None:
        self.ranks.follow_leader(self._tensors())
        self._checkpoint()

    def resume(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state["trainer"])
        self.history, self.epoch = state["history"], _Epoch(**state["epoch"])
        self.monitor.note(f"Resuming after {self._position()}")
        self._checkpoint()  # a higher --epochs holds from now on

    def prepare(self) -> None:
        self.ranks.each(lambda: self.feed.prepare(self.workers, self.monitor, self.stop))
        if self.recipe.decode_once and self.ranks.total(self.stop.is_set()) != [0]:
            self._stop()

    def train_epoch(self) -> None:
        epoch, number, trainer = self.epoch, len(self.history) + 1, self.trainer
        labels, tally = self.inputs.training.labels, Tally(self.census)
        batches = self.feed.batches(number)
        on_gpu = trainer.device.type == "cuda"
        task = f"Epoch {number}/{self.recipe.epochs}"
        self.monitor.begin(task, len(batches.order), epoch.images + epoch.skipped)
        loss_sum = torch.tensor(epoch.loss_sum, dtype=torch.float64, device=trainer.device)
        began, numbers = time.monotonic() - epoch.seconds, range(epoch.steps, len(batches))

        def look() -> None:
            epoch.loss_sum, epoch.seconds = loss_sum.item(), time.monotonic() - began
            self._require_finite("the loss is", math.isfinite(epoch.loss_sum))

        with closing(batches.load(self.workers, trainer.device, numbers)) as loaded:
            for _ in numbers:
                batch, death = _next_of(loaded)
                files, is_last = batches.span(epoch.steps), epoch.steps + 1 == len(batches)
                due = time.monotonic() - self.saved_at >= self.checkpoint_seconds
                lost = np.bincount(labels[[s.place for s in batch.skipped]], minlength=2).tolist()
                deaths, idle, stopping, saving, *lost = self.ranks.total(
                    bool(death), not batch.indices, self.stop.is_set(), due, *lost
                )
                if deaths:
                    look()
                    self._end_after(death)
                self._account(batch, labels[files], lost, tally, is_last)
                images = 0 if idle and trainer.needs_all else len(files) - sum(lost)
                if images:
                    pace = self.recipe.pace(self.steps_done, self.steps_per_epoch)
                    with self._own_randomness():
                        loss = trainer.step(batch.data, labels[batch.indices], images, pace)
                    loss_sum.add_(loss, alpha=images)
                epoch.steps += 1
                epoch.images += images
                epoch.skipped += len(files) - images
                saving = saving and not is_last and not tally.looks_hopeless
                must_look = stopping or saving or is_last
                if must_look or not on_gpu or epoch.steps % _GPU_STEPS_PER_LOOK == 0:
                    look()
                    self.monitor.advance(len(files), epoch.loss_sum / max(epoch.images, 1))
                    self.board.log(self.steps_done, {"step_loss": loss.item()} if images else {})
                else:
                    self.monitor.advance(len(files))
                if stopping or saving:
                    self._settle(FEWEST_BATCHES)
                    if stopping:
                        self._stop()
                    self._checkpoint()
        if not epoch.images:
            raise InputError(f"{self.recipe.train_root}: none of the images can be used")

    def _account(
        self, batch: Batch, labels: np.ndarray, lost: list[int], tally: Tally, is_last: bool
    ) -> None:
        """Raises before the step, and before any checkpoint, if too many files are lost."""
        for skipped in batch.skipped:
            self.monitor.skip(skipped.path, skipped.cause)
            tally.example = str(skipped)
        tally.add(labels, lost)
        with self._keeping_the_checkpoint():
            if 4 * sum(lost) >= len(labels):
                self.ranks.each(self.census.check)
            tally.judge(is_last)

    @contextmanager
    def _keeping_the_checkpoint(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            kept = f"Stopped after {self._position()}; the last checkpoint is kept for --resume"
            raise InputError(f"{error}. {kept}") from None

    def _end_after(self, death: str) -> NoReturn:
        self._settle(FEWEST_BATCHES)
        self._checkpoint()
        raise WorkerDied(
            f"{max(self.ranks.each(lambda: death))}. The run is saved after {self._position()}: go "
            "on with --resume and fewer --num-workers. If one file does this again, replace it"
        )

    def _own_randomness(self) -> AbstractContextManager[None]:
        """A user's module may draw, as dropout does, and must draw the same after a resume."""
        entropy = self.recipe.seed, self.steps_done, self.ranks.rank, 1
        return (
            nullcontext() if self.learner.config else seeded(*entropy, device=self.trainer.device)
        )

    def _settle(self, count: int) -> None:
        """The batches are always the same, so that a break changes no saved model."""
        with self._keeping_the_checkpoint():
            self.ranks.each(self.census.check)
        batches = whole_batches(self.feed.batches(epoch=0), count)
        loaded = batches.load(self.workers, self.trainer.device, on_death=self.monitor.warn)
        with closing(loaded), self._own_randomness():
            self.trainer.settle(batch.data for batch in loaded)

    def end_epoch(self) -> None:
        self._settle(batches_after(self.steps_per_epoch))
        self._agree_on_weights()
        epoch, number = self.epoch, len(self.history) + 1
        row: Row = {
            "epoch": number,
            "train_loss": epoch.loss_sum / epoch.images,
            "train_images": epoch.images,
            "train_skipped": epoch.skipped,
            "images_per_second": epoch.images / epoch.seconds,
        }
        if self.validation:
            row |= self._validate(self.validation)
        best = is_best(row, self.history)
        self.history, self.epoch = [*self.history, row], _Epoch()

        def write() -> None:
            # Before the state: after a kill in between, the epoch's end is done again.
            for name in [f"epoch_{number}"] + ["best"] * best:
                self.learner.save(self.folder.model_path(name))
            self.folder.write_metrics(self.history)
            self.board.log(self.steps_done, row)

        self.ranks.leader(write)
        self._checkpoint()
        self.monitor.note(_summarise(row) + ", the best so far" * best)

    def _validate(self, validation: Validation) -> Row:
        try:
            row = validation.run(self.model, self.stop)
        except ValueError:  # its files are lost, but the epoch need not be
            self._checkpoint()
            raise
        return self._stop() if row is None else row

    def _require_finite(self, subject: str, finite: bool) -> None:
        if not finite:
            raise FloatingPointError(
                f"{subject} not finite by {self._position()}. "
                f"The last good checkpoint is in {self.folder.path}; try a lower --lr"
            )

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor.detach() for tensor in (*self.model.parameters(), *self.model.buffers())]

    def _agree_on_weights(self) -> None:
        self.ranks.follow_leader(self.model.buffers())  # each process has its own
        learned = [*self.trainer.parameters, *statistics_of(self.model)]
        finite = torch.stack([tensor.isfinite().all() for tensor in learned])
        self._require_finite("the weights are", bool(finite.all()))

    def _checkpoint(self) -> None:
        self._agree_on_weights()
        state = {
            "recipe": asdict(self.recipe),
            **self.learner.description(),
            "data": self.inputs.fingerprints,
            "reading": self.inputs.reading,
            "history": self.history,
            "epoch": asdict(self.epoch),
            "trainer": self.trainer.state_dict(),
        }

        def write() -> None:
            self.board.flush()
            self.folder.write_state(state)
            self.learner.save(self.folder.model_path("latest"))

        self.ranks.leader(write)
        self.saved_at = time.monotonic()

    def _stop(self) -> NoReturn:
        self._checkpoint()
        raise Stopped(f"Stopped after {self._position()}")

    def _position(self) -> str:
        return f"step {self.epoch.steps} of epoch {len(self.history) + 1}"


def _next_of(loaded: Iterator[Batch]) -> tuple[Batch, str]:
    """A batch, or an empty one and how a worker died: the other processes must hear of that."""
    try:
        return next(loaded), ""
    except WorkerDied as death:
        return Batch(torch.empty(0), []), str(death)


def _summarise(row: Row) -> str:
    parts = [f"loss {row['train_loss']:.4f}", f"{row['images_per_second']:,.0f} images/s"]
    if row.get("val_ap") is not None:
        parts.append(f"validation accuracy {row['val_accuracy']:.4f}, AP {row['val_ap']:.4f}")
    if skipped := (row["train_skipped"] or 0) + (row.get("val_skipped") or 0):
        parts.append(f"{skipped} skipped")
    return f"Epoch {row['epoch']}: {', '.join(parts)}"
