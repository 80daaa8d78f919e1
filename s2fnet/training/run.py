"""A run: the epochs of one model in one folder, with checkpoints to go on from after a break."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from s2f_kernels.modules import out_of_compile
from s2fnet.checkpoints import save, save_bare
from s2fnet.data.datasets.labelled import Labelled
from s2fnet.data.loading.batch import Batch
from s2fnet.data.loading.workers import WorkerDied
from s2fnet.runtime.devices import seeded
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.ranks import RankMonitor
from s2fnet.scoring.scorer import Scorer, Scoring
from s2fnet.training.feed import Feed
from s2fnet.training.folder import MetricsRow, RunFolder
from s2fnet.training.inputs import Inputs
from s2fnet.training.medians import FEWEST_BATCHES, batches_after, statistics_of, whole_batches
from s2fnet.training.trainer import Trainer
from s2fnet.training.unreadable import Census, Tally
from s2fnet.training.validation import is_best, validate

_GPU_STEPS_PER_LOOK = 25  # reading the loss makes the host wait for the GPU


class Stopped(Exception):
    """Training was asked to stop, and has saved its state."""


@dataclass
class _Epoch:
    """How far the current epoch has come, over all processes."""

    steps: int = 0
    images: int = 0
    skipped: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0


@dataclass
class Run:
    trainer: Trainer
    description: dict[str, Any]  # of the model, for the training state
    inputs: Inputs
    folder: RunFolder
    # These move no weight, so they may differ after a break.
    monitor: RankMonitor
    stop: threading.Event
    workers: int | None
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        trainer, images = self.trainer, self.inputs.training
        self.model, self.recipe, self.ranks = trainer.model, trainer.recipe, trainer.ranks
        self.history: list[MetricsRow] = []
        self.epoch, self.saved_at, self.has_validated = _Epoch(), time.monotonic(), False
        self.census = Census(images, self.recipe.train_root)
        self.feed = Feed(images, trainer.views, self.recipe, self.ranks)
        self.steps_per_epoch = -(-self.feed.epoch_size // self.recipe.batch_size)

    @property
    def steps_done(self) -> int:
        return len(self.history) * self.steps_per_epoch + self.epoch.steps

    def train(self, state: dict[str, Any] | None, tensorboard: bool) -> list[MetricsRow]:
        """From the start, or from a training `state`, to the last epoch."""
        if state is None:
            self.ranks.follow_leader(weight.detach() for weight in self.model.parameters())
        else:
            self.trainer.load_state_dict(state["trainer"])
            self.history, self.epoch = state["history"], _Epoch(**state["epoch"])
            self.monitor.note(f"Resuming after {self._position()}")
        self._checkpoint()  # on resuming too, so that a higher --epochs holds from now on
        if tensorboard:
            self.ranks.leader(lambda: self.folder.open_curves(self.steps_done))
        if (side := self.recipe.decode_once) and len(self.history) < self.recipe.epochs:
            self.ranks.each(lambda: self.feed.decode(side, self.workers, self.monitor, self.stop))
            if self.ranks.total(self.stop.is_set()) != [0]:
                self._stop()
        while len(self.history) < self.recipe.epochs:
            self._train_epoch()
            self._end_epoch()
        return self.history

    def _train_epoch(self) -> None:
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
                    self.folder.log(self.steps_done, {"step_loss": loss.item()} if images else {})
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
        is_ours = self.description["config"]
        return nullcontext() if is_ours else seeded(*entropy, device=self.trainer.device)

    def _settle(self, count: int) -> None:
        """The batches are always the same, so that a break changes no saved model."""
        with self._keeping_the_checkpoint():
            self.ranks.each(self.census.check)
        batches = whole_batches(self.feed.batches(epoch=0), count)
        loaded = batches.load(self.workers, self.trainer.device, on_death=self.monitor.warn)
        with closing(loaded), self._own_randomness():
            self.trainer.settle(batch.data for batch in loaded)

    def _end_epoch(self) -> None:
        self._settle(batches_after(self.steps_per_epoch))
        self._agree_on_weights()
        epoch, number = self.epoch, len(self.history) + 1
        row: MetricsRow = {
            "epoch": number,
            "train_loss": epoch.loss_sum / epoch.images,
            "train_images": epoch.images,
            "train_skipped": epoch.skipped,
            "images_per_second": epoch.images / epoch.seconds,
        }
        if self.inputs.validation:
            row |= self._validate(self.inputs.validation)
        best = is_best(row, self.history)
        self.history, self.epoch = [*self.history, row], _Epoch()

        def write() -> None:
            # Before the state: after a kill in between, the epoch's end is done again.
            for name in [f"epoch_{number}"] + ["best"] * best:
                self._save_model(name)
            self.folder.write_metrics(self.history)
            self.folder.log(self.steps_done, row)

        self.ranks.leader(write)
        self._checkpoint()
        self.monitor.note(_summarise(row) + ", the best so far" * best)

    def _validate(self, images: Labelled) -> MetricsRow:
        recipe, own = self.recipe, self.trainer.transform
        scoring = Scoring(recipe.seed, recipe.precision, num_workers=self.workers, transform=own)
        scorer = Scorer(self.model, scoring)
        root, is_first, self.has_validated = str(recipe.val_root), not self.has_validated, True
        try:
            row = validate(scorer, images, root, self.monitor, self.stop, verify=is_first)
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

    def _agree_on_weights(self) -> None:
        self.ranks.follow_leader(self.model.buffers())  # each process has its own
        learned = [*self.trainer.parameters, *statistics_of(self.model)]
        finite = torch.stack([tensor.isfinite().all() for tensor in learned])
        self._require_finite("the weights are", bool(finite.all()))

    def _checkpoint(self) -> None:
        self._agree_on_weights()
        state = {
            "recipe": asdict(self.recipe),
            **self.description,
            "data": self.inputs.fingerprints,
            "reading": self.inputs.reading,
            "history": self.history,
            "epoch": asdict(self.epoch),
            "trainer": self.trainer.state_dict(),
        }

        def write() -> None:
            self.folder.write_state(state)
            self._save_model("latest")

        self.ranks.leader(write)
        self.saved_at = time.monotonic()

    def _save_model(self, name: str) -> None:
        write = save if self.description["config"] else save_bare
        write(out_of_compile(self.model), self.folder.path / f"model_{name}.safetensors")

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


def _summarise(row: MetricsRow) -> str:
    parts = [f"loss {row['train_loss']:.4f}", f"{row['images_per_second']:,.0f} images/s"]
    if row.get("val_ap") is not None:
        parts.append(f"validation accuracy {row['val_accuracy']:.4f}, AP {row['val_ap']:.4f}")
    if skipped := (row["train_skipped"] or 0) + (row.get("val_skipped") or 0):
        parts.append(f"{skipped} skipped")
    return f"Epoch {row['epoch']}: {', '.join(parts)}"
