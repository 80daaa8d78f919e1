"""The files of the two public models: finding their weights in one, and writing one."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from torch import Tensor

from s2f_kernels._torch import COMPILED_CHILD
from s2f_kernels.patterns import repeats_bank
from s2f_kernels.reference import SRM_WEIGHT
from s2fnet.checkpoints.formats import State, config_from, restore
from s2fnet.models.config import ModelConfig, largest_grid
from s2fnet.models.detector import Detector
from s2fnet.models.layouts import LAYOUTS, PUBLIC_SIZE, Layout
from s2fnet.runtime.errors import InputError

_USUAL_PLACES = (("model",), ("state_dict",), ("netC",), ())  # the first that is there wins
_DEEPEST_ENTRY = 4
_WRAPPERS = re.compile(rf"(?:^|(?<=\.))(?:(?:module|{COMPILED_CHILD})\.)+")
_PROFILER_BUFFERS = ("total_ops", "total_params")
_OUR_ENTRY = "s2fnet"  # patch settings, for which these layouts have no place


class _Candidate(NamedTuple):
    place: tuple[str, ...]  # the entries that lead to its state dict
    prefix: str
    layout: Layout
    state: State  # without the prefix

    def __str__(self) -> str:
        where = "".join(f"[{name!r}]" for name in self.place) or "the top level"
        return f"{where} with the prefix {self.prefix!r}" if self.prefix else where


def restore_public(content: Any, fused: bool) -> Detector:
    """The one model in what a file holds."""
    candidates = [c for place, state in _state_dicts(content) for c in _candidates(place, state)]
    if not candidates:
        raise InputError(_why_none(content))
    extra = content.get(_OUR_ENTRY) if isinstance(content, Mapping) else None
    models, errors = {}, []
    for candidate in _preferred(candidates):
        try:
            models[str(candidate)] = _restore(candidate, extra, fused)
        except InputError as error:
            errors.append(error)
    if not models:
        raise errors[0]
    if len(models) > 1:
        raise InputError(
            f"it holds {len(models)} models: {'; '.join(models)}. "
            "Save the state dict of the one you want alone, and load that"
        )
    return models.popitem()[1]


def public_content(config: ModelConfig, state: State) -> dict[str, Any]:
    """What torch.save must write for the authors' own code."""
    layout = next((x for x in LAYOUTS if (x.variant, x.lfa) == (config.variant, config.lfa)), None)
    if layout is None:
        raise InputError(
            "a .pth is for the authors' code, which has only variant='release' with lfa='both', "
            f"got variant={config.variant!r} with lfa={config.lfa!r}: save it as .safetensors"
        )
    renamed = {layout.their_key(key): value for key, value in state.items()}
    content: dict[str, Any] = {layout.entry: {layout.bank_key: SRM_WEIGHT, **renamed}}
    if config != _implied_config(layout, renamed):
        content[_OUR_ENTRY] = {n: getattr(config, n) for n in ("size", "patch", "grid", "count")}
    return content


def _state_dicts(
    content: Any, place: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or len(place) > _DEEPEST_ENTRY:
        return
    if tensors := {str(key): v for key, v in content.items() if isinstance(v, Tensor)}:
        yield place, tensors
    for name, entry in content.items():
        yield from _state_dicts(entry, (*place, name))


def _candidates(place: tuple[str, ...], stored: State) -> Iterator[_Candidate]:
    state = {k: v for k, v in stored.items() if not k.endswith(_PROFILER_BUFFERS)}
    unwrapped = {_WRAPPERS.sub("", key): value for key, value in state.items()}
    if len(unwrapped) == len(state):  # or else a wrapper's name is all that tells two apart
        state = unwrapped
    found = [
        (k.removesuffix(x.stem_key), x) for x in LAYOUTS for k in state if k.endswith(x.stem_key)
    ]
    for prefix, layout in found:
        # A copy that lies inside, such as averaged weights, is no part of this model.
        inside = tuple(other for other, _ in found if other.startswith(prefix) and other != prefix)
        keys = (key for key in state if key.startswith(prefix) and not key.startswith(inside))
        yield _Candidate(place, prefix, layout, {k.removeprefix(prefix): state[k] for k in keys})


def _preferred(candidates: list[_Candidate]) -> list[_Candidate]:
    """A fault in the usual entry is reported, and not passed over for another entry."""
    for place in _USUAL_PLACES:
        if there := [c for c in candidates if c.place == place]:
            return [c for c in there if not _WRAPPERS.sub("", c.prefix)] or there
    return candidates


def _restore(candidate: _Candidate, extra: Any, fused: bool) -> Detector:
    layout, state = candidate.layout, dict(candidate.state)
    if layout.bank_key not in state:
        raise InputError(f"it lacks {layout.bank_key}")
    if not _is_standard_bank(state.pop(layout.bank_key)):
        raise InputError(f"{layout.bank_key} is not the standard SRM bank that our kernels apply")
    config = _implied_config(layout, state)
    if isinstance(extra, Mapping):
        config = config_from(asdict(config) | dict(extra))
    return restore(config, state, fused, layout.their_key)


def _is_standard_bank(weight: Tensor) -> bool:
    """Perhaps rounded to half precision."""
    banks = SRM_WEIGHT, SRM_WEIGHT.half(), SRM_WEIGHT.bfloat16()
    fits = weight.shape == SRM_WEIGHT.shape
    return fits and any(repeats_bank(weight.float(), bank, 1e-6) for bank in banks)


def _implied_config(layout: Layout, state: State) -> ModelConfig:
    def shape(key: str, *axes: str) -> tuple[int, ...]:
        if key not in state or state[key].ndim != len(axes):
            raise InputError(f"it lacks {key} of shape [{', '.join(axes)}]")
        return state[key].shape

    groups, size = ModelConfig.groups, PUBLIC_SIZE
    if layout.lfa != "none":
        groups, _, size = shape(layout.their_key("high.mask"), "groups", "size", "size")
    channels = shape(layout.stem_key, "channels", "90", "3", "3")[0]
    network = {"variant": layout.variant, "lfa": layout.lfa, "groups": groups, "channels": channels}
    return ModelConfig.for_size(size, largest_grid(size) or 1, None, **network)


def _why_none(content: Any) -> str:
    if not isinstance(content, Mapping | list | tuple):
        return f"holds a {type(content).__name__}, not a state dict"
    keys = max((list(state) for _, state in _state_dicts(content)), key=len, default=[])
    if any(key.endswith("stages.0.0.weight") for key in keys):
        return (
            "a bare state dict of one of our models, which does not say what network it is for: "
            "build that network, and call its load_state_dict"
        )
    found = f"its first keys are {keys[:3]}" if keys else "it holds no state dict"
    return f"not the weights of S²F-Net or PatchCraft: {found}"
