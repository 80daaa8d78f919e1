"""`fusion_report`: what `fuse` makes of one call of a model."""

import copy
import sys
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from s2f_kernels.fused import SelfFusing
from s2f_kernels.fusion.boundaries import needs_no_tape, special_modules
from s2f_kernels.fusion.fuse import Adapters, adapt, check_model
from s2f_kernels.fusion.tape.lazy import tensors_in
from s2f_kernels.fusion.tape.runs import Found, Step
from s2f_kernels.fusion.tape.tape import Lessons, Tape
from s2f_kernels.fusion.watching import can_watch, under
from s2f_kernels.modules import twin_of
from s2f_kernels.patterns import NO_ACTIVATION, RELU


@dataclass
class FusionReport:
    """Lines that begin with the name of the module which made the call."""

    fused: list[str] = field(default_factory=list)
    near_misses: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = ("Fused", self.fused), ("Left to PyTorch", self.near_misses)
        return "\n".join(
            f"{title}:\n  " + "\n  ".join(lines or ["nothing"]) for title, lines in parts
        )

    __repr__ = __str__


def fusion_report(model: nn.Module, example: Any) -> FusionReport:
    """Shows what is fused in `model(example)`, and why not for each near miss.

    A tuple is taken as the arguments. The model need not be fused. A copy of it runs, so its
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
    for _ in range(2):  # the second call is like all later ones
        adapt(twin := _scratch_copy(model), adapters)
        tape = _Reporting(lessons, twin)
        with torch.random.fork_rng({x.device for x in tensors if x.is_cuda}):
            forward = partial(twin.forward, *args)
            forward() if needs_no_tape(twin) else under(tape, twin, special_modules(twin), forward)
    for name, module in model.named_modules():
        if isinstance(module, SelfFusing) and tensors and module.runs_fused(tensors[0].device):
            tape.report.fused.append(f"{name or 'model'}: all of it, as one of our own models")
    return FusionReport(tape.report.fused, list(dict.fromkeys(tape.report.near_misses)))


def _scratch_copy(model: nn.Module) -> nn.Module:
    """A twin with its own buffers and containers, so that a call leaves the model as it was."""
    twin = twin_of(model)
    for module in twin.modules():
        own = vars(module)
        own.update({k: copy.copy(v) for k, v in own.items() if isinstance(v, dict | list | set)})
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.detach().clone().requires_grad_(buffer.requires_grad))
    return twin


class _Reporting(Tape):
    def __init__(self, lessons: Lessons, model: nn.Module) -> None:
        super().__init__(lessons)
        self.report = FusionReport()
        self.names = {id(module): name for name, module in model.named_modules()}

    def place(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "_call_impl" and (
                name := self.names.get(id(frame.f_locals["self"]))
            ):
                return name
            frame = frame.f_back
        return "model"

    def note_miss(self, reason: str) -> None:
        self.report.near_misses.append(f"{self.place()}: {reason}")

    def note_step(self, step: Step) -> None:
        node, lines = step.node, self.report.fused
        for number, layer in enumerate(step.layers):
            joins = step.join is not None and number == len(step.join.inputs)
            join = step.join.meaning if step.join and joins else ""
            lines.append(f"{layer.conv.place}: {_parts(layer, join)}")
        if step.stem:
            lines.append(f"{node.place}: SRM, conv")
        elif step.is_srm:
            lines.append(f"{node.place}: SRM")
        elif step.is_energy:
            lines.append(f"{node.place}: spectral energy")
        if step.why_not:
            place = step.layers[0].conv.place if step.layers else node.place
            self.report.near_misses.append(f"{place}: {step.why_not}")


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
