"""Our safetensors checkpoints, and the .pth files of the two public models."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from s2f_kernels.reference import SRM_WEIGHT
from s2fnet.files import atomic_write
from s2fnet.layouts import LAYOUTS, PATCHCRAFT, PUBLIC_SIZE, RELEASE, is_standard_bank
from s2fnet.model import Detector, PatchCraft, Patches, S2FNet

FORMAT_VERSION = 1
_PTH_SUFFIXES = (".pth", ".pt")
_ENTRIES = ("model", "state_dict", "netC")
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")

State = Mapping[str, Tensor]
Settings = Mapping[str, str]


def load(path: str | os.PathLike[str], fused: bool = True) -> Detector:
    """The model in a checkpoint, in float32, on the CPU and in eval mode. No stored code runs.

    A file that cannot be opened raises OSError, and any other fault ValueError.
    """
    with _naming(path):
        state, settings = _read(Path(path))
        if "format_version" in settings:
            model = _restore(settings, state, fused)
        else:
            model = _restore_public(state, settings, fused)
        for key, value in model.state_dict().items():
            if not value.isfinite().all():
                raise ValueError(f"{key} holds NaN or infinite values")
        return model.eval()


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model, bare or inside DDP or torch.compile, as `.safetensors` or `.pth`.

    A `.pth` is for the authors' own code, so it needs PatchCraft or the `release` variant.
    """
    detectors = [module for module in model.modules() if isinstance(module, Detector)]
    if len(detectors) != 1:
        raise TypeError(
            f"model must be one S2FNet or PatchCraft, got {type(model).__name__}: "
            "save other models, fused ones too, with torch.save(model.state_dict(), path)"
        )
    detector, suffix = detectors[0], Path(path).suffix.lower()
    state = {key: value.cpu().contiguous() for key, value in detector.state_dict().items()}
    settings = _settings_of(detector)
    with _naming(path):
        _restore(settings, state, fused=True)  # never write what load could not read
        if suffix == ".safetensors":
            data = safetensors.torch.save(state, settings)
            with atomic_write(path) as temporary:
                temporary.write_bytes(data)
        elif suffix in _PTH_SUFFIXES:
            content = _public_content(detector, state)
            with atomic_write(path) as temporary, temporary.open("wb") as file:
                torch.save(content, file)
        else:
            raise ValueError("the name must end in .safetensors or .pth")


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read(path: Path) -> tuple[State, Settings]:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("a Git LFS pointer, not the weights: fetch them with `git lfs pull`")
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as stored:
                return {k: stored.get_tensor(k) for k in stored.keys()}, stored.metadata() or {}  # noqa: SIM118
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler fails on damage with errors of every kind
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(
                f"refused, and nothing was executed: the pickle carries code ({named[1]}). "
                "If you trust it, save its state dict alone and load that"
            ) from None
        raise ValueError("truncated, damaged or not a checkpoint") from error
    if not isinstance(content, Mapping):
        raise ValueError(f"holds a {type(content).__name__}, not a state dict")
    state = next((content[k] for k in _ENTRIES if isinstance(content.get(k), Mapping)), content)
    tensors = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    extra = content.get("s2fnet")
    return tensors, {k: str(v) for k, v in extra.items()} if isinstance(extra, Mapping) else {}


def _settings_of(model: Detector) -> dict[str, str]:
    settings = {"format_version": FORMAT_VERSION, "variant": "patchcraft", **_view_settings(model)}
    if isinstance(model, S2FNet):
        settings |= {"variant": model.variant, "groups": model.groups, "lfa": model.lfa}
    return {name: str(value) for name, value in settings.items()}


def _view_settings(model: Detector) -> dict[str, int]:
    return {"size": model.size, **Patches(*model.patches)._asdict()}


