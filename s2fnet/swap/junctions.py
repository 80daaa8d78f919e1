"""Checks what a model's own code does between its blocks, to name the place where it differs."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from s2f_kernels import reference, spectral_energy, srm
from s2f_kernels.nn import channel_gain
from s2fnet.models.layouts import Layout
from s2fnet.swap.checks import FuseError
from s2fnet.swap.parts import find, wiring_of


class Trace(NamedTuple):
    """Of one forward pass, by path: what each block took and gave, and who else was called."""

    inputs: dict[str, list[Tensor]]
    outputs: dict[str, list[Tensor]]
    called: set[str]


@contextmanager
def tracing(model: nn.Module, layout: Layout) -> Iterator[Trace]:
    trace = Trace(defaultdict(list), defaultdict(list), set())

    def record(into: list[Tensor], x: Tensor) -> None:
        into.append(x.detach().clone())  # later code may work in place

    def on_input(path: str, _: Any, args: tuple[Tensor]) -> None:
        record(trace.inputs[path], args[0])

    def on_output(path: str, _: Any, __: Any, output: Tensor) -> None:
        record(trace.outputs[path], output)

    def on_call(path: str, *_: Any) -> None:
        trace.called.add(path)

    with ExitStack() as hooks:
        known = {find(model, layout.srm)}
        for path in {*layout.stems, *layout.stages, layout.head}:
            block = find(model, path)
            layers = [block] if path == layout.head else block[: len(block) // 3 * 3]
            last = layers[-1 if path == layout.head else -2]  # one ReLU may serve many layers
            hooks.enter_context(block.register_forward_pre_hook(partial(on_input, path)))
            hooks.enter_context(last.register_forward_hook(partial(on_output, path)))
            known |= {block, *layers}
        for path, module in model.named_modules():
            if path and module not in known:
                hooks.enter_context(module.register_forward_pre_hook(partial(on_call, path)))
        yield trace


def junctions(
    model: nn.Module, layout: Layout, views: Tensor, trace: Trace, logits: Tensor
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """In the order of the data: a step's name, what the model made of it, and what we would."""
    wiring = wiring_of(model, layout, views)

    def next_call(path: str) -> tuple[Tensor, Tensor]:
        if not trace.inputs[path] or not trace.outputs[path]:
            raise FuseError(f"its forward calls {path} less often than the public model's does")
        return trace.inputs[path].pop(0), trace.outputs[path].pop(0)

    branches = []
    for path, branch in zip(layout.stems, wiring.branches, strict=True):
        taken, given = next_call(path)
        yield f"the SRM step ({layout.srm}) before {path}", taken, srm(views[:, branch.view])
        x = branch.layers[2](given)
        if branch.gate is not None:
            energy = spectral_energy(x, branch.gate.mask, per_channel=True)
            x = x * channel_gain(energy, *branch.gate)[..., None, None]
        branches.append(x)
    expected = branches[0] - branches[1] if wiring.subtract else torch.cat(branches, dim=1)
    step = "the join of the two views"
    if layout.gates:
        step = f"LFA ({layout.gates[0][0].rpartition('.')[0]}) or {step}"
    for path in layout.stages:
        taken, given = next_call(path)
        yield f"{step} before {path}", taken, expected
        step, expected = "the pooling", reference.average_pool(given.relu())
    features, output = next_call(layout.head)
    yield f"the global mean before {layout.head}", features, given.relu().mean((2, 3))
    yield f"what follows {layout.head}", logits, output
