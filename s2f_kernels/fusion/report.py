"""`fusion_report`: what `fuse` makes of one call of a model."""

import copy
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from s2f_kernels.fused import SelfFusing
from s2f_kernels.fusion.boundaries import needs_no_tape, special_modules
from s2f_kernels.fusion.fuse import Adapters, adapt, check_model
from s2f_kernels.fusion.rules.table import RULES
from s2f_kernels.fusion.tape.lazy import tensors_in
from s2f_kernels.fusion.tape.nodes import NearMiss
from s2f_kernels.fusion.tape.pieces import Found, Piece
from s2f_kernels.fusion.tape.tape import Lessons, Tape
from s2f_kernels.fusion.watching import can_watch, under
from s2f_kernels.modules import out_of_compile, twin_of
from s2f_kernels.patterns import NO_ACTIVATION, RELU

_NAMES_IN_A_LINE = 3
_UNFUSED, _SELF_FUSED = -1, -2  # no node has these keys


@dataclass
class FusionReport:
    """Lines that begin with the name of the module which made the call."""

    fused: list[str] = field(default_factory=list)
    near_misses: list[str] = field(default_factory=list)
    #: Of the time that the call takes without `fuse`, what goes to the parts that are fused.
    share: float = field(default=0.0, compare=False)

    def __str__(self) -> str:
        fused = f"Fused ({self.share:.0%} of the unfused call's time):", *_grouped(self.fused)
        left = "Left to PyTorch:", *_grouped(self.near_misses)
        return "\n".join("\n  ".join(lines) for lines in (fused, left))

    __repr__ = __str__


def _grouped(lines: list[str]) -> list[str]:
    """One line for all modules of which the same is said."""
    groups: dict[str, list[str]] = {}
    for line in dict.fromkeys(lines):
        name, _, text = line.partition(": ")
        groups.setdefault(text, []).append(name)
    return [f"{_listed(names)}: {text}" for text, names in groups.items()] or ["nothing"]


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_A_LINE
    return ", ".join(names[:_NAMES_IN_A_LINE]) + (f" and {more} more" if more > 0 else "")


def fusion_report(model: nn.Module, example: Any) -> FusionReport:
    """Shows what is fused in `model(example)`, and why not for each near miss.

    A tuple is taken as the arguments. The model need not be fused. Copies of it run, so its
    statistics stay as they are, and so does torch's random state.
    """
    return report_with(model, example, lambda _: None)


def report_with(model: nn.Module, example: Any, adapters: Adapters) -> FusionReport:
    check_model(model)
    args, lessons = example if isinstance(example, tuple) else (example,), Lessons()
    tensors = tensors_in(args)
    if not can_watch(tensors) or any(x.dtype == torch.float64 for x in tensors[:1]):
        reason = "no kernels serve this device or dtype, or there is a hook on all modules"
        return FusionReport([], [f"model: {reason}"])

    def second_call(watcher: Callable[[Lessons, nn.Module], Tape]) -> Any:
        for _ in range(2):  # the second is like all later ones
            adapt(twin := _scratch_copy(model), adapters)
            tape, forward = watcher(lessons, twin), partial(twin.forward, *args)
            with torch.random.fork_rng({x.device for x in tensors if x.is_cuda}):
                under(tape, twin, special_modules(twin), forward)
        return tape

    whole = [
        f"{name or 'model'}: all of it, as one of our own models"
        for name, module in out_of_compile(model).named_modules()
        if isinstance(module, SelfFusing) and tensors and module.runs_fused(tensors[0].device)
    ]
    if needs_no_tape(out_of_compile(model)):
        return FusionReport(whole, [], 1.0 if whole else 0.0)
    tape = second_call(_Reporting)
    fused, near_misses = tape.report.fused + whole, list(dict.fromkeys(tape.report.near_misses))
    share = second_call(_Timing).share_of(tape.keys) if fused else 0.0
    return FusionReport(fused, near_misses, share)


def _scratch_copy(model: nn.Module) -> nn.Module:
    """A twin with its own buffers and containers, so that a call leaves the model as it was."""
    twin = twin_of(model)
    for module in twin.modules():
        own = vars(module)
        own.update({k: copy.copy(v) for k, v in own.items() if isinstance(v, dict | list | set)})
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.detach().clone().requires_grad_(buffer.requires_grad))
    return twin


class _Timing(Tape):
    """Puts nothing off, and notes each call's seconds under the key that its node would have."""

    def __init__(self, lessons: Lessons, model: nn.Module) -> None:
        super().__init__(lessons)
        self.seconds: defaultdict[int, float] = defaultdict(float)
        for module in filter(needs_no_tape, model.modules()):
            module.register_forward_pre_hook(lambda *_: self.lap(_UNFUSED))
            module.register_forward_hook(lambda *_: self.lap(_SELF_FUSED))
        self.last = perf_counter()

    def lap(self, key: int) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        before, self.last = self.last, perf_counter()
        self.seconds[key] += self.last - before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.candidates += func in RULES
        self.lap(_UNFUSED)
        result = func(*args, **kwargs or {})
        self.lap(self.candidates if func in RULES else _UNFUSED)
        return result

    def share_of(self, keys: set[int]) -> float:
        self.lap(_UNFUSED)
        return sum(self.seconds[key] for key in {*keys, _SELF_FUSED}) / sum(self.seconds.values())


class _Reporting(Tape):
    def __init__(self, lessons: Lessons, model: nn.Module) -> None:
        super().__init__(lessons)
        self.report = FusionReport()
        self.keys: set[int] = set()  # of the fused nodes
        self.names = {id(module): name for name, module in model.named_modules()}

    def place(self) -> str:
        for frame, _ in traceback.walk_stack(None):
            if name := self.names.get(id(frame.f_locals.get("self"))):
                return name
        return "model"

    def note_miss(self, func: Any, miss: Exception) -> None:
        reason = str(miss).partition("\n")[0]
        if not isinstance(miss, NearMiss):
            reason = f"a call of {func.__name__} is not understood: {type(miss).__name__}: {reason}"
        if reason:
            self.report.near_misses.append(f"{self.place()}: {reason}")

    def note_piece(self, piece: Piece) -> None:
        node, lines = piece.node, self.report.fused
        if piece.is_ours:
            self.keys.update(part.key for part in (node, *piece.skipped))
        for number, layer in enumerate(piece.layers):
            joins = piece.join is not None and number == len(piece.join.inputs)
            join = piece.join.meaning if piece.join and joins else ""
            lines.append(f"{layer.conv.place}: {_parts(layer, join)}")
        if piece.stem:
            lines.append(f"{node.place}: SRM, conv")
        elif piece.is_srm:
            lines.append(f"{node.place}: SRM")
        elif piece.is_energy:
            lines.append(f"{node.place}: spectral energy")
        if piece.why_not:
            place = piece.layers[0].conv.place if piece.layers else node.place
            self.report.near_misses.append(f"{place}: {piece.why_not}")


def _parts(layer: Found, join: str) -> str:
    activation = {RELU: "ReLU", NO_ACTIVATION: ""}.get(layer.bounds, "Hardtanh")
    parts = (
        join,
        layer.stem and "SRM",
        "conv",
        "BatchNorm",
        activation,
        layer.gain and "LFA",
        layer.pooled and "pool",
    )
    return ", ".join(part for part in parts if part)
