"""`load` and `save`, in our formats and in those of the two public models."""

from pathlib import Path

import torch
from torch import nn

from s2fnet.checkpoints import formats
from s2fnet.checkpoints.formats import restore
from s2fnet.checkpoints.public import public_content, restore_public
from s2fnet.checkpoints.stored import read_stored
from s2fnet.models.detector import Detector, detector_in
from s2fnet.models.edits import first_edit, outline_of
from s2fnet.runtime.errors import InputError, naming
from s2fnet.runtime.outputs import atomic_write
from s2fnet.runtime.settings import PathLike

BUILTIN = Path(__file__).with_name("builtin.safetensors")

_PTH_SUFFIXES = (".pth", ".pt")
_INSTEAD = "torch.save(model.state_dict(), path)"


def load(path: PathLike | None = None, fused: bool = True) -> Detector:
    """The model in a checkpoint, in float32, on the CPU and in eval mode. No stored code runs.

    Without a path it is the built-in detector. A file that cannot be opened raises OSError, and
    any other fault ValueError.
    """
    path = BUILTIN if path is None else path
    with naming(path):
        content, metadata = read_stored(path)
        if formats.is_bare(content, metadata):
            raise InputError(
                "the weights of a module of your own, or of an edited model, and nothing says what "
                "network they are for: build it, and call its load_state_dict with "
                "safetensors.torch.load_file of the run's model file"
            )
        if "format_version" in metadata:
            model = formats.restore_checkpoint(metadata, content, fused)
        elif formats.is_training_state(content):
            state = formats.current_training_state(content)
            model = restore(formats.config_from(state["config"]), state["trainer"]["model"], fused)
        else:
            model = restore_public(content, fused)
        _check_finite(model)
        return model.eval()


def save(model: nn.Module, path: PathLike) -> None:
    """Writes a model, bare or inside DDP or torch.compile, as `.safetensors` or `.pth`.

    A `.pth` is for the authors' own code, so it needs PatchCraft or the `release` variant. What
    `load` would refuse, or bring back as another model, raises and leaves the old file as it is.
    """
    suffix = Path(path).suffix.lower()
    try:
        detector = detector_in(model)
    except TypeError as error:
        raise TypeError(f"{error}: save other models, fused ones too, with {_INSTEAD}") from None
    config, calibration, state = detector.config, detector.calibration, _copy_of_weights(detector)
    with naming(path):
        if suffix not in (".safetensors", *_PTH_SUFFIXES):
            raise InputError("the name must end in .safetensors or .pth")
        require_unedited(detector)
        if suffix in _PTH_SUFFIXES and (calibration or config.draws > 1):
            raise InputError(
                "a .pth has no place for draws or a calibration, so it would give other scores. "
                "Save it as .safetensors, or first set model.calibration = None and "
                "model.config = dataclasses.replace(model.config, draws=1)"
            )
        _check_finite(restore(config, state))  # in float32, as `load` would
        public = public_content(config, state) if suffix in _PTH_SUFFIXES else None
    with atomic_write(path) as draft, draft.open("wb") as file:
        if public is None:
            file.write(formats.checkpoint_bytes(config, calibration, state))
        else:
            torch.save(public, file)


def save_bare(model: nn.Module, path: PathLike) -> None:
    """Writes any module's state dict as safetensors, marked so that `load` refuses it."""
    with atomic_write(path) as draft:
        draft.write_bytes(formats.bare_bytes(_copy_of_weights(model)))


def edit_of(model: Detector) -> str | None:
    """Why the model's config and weights would not bring it back, if they would not."""
    try:
        stock = restore(model.config, _copy_of_weights(model))
    except InputError as error:
        return str(error)
    return first_edit(model, outline_of(stock))


def require_unedited(model: Detector) -> None:
    if edit := edit_of(model):
        raise InputError(
            f"this model was edited, and `load` could not bring it back: {edit}. "
            f"Save it with {_INSTEAD}, and load that into a model with the same edits"
        )


def _copy_of_weights(model: nn.Module) -> formats.State:
    """safetensors takes neither other strides nor tensors that two layers share."""
    return {
        key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, value in model.state_dict().items()
        if isinstance(value, torch.Tensor)
    }


def _check_finite(model: Detector) -> None:
    for key, value in model.state_dict().items():
        if not value.isfinite().all():
            raise InputError(f"{key} holds NaN or infinite values")
