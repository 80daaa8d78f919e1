"""The tensor that stands for a call that has been put off, and its place in autograd's graph.

Most lazy tensors are replaced by real ones, and their own history is never used. It is there for
those that stay: one that reaches a custom autograd Function, which asks nobody, and one that is
needed after a fused run has skipped it. That history runs each call again, in PyTorch.
"""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from s2f_kernels._torch import (
    keeping_versions,
    keeps_graph,
    schema_of,
    without_data,
    without_subclass_functions,
    without_torch_function,
)
from s2f_kernels.fusion.tape.nodes import Kind, Node, nothing, unrecorded
from s2f_kernels.ops.dispatch import no_second_derivative


class Lazy(Tensor):
    node: Node
    tape: Any
    actual: Tensor | None = None  # the real tensor, once there is one
    kept: Tensor | None = None  # its values, if it stays

    @property
    def stays(self) -> bool:
        """Whether it is part of autograd's graph, where nothing may replace it."""
        return self.kept is not None

    def detach(self) -> Tensor:
        """nn.Parameter(self) demands one of this class, and then sets `_is_param` on it."""
        data = super().detach()
        if sys._getframe(1).f_code is not nn.Parameter.__new__.__code__:
            return data
        parameter: Any = nn.Parameter(data)

        def disguised(requires_grad: bool) -> Tensor:
            del parameter.requires_grad_
            parameter.requires_grad_(requires_grad).__class__ = Lazy
            return parameter

        parameter.requires_grad_ = disguised
        return parameter

    _is_param = property(
        lambda self: False, lambda self, _: setattr(self, "__class__", nn.Parameter)
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tapes = [x.tape for x in tensors_in((args, kwargs)) if type(x) is Lazy]
        if tapes:
            return tapes[0].run(func, args, kwargs)
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def data_of(lazy: Lazy) -> Tensor:
            with torch.overrides.enable_reentrant_dispatch():
                return lazy.tape.data_for_dispatch(lazy, schema_of(func).is_mutable)

        args, kwargs = replaced((args, kwargs or {}), data_of)
        with without_torch_function():
            return func(*args, **kwargs)


OWN_FIELDS = frozenset({"node", "tape", "actual", "kept"})  # of a lazy tensor

# Most arguments are of these types, and `isinstance` is slow to say no.
_ATOMS = frozenset({int, float, bool, str, type(None)})


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values.values() if isinstance(values, dict) else values:
        if type(value) in _ATOMS:
            continue
        if isinstance(value, (tuple, list, dict)):
            found += tensors_in(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def replaced(value: Any, replace: Any, kind: type = Lazy) -> Any:
    """With each tensor of this kind replaced. A container that holds none is not copied."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, kind):
        return replace(value)
    is_named = isinstance(value, tuple) and hasattr(type(value), "_make")
    if not (is_named or type(value) in (list, tuple, dict)):
        return value
    if not any(isinstance(x, kind) for x in tensors_in(value)):
        return value
    if type(value) is dict:
        return {key: replaced(item, replace, kind) for key, item in value.items()}
    items = [replaced(item, replace, kind) for item in value]
    return type(value)._make(items) if is_named else type(value)(items)


def stand_in(node: Node, tape: Any) -> Lazy:
    """A new lazy tensor, or for a call in place the one that it changes."""
    inputs = [x.lazy() if isinstance(x, Node) else x for x in node.inputs]
    if node.requires_grad:
        lazy, node.history = _Replayed.apply(node, node.in_place, *inputs)
    else:
        lazy = inputs[0] if node.in_place else without_data(Lazy, node)
    if node.in_place:
        node.parents[0].lazy = nothing
    lazy.node, lazy.tape = node, tape
    node.lazy = weakref.ref(lazy)
    return lazy


def reroot(nodes: list[Node]) -> None:
    """Lets their history begin at the real tensors that have been computed since they were made."""
    for node in sorted(nodes, key=lambda node: node.key):
        if node.requires_grad and not node.is_rerooted:
            inputs = [_in_graph(x) if isinstance(x, Node) else x for x in node.inputs]
            node.history, node.is_rerooted = _Replayed.apply(node, False, *inputs)[1], True
            if (lazy := node.lazy()) is not None:
                follow(lazy, node.history)


def _in_graph(node: Node) -> Tensor | None:
    return next((x for x in (node.value, node.lazy(), node.history) if x is not None), None)


class _Replayed(Function):
    @staticmethod
    def forward(ctx: Any, node: Node, in_place: bool, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.node = node
        ctx.set_materialize_grads(False)
        if in_place:
            ctx.mark_dirty(inputs[0])
        # The second output outlives the lazy tensor, which must die when the model drops it.
        with unrecorded():
            history = torch.empty_strided(
                node.shape, [0] * node.ndim, dtype=node.dtype, device=node.device
            )
        return inputs[0] if in_place else without_data(Lazy, node), history

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        arrived = [grad for grad in grads if grad is not None]
        node, needs = ctx.node, ctx.needs_input_grad[2:]
        if not keeps_graph():
            ctx.node = None
        if not arrived:
            return (None,) * (2 + len(needs))
        if node is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        if torch.is_grad_enabled():
            no_second_derivative("A fused layer's backward")
        pairs = zip(node.recomputed_inputs(), needs, strict=True)
        inputs = [x.detach().requires_grad_() if needed else x for x, needed in pairs]
        leaves = [x for x, needed in zip(inputs, needs, strict=True) if needed]
        with node.modes.restored():
            output = node.call(*inputs)
        if node.revived.is_set and node.data is not None and node.kind is Kind.CLAMP:
            output.data.copy_(node.data)  # the model may have changed what PyTorch would have saved
        gradients = iter(torch.autograd.grad(output, leaves, sum(arrived[1:], arrived[0])))
        return None, None, *(next(gradients) if needed else None for needed in needs)


def follow(lazy: Lazy, real: Tensor) -> None:
    """Gives a lazy tensor the history of its real one. A checkpoint may have saved it."""
    with keeping_versions(lazy):
        _Following.apply(lazy, real)


class _Following(Function):
    @staticmethod
    def forward(ctx: Any, lazy: Lazy, real: Tensor) -> Tensor:
        ctx.mark_dirty(lazy)
        ctx.set_materialize_grads(False)
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad


class Detour(Function):
    """Sends a fused run's gradient through the tensors that it skipped, if one was used later.

    So it does if the run's own output is among them, and was written to.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, history: Tensor, skipped: list[Node]) -> Tensor:
        ctx.skipped = [node.revived for node in skipped]
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        used = any(revived.is_set for revived in ctx.skipped)
        return (None, grad, None) if used else (grad, None, None)
