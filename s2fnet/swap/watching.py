"""One call of a fused model: its own forward, under a tape if that is worth its cost."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from s2f_kernels.fused import has_global_hooks, is_traced, serves
from s2fnet.swap.boundaries import guarded, special_modules
from s2fnet.swap.kernels import is_srm
from s2fnet.swap.lazy import Lazy, replaced, tensors_in
from s2fnet.swap.nodes import Kind
from s2fnet.swap.runs import Step
from s2fnet.swap.tape import Lessons, Tape, saved_tensor_hooks, usable

# What watching costs, in the multiplications of a conv that we must take over to repay it.
_COST_OF_A_CALL, _COST_OF_A_LAYER = 2e6, 6e7
_CALLS_AT_REST = 255  # unwatched, after a call that did not repay it
_MOST_SHAPES = 64


@dataclass
class Experience:
    """What a model's earlier calls have shown. No result depends on it."""

    lessons: Lessons = field(default_factory=Lessons)
    rests: dict[Any, int] = field(default_factory=dict)  # by the kind of call
    may_warn: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Experience, ()

    def warn_once(self, model: nn.Module) -> None:
        if self.may_warn:
            self.may_warn = False
            warnings.warn(
                f"s2fnet.fuse found nothing to fuse in {type(model).__name__}, which runs as "
                "before. s2fnet.fusion_report(model, example) shows any near miss.",
                stacklevel=3,
            )


class _Thread(threading.local):
    is_watching = False


_thread = _Thread()


class _Accounting(Tape):
    has_matched = False
    saving = 0.0

    def note_step(self, step: Step) -> None:
        if (
            step.stem
            or is_srm(step.node)
            or any(layer.stem for layer in step.layers)
            or (step.node.kind is Kind.ENERGY and step.skipped)
        ):
            self.has_matched, self.saving = True, float("inf")
        for layer in step.layers:
            self.has_matched = True
            self.saving += (
                layer.conv.shape.numel() * layer.conv.inputs[1][0].numel() - _COST_OF_A_LAYER
            )


def can_watch(tensors: list[Tensor]) -> bool:
    """Tracers get the model's own forward. So does a hook on all modules, which sees every tensor."""
    if (
        _thread.is_watching
        or has_global_hooks()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    ):
        return False
    return not is_traced(_PLAIN) and not any(
        (x.is_floating_point() and not serves(x.device, x.dtype)) or not serves(x.device)
        for x in tensors[:1]
    )


_PLAIN = torch.empty(0, device="cpu")


def watched(
    model: nn.Module, experience: Experience, forward: Callable[[], Any], inputs: Any
) -> Any:
    tensors = tensors_in(inputs)
    if not can_watch(tensors):
        return forward()
    special = special_modules(model)
    # A checkpoint, and a promise to repeat bit for bit, need each call to act like the last.
    repeats = saved_tensor_hooks() is not None or torch.are_deterministic_algorithms_enabled()
    kind = (
        model.training,
        torch.is_grad_enabled(),
        repeats,
        len(special),
        *((x.dtype, x.is_nested or x.shape) for x in tensors),
    )
    for key in (kind, kind[:4]):
        if (rest := experience.rests.get(key, 0)) > 0:
            experience.rests[key] = rest - 1
            return forward()
    tape = _Accounting(None if repeats else experience.lessons)
    result = under(tape, model, special, forward)
    if not tape.has_matched or (not repeats and tape.saving < tape.calls * _COST_OF_A_CALL):
        if len(experience.rests) >= _MOST_SHAPES:  # its shapes vary, and none is any good
            kind = kind[:4]
        experience.rests[kind] = _CALLS_AT_REST
    else:
        experience.rests = {key: rest for key, rest in [*experience.rests.items()][-8:]}
    if tape.has_matched:
        experience.may_warn = False
    elif not special and all(
        x.dtype != torch.float64 and serves(x.device) for x in model.parameters()
    ):
        experience.warn_once(model)
    return result


def under(
    tape: Tape, model: nn.Module, special: list[nn.Module], forward: Callable[[], Any]
) -> Any:
    """The result of `forward`, with real tensors in it and in the modules' attributes."""
    before, _thread.is_watching = _thread.is_watching, True
    try:
        with guarded(special), tape:
            result = forward()
    finally:
        _thread.is_watching = before
        held = tape.close()
    if not held:
        return result
    for owner in (*model.modules(), result):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if type(value) is Lazy:
                vars(owner)[name] = usable(value)
    result = replaced(result, usable)
    return (
        tree_map_only(Lazy, usable, result) if Lazy in map(type, tensors_in([result])) else result
    )
