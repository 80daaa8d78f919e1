"""`train`: from a caller's settings and a folder to the recipe, model and images of a run."""

import os
import threading
from dataclasses import asdict, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from s2f_kernels.choices import kept_in
from s2f_kernels.modules import out_of_compile, unparallel
from s2fnet.checkpoints import edit_of, load
from s2fnet.checkpoints.formats import config_from
from s2fnet.data.loading.batch import Transform
from s2fnet.models.config import ModelFlags
from s2fnet.models.detector import Detector
from s2fnet.models.inference import device_of
from s2fnet.models.networks import build
from s2fnet.runtime.devices import made_current, pick_device
from s2fnet.runtime.errors import InputError, require
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.ranks import RankMonitor, join_ranks
from s2fnet.runtime.settings import CHECKPOINT_SECONDS, PathLike
from s2fnet.scoring.scorer import transform_for
from s2fnet.training.folder import MetricsRow, RunFolder
from s2fnet.training.inputs import announce, find_inputs
from s2fnet.training.recipe import Recipe
from s2fnet.training.run import Run
from s2fnet.training.trainer import Trainer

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
) -> list[MetricsRow]:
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
    if tensorboard and find_spec("tensorboard") is None:
        raise InputError('--tensorboard needs its extra: pip install "s2f-kernels[tensorboard]"')
    if model is not None:
        model = _own_model(model, transform, settings, fused)
        if device is None and device_of(model).type == "cuda":
            device = device_of(model)
    device = pick_device(device)
    for name in _PATHS:
        if settings.get(name) is not None:
            settings[name] = os.fspath(Path(settings[name]).absolute())
    with (
        made_current(device),
        join_ranks(device) as ranks,
        RunFolder(output_dir) as folder,
        kept_in(folder.path),
    ):
        state = ranks.leader(lambda: folder.claim(resume))
        recipe = _recipe(settings, state, folder)
        need = f"at least the number of processes, {ranks.size}"
        require(recipe.batch_size >= ranks.size, "batch_size", need, recipe.batch_size)
        if model is None:
            model = _stock_model(recipe, state, fused)
        elif state:
            _require_same_model(model, transform, state)
        monitor, found = RankMonitor(monitor, ranks), []
        ranks.each(lambda: found.append(find_inputs(recipe, state, monitor)))
        (inputs,) = found
        ranks.require_agreement(inputs.fingerprints, "the processes do not all see the same images")
        ranks.leader(lambda: announce(inputs, recipe, monitor))
        trainer = Trainer(model.to(device), recipe, ranks, transform)
        described, stop = _description(model, transform), stop or threading.Event()
        run = Run(
            trainer, described, inputs, folder, monitor, stop, num_workers, checkpoint_seconds
        )
        return run.train(state, tensorboard)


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


def _stock_model(recipe: Recipe, state: dict[str, Any] | None, fused: bool) -> Detector:
    """A resumed run gets its weights later, with the optimiser's state."""
    if state is not None:
        if state["layers"] is not None:
            raise InputError(
                "this run trains a module of your own: resume it from Python, with the same model="
            )
        return build(config_from(state["config"]), fused)
    if not recipe.pretrained:
        return build(recipe.new_config(), fused, recipe.seed)
    model = load(recipe.pretrained, fused)
    model.config = recipe.applied_to(model.config)
    return model


def _own_model(
    model: Any, transform: Transform | None, settings: dict[str, Any], fused: bool
) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name in ("pretrained", *(field.name for field in fields(ModelFlags))):
        require(settings.get(name) is None, name, "left out with model=", settings.get(name))
    require(fused, "fused", "left out with model=, and set on the model", fused)
    model = unparallel(model)  # we sum the gradients ourselves
    transform_for(model, transform)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"the model, a {type(model).__name__}, has no parameter to train")
    if not model.training:  # or else a part in eval mode was frozen on purpose
        model.train()
    return model


def _description(model: nn.Module, transform: Transform | None) -> dict[str, Any]:
    """The model's part of a training state.

    It has a `config` if that brings the model back, and `layers` where the config alone does not.
    """
    model = out_of_compile(model)
    frozen = [name for name, p in model.named_parameters() if not p.requires_grad]
    if not isinstance(model, Detector) or transform is not None or edit_of(model):
        return {"config": None, "layers": frozen + [type(m).__name__ for m in model.modules()]}
    all_learns = not frozen and all(module.training for module in model.modules())
    return {"config": asdict(model.config), "layers": None if all_learns else frozen}


def _require_same_model(
    model: nn.Module, transform: Transform | None, state: dict[str, Any]
) -> None:
    now, then = (
        {key: getattr(value, "shape", None) for key, value in weights.items()}
        for weights in (out_of_compile(model).state_dict(), state["trainer"]["model"])
    )
    if now != then or any(state[k] != v for k, v in _description(model, transform).items()):
        raise InputError(
            "cannot resume with this model=: its layers, its frozen parts or its use of transform= "
            "differ from the run's"
        )
