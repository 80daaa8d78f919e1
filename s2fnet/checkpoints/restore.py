"""A model from a config and stored weights, which must fit it exactly."""

from collections.abc import Callable

from s2fnet.checkpoints.formats import State
from s2fnet.models.config import ModelConfig
from s2fnet.models.detector import Detector
from s2fnet.models.networks import build
from s2fnet.runtime.errors import InputError

_SHOWN_FAULTS = 3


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


def check_finite(model: Detector) -> None:
    for key, value in model.state_dict().items():
        if not value.isfinite().all():
            raise InputError(f"{key} holds NaN or infinite values")


def _check_room(config: ModelConfig, stored_values: int) -> None:
    """A wrong number in a small file must not make us allocate a huge model."""
    if config.lfa != "none" and config.groups * config.size**2 > stored_values:
        raise InputError(f"it lacks masks of shape {[config.groups, config.size, config.size]}")
    if 9 * config.channels**2 > stored_values:
        raise InputError(f"it lacks the weights of convs with {config.channels} channels")
