"""Runs a model's own forward and the fused one on a copy, and refuses any difference."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from s2f_kernels.fused import needs_sums
from s2fnet.models.layouts import PUBLIC_SIZE, Layout
from s2fnet.runtime.devices import CPU
from s2fnet.runtime.precision import float32_mode
from s2fnet.swap.checks import FuseError
from s2fnet.swap.junctions import junctions, tracing
from s2fnet.swap.parts import find, fused_forward
from s2fnet.swap.specimen import specimen_of

_VALUE_TOLERANCE = 2e-5
_GRADIENT_TOLERANCE = 2e-2
_ATTEMPTS = 3


class _GradientDiffers(FuseError):
    pass


class _Outcome(NamedTuple):
    values: dict[str, Tensor]
    gradients: dict[str, Tensor | None]


def probe(model: nn.Module, layout: Layout, forward: Callable[..., Any]) -> set[str]:
    """Raises FuseError, or returns the paths of the other modules that `forward` calls."""
    called: set[str] = set()
    with _isolated(model):
        for training in (False, True):
            for attempt in range(_ATTEMPTS):
                torch.default_generator.manual_seed(attempt)
                try:
                    called |= _compare(specimen_of(model, layout), layout, forward, training)
                    break
                except _GradientDiffers:
                    # A ReLU that rounding flips moves gradients once. An edit moves them always.
                    if attempt + 1 == _ATTEMPTS:
                        raise
                except FuseError:
                    raise
                except Exception as error:
                    raise FuseError(
                        f"probing a float32 copy of it on the CPU raised {error!r}"
                    ) from error
    return called


def _compare(
    model: nn.Module, layout: Layout, forward: Callable[..., Any], training: bool
) -> set[str]:
    model.train(training)
    mode = f"in {'train' if training else 'eval'} mode"
    with torch.no_grad():  # logits of both signs, so that no clamp hides
        find(model, layout.head).weight.mul_(-1 if training else 1)
    size = find(model, layout.gates[0][0]).shape[-2:] if layout.gates else (PUBLIC_SIZE,) * 2
    views = torch.randn(2, 2, 3, *size)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    with _refusing_side_effects(model, mode), tracing(model, layout) as trace:
        logits = forward(model, views.clone())
    if not isinstance(logits, Tensor):
        raise FuseError(f"its forward returns a {type(logits).__name__} {mode}, not a tensor")
    with torch.no_grad():
        for step, got, expected in junctions(model, layout, views, trace, logits):
            if difference := _difference(got, expected, _VALUE_TOLERANCE):
                raise FuseError(f"{step} differs from what we fuse, {mode}: {difference}")
    theirs = _outcome(model, logits)
    model.load_state_dict(buffers, strict=False)
    ours = _outcome(model, fused_forward(model, layout, views))

    for name, value in theirs.values.items():
        if difference := _difference(value, ours.values[name], _VALUE_TOLERANCE):
            raise FuseError(f"{name} differs from what we fuse, {mode}: {difference}")
    # Last layer first: the edit lies just after the first parameter whose gradient is wrong.
    for name, gradient in reversed(theirs.gradients.items()):
        if _is_cancelled_bias(model, name):
            continue
        if difference := _difference(gradient, ours.gradients[name], _GRADIENT_TOLERANCE):
            raise _GradientDiffers(f"the gradient of {name} differs {mode}: {difference}")
    return trace.called


def _outcome(model: nn.Module, logits: Tensor) -> _Outcome:
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    loss = (logits * torch.tensor([[1.0], [-0.4]])).sum()
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    values = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return _Outcome({"the output": logits} | values, dict(zip(parameters, gradients, strict=True)))


def _is_cancelled_bias(model: nn.Module, name: str) -> bool:
    """Batch statistics cancel the bias of the conv before them: its gradient is rounding noise."""
    path, _, kind = name.rpartition(".")
    conv, block = find(model, path), find(model, path.rpartition(".")[0])
    if kind != "bias" or type(conv) is not nn.Conv2d or type(block) is not nn.Sequential:
        return False
    following = dict(pairwise(block)).get(conv)
    return isinstance(following, nn.BatchNorm2d) and needs_sums(following)


def _difference(got: Tensor | None, expected: Tensor | None, tolerance: float) -> str | None:
    if got is None or expected is None:
        return None if got is expected else "only one of the two passes has it"
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}"
    if torch.equal(got, expected):
        return None
    got, expected = got.detach().float(), expected.detach().float()
    error = float((got - expected).norm() / expected.norm())
    return None if error <= tolerance else f"relative error {error:.1e}"


@contextmanager
def _refusing_side_effects(model: nn.Module, mode: str) -> Iterator[None]:
    """One pass shows neither an edit that acts now and then, nor a result kept for later."""

    def attributes() -> dict[str, Any]:
        modules = model.named_modules(prefix="model")
        return {f"{path}.{k}": v for path, module in modules for k, v in vars(module).items()}

    def sizes(values: dict[str, Any]) -> dict[str, int]:
        return {name: len(v) for name, v in values.items() if type(v) in (list, dict)}

    def generators() -> bytes:
        return pickle.dumps(
            (torch.get_rng_state().numpy(), random.getstate(), np.random.get_state())
        )

    before, drawn = attributes(), generators()
    sizes_before = sizes(before)
    yield
    if generators() != drawn:
        raise FuseError(f"its forward draws random numbers {mode}, as dropout does")
    after = attributes()
    for name, value in after.items():
        if before.get(name) is not value or sizes({name: value}).get(name) != sizes_before.get(
            name
        ):
            raise FuseError(f"its forward stores {name} {mode}, which the fused pass would not")


@contextmanager
def _isolated(model: nn.Module) -> Iterator[None]:
    """Plain float32 autograd on the CPU whatever the caller has set, with all state put back."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.device("cpu"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(float32_mode("fp32", CPU, fused=False))
        for buffer in model.buffers():  # a closure in the copy still calls the original's layers
            stack.callback(_put_back, buffer, buffer.clone())
        yield


def _put_back(buffer: Tensor, value: Tensor) -> None:
    if not torch.equal(buffer, value):
        buffer.data.copy_(value)
