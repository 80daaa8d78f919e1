"""A training run: epochs, validation, checkpoints, and going on after a break."""

import math
import os
import threading
import time
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from s2fnet.data.folders import Labelled, find_labelled, require_both_classes
from s2fnet.models.checkpoint import load
from s2fnet.models.config import ModelFlags
from s2fnet.models.detector import Detector
from s2fnet.models.formats import config_from
from s2fnet.models.networks import build
from s2fnet.runtime.devices import made_current, pick_device
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.ranks import RankMonitor, join_ranks
from s2fnet.runtime.settings import CHECKPOINT_SECONDS, PathLike, require
from s2fnet.scoring.files import Scoring, score
from s2fnet.scoring.metrics import measure
from s2fnet.training.folder import Row, RunFolder
from s2fnet.training.recipe import Recipe
from s2fnet.training.step import Trainer

_PATHS = ("train_root", "val_root", "pretrained")
_MAY_CHANGE = ("train_root", "val_root", "epochs")  # the images are held to their fingerprint
_GPU_STEPS_PER_LOOK = 25  # reading the loss makes the host wait for the GPU


class Stopped(Exception):
    """Training was asked to stop, and has saved its state."""


def train(
    output_dir: PathLike,
    *,
    resume: bool = False,
    device: str | torch.device | None = None,
    fused: bool = True,
    num_workers: int | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    monitor: Monitor = LOG,
    stop: threading.Event | None = None,
    **settings: Any,
) -> list[Row]:
    """Trains into `output_dir`, and returns the metrics of every epoch.

    `settings` are the fields of `Recipe`. With `resume`, a run that is there already goes on with
    its own settings. `fused=False` runs the reference operators. Setting `stop` saves the state and
    raises Stopped. A loss that is not finite raises FloatingPointError.
    """
    device = pick_device(device)
    require(checkpoint_seconds >= 0, "checkpoint_seconds", "0 or more", checkpoint_seconds)
    for name in _PATHS:
        if settings.get(name) is not None:
            settings[name] = os.fspath(Path(settings[name]).absolute())
    with made_current(device), join_ranks(device) as ranks, RunFolder(output_dir) as folder:
        state = ranks.leader(lambda: folder.claim(resume))
        recipe = _recipe(settings, state, folder)
        need = f"at least the number of processes, {ranks.size}"
        require(recipe.batch_size >= ranks.size, "batch_size", need, recipe.batch_size)
        trainer = Trainer(_model(recipe, state, fused).to(device), recipe, ranks)
        stop = stop or threading.Event()
        run = _Run(trainer, folder, monitor, stop, num_workers, checkpoint_seconds)
        if state is None:
            run.start()
        else:
            run.resume(state)
        while len(run.history) < recipe.epochs:
            run.train_epoch()
            run.end_epoch()
        return run.history


def _recipe(settings: dict[str, Any], state: dict[str, Any] | None, folder: RunFolder) -> Recipe:
    if state is None:
        if settings.get("train_root") is None:
            raise ValueError(f"--train-root is needed: {folder.path} holds no run to resume")
        return Recipe(**settings)
    saved = Recipe(**state["recipe"])
    recipe = replace(saved, **settings)
    actual = asdict(saved) | ModelFlags.of(config_from(state["config"]))
    for name, value in settings.items():
        if name not in _MAY_CHANGE and value not in (getattr(saved, name), actual[name]):
            raise ValueError(f"cannot resume with {name} {value}: the run has {actual[name]}")
    return recipe


def _model(recipe: Recipe, state: dict[str, Any] | None, fused: bool) -> Detector:
    """A resumed run gets its weights later, with the optimiser's state."""
    if state is not None:
        return build(config_from(state["config"]), fused)
    if not recipe.pretrained:
        return build(recipe.new_config(), fused, recipe.seed)
    model = load(recipe.pretrained, fused)
    model.config = recipe.applied_to(model.config)
    return model


