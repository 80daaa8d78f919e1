"""Our two file formats, a checkpoint and a training state, and a model from stored weights."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from s2fnet.checkpoints.migrations import migrate_checkpoint, migrate_training_state
from s2fnet.models.config import ModelConfig
from s2fnet.models.detector import Detector
from s2fnet.models.networks import build
from s2fnet.runtime.errors import InputError
from s2fnet.verdicts.calibration import Calibration

CHECKPOINT_VERSION = 3
TRAINING_STATE_VERSION = 3

# Spelled out, so that a new field of the config leaves the checksums of stored files valid.
_CHECKED_ENTRIES = (
    *("variant", "groups", "lfa", "channels", "size", "grid", "count"),
    *("draws", "calibration"),
)
_SHOWN_FAULTS = 3
_BARE = {"s2fnet": "a bare state dict"}

State = Mapping[str, Tensor]


def checkpoint_bytes(config: ModelConfig, calibration: Calibration | None, state: State) -> bytes:
    entries = {"format_version": CHECKPOINT_VERSION, **asdict(config), "patch": config.patch}
    metadata = {name: str(value) for name, value in entries.items()}
    if calibration is not None:
        metadata["calibration"] = calibration.as_text()
    metadata["sha256"] = _checksum(metadata, state)
    return safetensors.torch.save(dict(state), metadata)


def bare_bytes(state: State) -> bytes:
    return safetensors.torch.save(dict(state), _BARE)


def is_bare(content: Any, metadata: Mapping[str, str]) -> bool:
    """Whether `train` wrote these weights for a model that no config describes."""
    undescribed = is_training_state(content) and content.get("config", {}) is None
    return undescribed or _BARE.items() <= metadata.items()


def restore_checkpoint(metadata: Mapping[str, str], state: State, fused: bool) -> Detector:
    _check_version(metadata["format_version"], [str(n + 1) for n in range(CHECKPOINT_VERSION)])
    entries, signed = migrate_checkpoint(metadata)
    config = config_from(entries)
    if signed is not None and metadata.get("sha256") != _checksum(signed, state):
        raise InputError(
            "damaged, or edited after it was saved: its checksum does not match its content"
        )
    calibration = entries.get("calibration")
    model = restore(config, state, fused)
    model.calibration = None if calibration is None else Calibration.from_text(calibration)
    return model


def restore(
    config: ModelConfig, state: State, fused: bool = True, stored_key: Callable[[str], str] = str
) -> Detector:
    """`stored_key` gives the key in `state` for each of the model's own."""
    _check_room(config, sum(value.numel() for value in state.values()))
    model = build(config, fused)
    needed = model.state_dict()
    shapes = {stored_key(key): value.shape for key, value in needed.items()}
    faults = [f"it lacks {key}" for key in shapes if key not in state]
    for key, value in state.items():
        if key not in shapes:
            faults.append(f"it has an extra {key!r}")
        elif value.shape != shapes[key]:
            faults.append(f"{key} has shape {list(value.shape)}, not {list(shapes[key])}")
    if faults:
        more = f"; and {len(faults) - _SHOWN_FAULTS} more" if faults[_SHOWN_FAULTS:] else ""
        shown = "; ".join(faults[:_SHOWN_FAULTS])
        raise InputError(f"the weights do not fit the network: {shown}{more}")
    model.load_state_dict({key: state[stored_key(key)] for key in needed})
    return model


def _check_room(config: ModelConfig, stored_values: int) -> None:
    """A wrong number in a small file must not make us allocate a huge model."""
    if config.lfa != "none" and config.groups * config.size**2 > stored_values:
        raise InputError(f"it lacks masks of shape {[config.groups, config.size, config.size]}")
    if 9 * config.channels**2 > stored_values:
        raise InputError(f"it lacks the weights of convs with {config.channels} channels")


def config_from(entries: Mapping[str, Any]) -> ModelConfig:
    """From numbers or their text."""
    try:
        values: dict[str, Any] = {
            field.name: _parsed(field.name, entries[field.name], field.type)
            for field in fields(ModelConfig)
        }
    except KeyError as error:
        raise InputError(f"its metadata lacks {error}") from None
    config = ModelConfig(**values)
    if str(patch := entries.get("patch", config.patch)) != str(config.patch):
        raise InputError(
            f"a grid of {config.grid} patches of {patch} does not make views of size {config.size}"
        )
    return config


def is_training_state(content: Any) -> bool:
    names = content.keys() if isinstance(content, dict) else set()
    return names >= {"format_version", "trainer"} and bool(names & {"config", "architecture"})


def current_training_state(state: dict[str, Any]) -> dict[str, Any]:
    """A training state of any version, in the form of the newest."""
    _check_version(state["format_version"], [*range(1, TRAINING_STATE_VERSION + 1)])
    return migrate_training_state(state)


def _check_version(version: object, known: list[Any]) -> None:
    if version not in known:
        raise InputError(
            f"its format version is {version!r}, and this s2fnet reads versions 1 to {known[-1]}: "
            "upgrade s2f-kernels"
        )


def _parsed(name: str, value: object, kind: object) -> int | str:
    text = str(value)
    if kind is int and not text.isdecimal():
        raise InputError(f"{name} must be a whole number, got {text!r}")
    return int(text) if kind is int else text


def _checksum(metadata: Mapping[str, str], state: State) -> str:
    """Of the config's entries and of every tensor. Others may add metadata of their own."""
    described = {name: metadata[name] for name in _CHECKED_ENTRIES if name in metadata}
    return digest_of(described, state)


def digest_of(described: object, state: State) -> str:
    shapes = {key: [str(value.dtype), list(value.shape)] for key, value in state.items()}
    digest = hashlib.sha256(json.dumps([described, shapes], sort_keys=True).encode())
    for key in sorted(state):
        digest.update(state[key].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
