"""The tensor that stands for a call that has been put off, and its place in autograd's graph.

Most lazy tensors are replaced by real ones, and their own history is never used. It is there for
those that stay: one that reaches a custom autograd Function, which asks nobody, and one that is
needed after a fused chain has skipped it. That history runs each call again, in PyTorch.
"""

import sys
import weakref
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from s2f_kernels._torch import (
    is_batched,
    is_transformed,
    keeping_versions,
    keeps_graph,
    schema_of,
    without_data,
    without_subclass_functions,
    without_torch_function,
    without_transforms,
)
from s2f_kernels.fusion.tape.nodes import Kind, Node, final, nothing, unrecorded


class Lazy(Tensor):
    """The model's code may set attributes on it too, so ours have a prefix."""

    s2f_node: Node
    s2f_tape: Any
    s2f_actual: Tensor | None = None  # the real tensor, once there is one
    s2f_kept: Tensor | None = None  # its values, if it stays

    def __getattr__(self, name: str) -> Any:
        """The model's attributes move to the real tensor, where a hook may also set some."""
        if type(self.s2f_actual) is Tensor:
            return getattr(self.s2f_actual, name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __delattr__(self, name: str) -> None:
        object.__delattr__(usable(self), name)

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
        tapes = [x.s2f_tape for x in tensors_in((args, kwargs)) if type(x) is Lazy]
        if tapes:
            return tapes[0].handle(func, args, kwargs)
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def settled(lazy: Lazy) -> Tensor:
            with torch.overrides.enable_reentrant_dispatch():
                return lazy.s2f_tape.data_for_dispatch(lazy, schema_of(func).is_mutable)

        args, kwargs = replaced((args, kwargs or {}), settled)
        with without_torch_function():
            return func(*args, **kwargs)


def stays(lazy: Lazy) -> bool:
    """Whether it is part of autograd's graph, where nothing may replace it."""
    return lazy.s2f_kept is not None


def is_empty(lazy: Lazy) -> bool:
    return lazy.s2f_actual is None and lazy.s2f_kept is None


def usable(x: Tensor) -> Tensor:
    """The real tensor, if there is one."""
    if type(x) is not Lazy or x.s2f_actual is None:
        return x
    for name in vars(x).keys() - _OWN_FIELDS:
        vars(x.s2f_actual)[name] = vars(x).pop(name)
    return x.s2f_actual


def data_of(x: Tensor) -> Tensor:
    """A real tensor with its values. A lazy one must have been settled."""
    return usable(x) if type(x) is not Lazy or x.s2f_kept is None else x.s2f_kept


_OWN_FIELDS = frozenset(Lazy.__annotations__)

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


def replaced(value: Any, replace: Any, of_type: type = Lazy) -> Any:
    """With each tensor of this type replaced. A container that holds none is not copied."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, of_type):
        return replace(value)
    is_named = isinstance(value, tuple) and hasattr(type(value), "_make")
    if not (is_named or type(value) in (list, tuple, dict)):
        return value
    if not any(isinstance(x, of_type) for x in tensors_in(value)):
        return value
    if type(value) is dict:
        return {key: replaced(item, replace, of_type) for key, item in value.items()}
    items = [replaced(item, replace, of_type) for item in value]
    return type(value)._make(items) if is_named else type(value)(items)


def make_real_in(container: Any, depth: int = 1) -> None:
    """In place, in a dict or a list, and in those that it holds, such as a module's buffers."""
    entries = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in list(entries):
        if type(value) is Lazy:
            container[key] = usable(value)
        elif depth and isinstance(value, (dict, list)) and value:
            make_real_in(value, depth - 1)


def stand_in(node: Node, tape: Any) -> Lazy:
    """A new lazy tensor, or for a call in place the one that it changes."""
    inputs = [x.lazy() if isinstance(x, Node) else x for x in node.inputs]
    if node.requires_grad:
        lazy, node.history = _Replayed.apply(node, node.in_place, *inputs)
    else:
        lazy = inputs[0] if node.in_place else without_data(Lazy, node)
    if node.in_place:
        node.parents[0].lazy = nothing
    lazy.s2f_node, lazy.s2f_tape = node, tape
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
        ctx.upstream = [x.history if x.value is None else x.value for x in node.parents]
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
        node, upstream, needs = ctx.node, ctx.upstream, ctx.needs_input_grad[2:]
        if not keeps_graph():
            ctx.node = ctx.upstream = None
        if not arrived:
            return (None,) * (2 + len(needs))
        if node is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        with without_transforms() if is_transformed() else nullcontext():
            pairs = zip(node.recomputed_inputs(), needs, strict=True)
            inputs = [x.detach().requires_grad_() if needed else x for x, needed in pairs]
            with node.modes.restored():
                output = node.call(*inputs)
            if node.revived.is_set and node.data is not None and node.kind is Kind.CLAMP:
                output.data.copy_(node.data)  # the model may have changed what PyTorch would save
        leaves = [x for x, needed in zip(inputs, needs, strict=True) if needed]
        found = torch.autograd.grad(output, leaves, sum(arrived[1:], arrived[0]))
        upstream = [*upstream, *(x.lazy() for x in node.parents), *node.real_inputs]
        gradients = iter(final(found, *arrived, *upstream))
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
    """Sends a fused chain's gradient through the tensors that it skipped, if one was used later.

    So it does if the chain's own output is among them and was written to, and for a batch of
    gradients, as in a vectorised Jacobian, which our kernels cannot take.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, history: Tensor, skipped: list[Node]) -> Tensor:
        ctx.skipped = [node.revived for node in skipped]
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        used = any(x.is_set for x in ctx.skipped) or (grad is not None and is_batched(grad))
        return (None, grad, None) if used else (grad, None, None)