@dataclass
class _Epoch:
    """How far the current epoch has come, over all processes."""

    steps: int = 0
    images: int = 0
    skipped: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0


class _Run:
    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        monitor: Monitor,
        stop: threading.Event,
        workers: int | None,
        checkpoint_seconds: float,
    ) -> None:
        self.trainer, self.folder, self.stop, self.workers = trainer, folder, stop, workers
        self.model, self.recipe, self.ranks = trainer.model, trainer.recipe, trainer.ranks
        self.monitor = RankMonitor(monitor, self.ranks)
        self.checkpoint_seconds, self.saved_at = checkpoint_seconds, time.monotonic()
        self.history: list[Row] = []
        self.epoch, self.has_validated = _Epoch(), False
        self.training = self._find(self.recipe.train_root, "train")
        self.validation = self._find(self.recipe.val_root, "val") if self.recipe.val_root else None
        self.data = [self.training.fingerprint, self.validation and self.validation.fingerprint]
        if any(data != self.data for data in self.ranks.each(lambda: self.data)):
            raise ValueError("the processes do not all see the same images")

    def _find(self, root: str, split: str) -> Labelled:
        images = find_labelled(root, split, self.monitor)
        require_both_classes(images, root)
        fake = int(images.labels.sum())
        self.monitor.note(f"{root}: {len(images.labels) - fake:,} real and {fake:,} fake images")
        return images

    def start(self) -> None:
        self.ranks.follow_leader(self.model.state_dict().values())
        self._checkpoint()

    def resume(self, state: dict[str, Any]) -> None:
        for name, now, then in zip(_PATHS, self.data, state["data"], strict=False):
            if now != then:
                raise ValueError(
                    f"cannot resume: {name} does not hold the images that the run began with. "
                    "To train on others, start a new run with --pretrained"
                )
        self.trainer.load_state_dict(state["trainer"])
        self.history, self.epoch = state["history"], _Epoch(**state["epoch"])
        self.monitor.note(f"Resuming after {self._position()}")
        self._checkpoint()  # a higher --epochs holds from now on

    def train_epoch(self) -> None:
        epoch, number, trainer = self.epoch, len(self.history) + 1, self.trainer
        batches = trainer.batches(self.training.paths, number)
        on_gpu = trainer.device.type == "cuda"
        task = f"Epoch {number}/{self.recipe.epochs}"
        self.monitor.begin(task, len(batches.order), epoch.images + epoch.skipped)
        loss_sum = torch.tensor(epoch.loss_sum, dtype=torch.float64, device=trainer.device)
        began = time.monotonic() - epoch.seconds
        with closing(batches.load(self.workers, trainer.device, start=epoch.steps)) as loaded:
            for batch in loaded:
                for skipped in batch.skipped:
                    self.monitor.skip(*skipped)
                due = time.monotonic() - self.saved_at >= self.checkpoint_seconds
                images, stopping, saving = self.ranks.total(
                    len(batch.indices), self.stop.is_set(), due
                )
                if images:
                    loss = trainer.step(batch.data, self.training.labels[batch.indices], images)
                    loss_sum.add_(loss, alpha=images)
                files = len(batches.span(epoch.steps))
                epoch.steps += 1
                epoch.images += images
                epoch.skipped += files - images
                must_look = stopping or saving or epoch.steps == len(batches)
                if must_look or not on_gpu or epoch.steps % _GPU_STEPS_PER_LOOK == 0:
                    epoch.loss_sum, epoch.seconds = loss_sum.item(), time.monotonic() - began
                    self._require_finite("the loss is", math.isfinite(epoch.loss_sum))
                    self.monitor.advance(files, epoch.loss_sum / max(epoch.images, 1))
                else:
                    self.monitor.advance(files)
                if stopping:
                    self._stop()
                if saving:
                    self._checkpoint()
        if not epoch.images:
            raise ValueError(f"{self.recipe.train_root}: none of the images can be used")

    def end_epoch(self) -> None:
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
        is_best = row.get("val_ap") is not None and all(
            _merit(row) > _merit(r) for r in self.history
        )
        self.history, self.epoch = [*self.history, row], _Epoch()

        def write() -> None:
            # Before the state: after a kill in between, the epoch's end is done again.
            for name in [f"epoch_{number}"] + ["best"] * is_best:
                self.folder.write_model(self.model, name)
            self.folder.write_metrics(self.history)

        self.ranks.leader(write)
        self._checkpoint()
        self.monitor.note(_summarise(row) + ", the best so far" * is_best)

    def _validate(self, images: Labelled) -> Row:
        logits = np.full(len(images.paths), np.nan)
        mine = np.arange(len(logits))[self.ranks.share]
        scoring = Scoring(self.recipe.seed, self.recipe.precision, num_workers=self.workers)
        self.monitor.begin("Validating", len(mine))
        check, self.has_validated = not self.has_validated, True

        def score_mine() -> tuple[np.ndarray, np.ndarray] | None:
            batches = score(self.model, images.paths, scoring, self.monitor, mine, check=check)
            with closing(batches):
                for batch in batches:
                    if self.stop.is_set():
                        return None
                    logits[batch.indices] = batch.data.numpy()
            return mine, logits[mine]

        for share in self.ranks.each(score_mine):
            if share is None:
                self._stop()
            logits[share[0]] = share[1]
        metrics = measure(images.labels, logits)
        scored = ~np.isnan(logits)
        losses = np.logaddexp(0, np.where(images.labels, -logits, logits)[scored])
        names = ("val_accuracy", "val_ap", "val_r_acc", "val_f_acc")
        return {
            "val_loss": float(losses.mean()) if len(losses) else None,
            **dict(zip(names, metrics.fractions, strict=True)),
            "val_images": len(losses),
            "val_skipped": metrics.skipped,
        }

    def _require_finite(self, subject: str, finite: bool) -> None:
        if not finite:
            raise FloatingPointError(
                f"{subject} not finite by {self._position()}. "
                f"The last good checkpoint is in {self.folder.path}; try a lower --lr"
            )

    def _agree_on_weights(self) -> None:
        self.ranks.follow_leader(self.model.buffers())  # each has its own BatchNorm statistics
        finite = torch.stack([t.isfinite().all() for t in self.model.state_dict().values()])
        self._require_finite("the weights are", bool(finite.all()))

    def _checkpoint(self) -> None:
        self._agree_on_weights()
        state = {
            "recipe": asdict(self.recipe),
            "config": asdict(self.model.config),
            "data": self.data,
            "history": self.history,
            "epoch": asdict(self.epoch),
            "trainer": self.trainer.state_dict(),
        }

        def write() -> None:
            self.folder.write_state(state)
            self.folder.write_model(self.model, "latest")

        self.ranks.leader(write)
        self.saved_at = time.monotonic()

    def _stop(self) -> NoReturn:
        self._checkpoint()
        raise Stopped(f"Stopped after {self._position()}")

    def _position(self) -> str:
        return f"step {self.epoch.steps} of epoch {len(self.history) + 1}"


def _merit(row: Row) -> tuple[float, float]:
    """AP reaches 1 early on the training generator; the lower loss then decides."""
    return row["val_ap"] or 0.0, -(row["val_loss"] or 0.0)


def _summarise(row: Row) -> str:
    parts = [f"loss {row['train_loss']:.4f}", f"{row['images_per_second']:,.0f} images/s"]
    if row.get("val_ap") is not None:
        parts.append(f"validation accuracy {row['val_accuracy']:.4f}, AP {row['val_ap']:.4f}")
    if skipped := (row["train_skipped"] or 0) + (row.get("val_skipped") or 0):
        parts.append(f"{skipped} skipped")
    return f"Epoch {row['epoch']}: {', '.join(parts)}"
