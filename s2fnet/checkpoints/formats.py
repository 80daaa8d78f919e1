"""Our two file formats, a checkpoint and a training state, in each version that has existed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from s2fnet.models.config import PATCHCRAFT, ModelConfig
from s2fnet.runtime.errors import InputError
from s2fnet.verdicts.calibration import Calibration

CHECKPOINT_VERSION = 3
TRAINING_STATE_VERSION = 3

# Spelled out, so that a new field of the config leaves the checksums of stored files valid.
_CHECKED_ENTRIES = ("variant", "groups", "lfa", "channels", "size", "grid", "count")
_SINCE_VERSION_3 = ("draws", "calibration")
_ONE_DRAW = {"draws": 1}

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


def checkpoint_settings(
    metadata: Mapping[str, str], state: State
) -> tuple[ModelConfig, Calibration | None]:
    """Of a checkpoint that is whole."""
    version = metadata["format_version"]
    _check_version(version, [str(known + 1) for known in range(CHECKPOINT_VERSION)])
    implied = _implied_by_version_1(metadata.get("variant")) if version == "1" else {}
    if version in ("1", "2"):  # where entries of these names would be someone else's
        metadata = {name: text for name, text in metadata.items() if name not in _SINCE_VERSION_3}
        implied |= _ONE_DRAW
    config = config_from(implied | dict(metadata))
    has_checksum = version != "1" or "sha256" in metadata
    if has_checksum and metadata.get("sha256") != _checksum(metadata, state):
        raise InputError(
            "damaged, or edited after it was saved: its checksum does not match its content"
        )
    calibration = metadata.get("calibration")
    return config, None if calibration is None else Calibration.from_text(calibration)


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
    if state["format_version"] == 1:
        state = dict(state, format_version=2)
        old = state.pop("architecture")
        patch, grid, count = old["patches"]
        variant = old["variant"] or PATCHCRAFT
        network = {"variant": variant, "groups": old["groups"], "lfa": old["lfa"]}
        patches = {"size": patch * grid, "grid": grid, "count": count}
        state["config"] = network | patches | _implied_by_version_1(variant)
    if state.get("config"):
        state = state | {"config": _ONE_DRAW | state["config"]}
    # `reading` says by which release's rules the run finds its files.
    return {"reading": 1, "layers": None} | state


def _implied_by_version_1(variant: str | None) -> dict[str, Any]:
    return {"channels": 32} | ({"groups": 8, "lfa": "none"} if variant == PATCHCRAFT else {})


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
    names = (*_CHECKED_ENTRIES, *_SINCE_VERSION_3)
    described = {name: metadata[name] for name in names if name in metadata}
    return digest_of(described, state)


def digest_of(described: object, state: State) -> str:
    shapes = {key: [str(value.dtype), list(value.shape)] for key, value in state.items()}
    digest = hashlib.sha256(json.dumps([described, shapes], sort_keys=True).encode())
    for key in sorted(state):
        digest.update(state[key].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
