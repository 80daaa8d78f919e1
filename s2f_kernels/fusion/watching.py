"""One call of a fused model: its own forward, under a tape if that is worth its cost."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from s2f_kernels._torch import has_global_hooks, is_fx_tracing, saved_tensor_hooks
from s2f_kernels.fusion.boundaries import guarded, special_modules
from s2f_kernels.fusion.rules.synchronised import synchronising
from s2f_kernels.fusion.tape.lazy import tensors_in
from s2f_kernels.fusion.tape.pieces import Piece
from s2f_kernels.fusion.tape.tape import Lessons, Tape
from s2f_kernels.ops.dispatch import serves
from s2f_kernels.ops.fused_pass.traced import is_traced
from s2f_kernels.patterns import shared_group

# What watching costs, in the multiplications of a conv that we must take over to repay it.
_COST_OF_A_CALL, _COST_OF_A_LAYER = 4e6, 1.5e8
_CALLS_AT_REST = 255  # unwatched, after a call that did not repay it
_PLAIN = torch.empty(0, device="cpu")


@dataclass
class Experience:
    """What a model's earlier calls have shown. No result depends on it."""

    lessons: Lessons = field(default_factory=Lessons)
    rests: dict[Any, int] = field(default_factory=dict)  # calls left, in each situation
    may_warn: bool = True

    def is_resting(self, situation: Any) -> bool:
        if left := self.rests.get(situation, 0):
            self.rests[situation] = left - 1
        return left > 0


def warn_of_no_match(model: nn.Module) -> None:
    warnings.warn(
        f"fuse found nothing to fuse in {type(model).__name__}, which runs as before. "
        "fusion_report(model, example) shows any near miss.",
        stacklevel=4,
    )


class _Thread(threading.local):
    is_watching = False


_thread = _Thread()


class _Accounting(Tape):
    has_matched = False
    saving = 0.0

    def note_piece(self, piece: Piece) -> None:
        if piece.filters:
            self.has_matched, self.saving = True, float("inf")
        for layer in piece.layers:
            self.has_matched = True
            self.saving += (
                layer.conv.shape.numel() * layer.conv.inputs[1][0].numel() - _COST_OF_A_LAYER
            )


def can_watch(tensors: list[Tensor]) -> bool:
    """A hook on all modules would see lazy tensors."""
    served = all(serves(x.device) for x in tensors[:1])
    return served and not (_thread.is_watching or has_global_hooks())


def watched(
    model: nn.Module, experience: Experience, forward: Callable[[], Any], inputs: Any
) -> Any:
    tensors = tensors_in(inputs)
    if is_traced(_PLAIN) or is_fx_tracing():
        # Other tracers' graphs could not check the bank, and ONNX has none of our operators.
        exports = torch.compiler.is_exporting() and not torch.onnx.is_in_onnx_export()
        if exports and can_watch(tensors):
            return under(Tape(None), model, special_modules(model), forward)
        return forward()
    if not can_watch(tensors):
        # Other processes may have no such hook, and count on our collectives.
        with synchronising(special_modules(model) if has_global_hooks() else ()):
            return forward()
    # Each call must act like the last under a checkpoint, and when it must repeat bit for bit.
    repeats = saved_tensor_hooks() is not None or torch.are_deterministic_algorithms_enabled()
    sizes = frozenset((x.dtype, x.numel().bit_length()) for x in tensors)  # few, for any data
    situation = model.training, torch.is_grad_enabled(), repeats, sizes
    if not dist.is_initialized() and experience.is_resting((situation, 0)):
        return forward()  # without the search below
    special = special_modules(model)
    talks = any(map(shared_group, special))  # other processes count on its collectives
    if not talks and experience.is_resting((situation, len(special))):  # until a hook is removed
        return forward()
    tape = _Accounting(None if repeats or talks else experience.lessons)
    result = under(tape, model, special, forward)
    if not (tape.has_matched and (repeats or tape.saving > tape.calls * _COST_OF_A_CALL)):
        experience.rests[situation, len(special)] = _CALLS_AT_REST
    if tape.has_matched:
        experience.may_warn = False
    elif experience.may_warn and all(x.numel() for x in tensors):
        # A device or dtype without kernels is no reason to warn.
        experience.may_warn = False
        if all(serves(x.device, x.dtype) for x in model.parameters()):
            warn_of_no_match(model)
    return result


def under(
    tape: Tape, model: nn.Module, special: list[nn.Module], forward: Callable[[], Any]
) -> Any:
    before, _thread.is_watching = _thread.is_watching, True
    try:
        with guarded(special), synchronising(special):
            return tape.watch(forward, model.modules())
    finally:
        _thread.is_watching = before