def _public_content(model: Detector, state: State) -> dict[str, Any]:
    if isinstance(model, S2FNet) and (model.variant, model.lfa) != ("release", "both"):
        raise ValueError(
            "the release's layout holds only variant='release' with lfa='both', got "
            f"variant={model.variant!r} with lfa={model.lfa!r}: save it as .safetensors"
        )
    layout = RELEASE if isinstance(model, S2FNet) else PATCHCRAFT
    renamed = {layout.their_key(key): value for key, value in state.items()}
    content: dict[str, Any] = {layout.entry: {layout.bank_key: SRM_WEIGHT, **renamed}}
    implied = Patches.for_size(model.size if layout is RELEASE else PUBLIC_SIZE)
    if model.patches != implied:  # their layout has no place for this
        content["s2fnet"] = _view_settings(model)
    return content


def _restore_public(stored: State, extra: Settings, fused: bool) -> Detector:
    state = {_WRAPPERS.sub("", key): value for key, value in stored.items()}
    layout = next((x for x in LAYOUTS if f"{x.stems[0]}.0.weight" in state), None)
    if layout is None:
        found = f"its first keys are {list(state)[:3]}" if state else "it holds no state dict"
        raise ValueError(f"not the weights of S²F-Net or PatchCraft: {found}")
    if layout.bank_key not in state:
        raise ValueError(f"it lacks {layout.bank_key}")
    if not is_standard_bank(state.pop(layout.bank_key)):
        raise ValueError(f"{layout.bank_key} is not the standard SRM bank that our kernels apply")
    settings: dict[str, Any] = {"variant": "patchcraft", "size": PUBLIC_SIZE}
    if layout is RELEASE:
        key = layout.their_key("high.mask")
        if key not in state or state[key].ndim != 3:
            raise ValueError(f"it lacks {key} of shape [groups, size, size]")
        groups, _, size = state[key].shape
        settings = {"variant": "release", "groups": groups, "size": size, "lfa": "both"}
    settings |= Patches.for_size(settings["size"])._asdict() | {"format_version": FORMAT_VERSION}
    described = {name: str(value) for name, value in settings.items()}
    return _restore({**described, **extra}, state, fused, layout.their_key)


def _restore(
    settings: Settings, state: State, fused: bool, stored_key: Callable[[str], str] = str
) -> Detector:
    if settings["format_version"] != str(FORMAT_VERSION):
        raise ValueError(
            f"its format version is {settings['format_version']!r}, and this s2fnet reads "
            f"version {FORMAT_VERSION}: upgrade s2f-kernels"
        )
    try:
        model = _build(settings, sum(value.numel() for value in state.values()), fused)
    except KeyError as error:
        raise ValueError(f"its metadata lacks {error}") from None
    needed = model.state_dict()
    shapes = {stored_key(key): value.shape for key, value in needed.items()}
    faults = [f"it lacks {key}" for key in shapes if key not in state]
    for key, value in state.items():
        if key not in shapes:
            faults.append(f"it has an extra {key!r}")
        elif value.shape != shapes[key]:
            faults.append(f"{key} has shape {list(value.shape)}, not {list(shapes[key])}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(f"the weights do not fit the network: {'; '.join(faults[:3])}{more}")
    model.load_state_dict({key: state[stored_key(key)] for key in needed})
    return model


def _build(settings: Settings, stored_values: int, fused: bool) -> Detector:
    size = _integer(settings, "size")
    patches = Patches(*(_integer(settings, name) for name in Patches._fields))
    if patches.patch * patches.grid != size:
        raise ValueError(f"{patches} does not make views of size {size}")
    model: Detector
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        if settings["variant"] == "patchcraft":
            model = PatchCraft(size, fused)
        else:
            groups, lfa = _integer(settings, "groups"), settings["lfa"]
            if lfa != "none" and groups * size**2 > stored_values:  # before we allocate them
                raise ValueError(f"it lacks masks of shape {[groups, size, size]}")
            model = S2FNet(settings["variant"], groups, size, lfa, fused)
    model.patches = patches
    model.transform()  # checks the count
    return model.float()


def _integer(settings: Settings, name: str) -> int:
    if not settings[name].isdecimal():
        raise ValueError(f"{name} must be a whole number, got {settings[name]!r}")
    return int(settings[name])
