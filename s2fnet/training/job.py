"""`train`: from a caller's settings and a run's folder to a run that is under way."""

import os
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from s2f_kernels.choices import kept_in
from s2fnet.checkpoints.formats import config_from
from s2fnet.data.loading.batch import Transform
from s2fnet.models.config import ModelFlags
from s2fnet.models.inference import device_of
from s2fnet.runtime.devices import made_current, pick_device
from s2fnet.runtime.errors import InputError, require
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.ranks import RankMonitor, join_ranks
from s2fnet.runtime.settings import CHECKPOINT_SECONDS, PathLike
from s2fnet.training.folder import Row, RunFolder
from s2fnet.training.inputs import announce, find_inputs
from s2fnet.training.learner import learner_of, own_learner, require_same_model
from s2fnet.training.recipe import Recipe
from s2fnet.training.run import Controls, Run
from s2fnet.training.step import Trainer
from s2fnet.training.tensorboard import Board, require_tensorboard

_PATHS = ("train_root", "val_root", "pretrained")
_MAY_CHANGE = ("train_root", "val_root", "epochs")  # the images are held to their fingerprint


def train(
    output_dir: PathLike,
    *,
    model: nn.Module | None = None,
    transform: Transform | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
    fused: bool = True,
    num_workers: int | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    tensorboard: bool = False,
    monitor: Monitor = LOG,
    stop: threading.Event | None = None,
    **settings: Any,
) -> list[Row]:
    """Trains into `output_dir`, and returns the metrics of every epoch.

    `settings` are the fields of `Recipe`. A `model` of your own is trained in place; unless it is
    one of our classes, `transform` makes its input from a uint8 [3,H,W] tensor. With `resume`, a
    run that is there already goes on with its own settings. `fused=False` runs the reference
    operators. Setting `stop` saves the state and raises Stopped. A loss that is not finite raises
    FloatingPointError.
    """
    require(checkpoint_seconds >= 0, "checkpoint_seconds", "0 or more", checkpoint_seconds)
    require(num_workers is None or num_workers >= 0, "num_workers", "0 or more", num_workers)
    require(model is not None or transform is None, "transform", "given with model=", transform)
    if tensorboard:
        require_tensorboard()
    own = None if model is None else own_learner(model, transform, settings, fused)
    if own and device is None and device_of(own.module).type == "cuda":
        device = device_of(own.module)
    device = pick_device(device)
    for name in _PATHS:
        if settings.get(name) is not None:
            settings[name] = os.fspath(Path(settings[name]).absolute())
    with (
        made_current(device),
        join_ranks(device) as ranks,
        RunFolder(output_dir) as folder,
        kept_in(folder.path),
        Board() as board,
    ):
        state = ranks.leader(lambda: folder.claim(resume))
        recipe = _recipe(settings, state, folder)
        need = f"at least the number of processes, {ranks.size}"
        require(recipe.batch_size >= ranks.size, "batch_size", need, recipe.batch_size)
        if own and state:
            require_same_model(own, state)
        learner = own or learner_of(recipe, state, fused)
        monitor, found = RankMonitor(monitor, ranks), []
        ranks.each(lambda: found.append(find_inputs(recipe, state, monitor)))
        (inputs,) = found
        ranks.require_agreement(inputs.fingerprints, "the processes do not all see the same images")
        ranks.leader(lambda: announce(inputs, recipe, monitor))
        trainer = Trainer(learner.module.to(device), recipe, ranks, transform)
        controls = Controls(
            monitor, board, stop or threading.Event(), num_workers, checkpoint_seconds
        )
        run = Run(learner, trainer, inputs, folder, controls)
        if state is None:
            run.start()
        else:
            run.resume(state)
        if tensorboard:
            ranks.leader(lambda: board.open(folder.path / "tensorboard", run.steps_done))
        if len(run.history) < recipe.epochs:
            run.prepare()
        while len(run.history) < recipe.epochs:
            run.train_epoch()
            run.end_epoch()
        return run.history


def _recipe(settings: dict[str, Any], state: dict[str, Any] | None, folder: RunFolder) -> Recipe:
    if state is None:
        if settings.get("train_root") is None:
            raise InputError(f"--train-root is needed: {folder.path} holds no run to resume")
        return Recipe(**settings)
    saved = Recipe(**state["recipe"])
    recipe = replace(saved, **settings)
    actual = asdict(saved) | (
        ModelFlags.of(config_from(state["config"])) if state["config"] else {}
    )
    for name, value in settings.items():
        if name not in _MAY_CHANGE and value not in (getattr(saved, name), actual[name]):
            raise InputError(f"cannot resume with {name} {value}: the run has {actual[name]}")
    return recipe
