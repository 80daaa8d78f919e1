"""Watches one call of a model. It puts off what we recognise until a real tensor is needed."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from s2f_kernels._torch import (
    FakeTensor,
    FunctionalTensor,
    has_symbolic_sizes,
    inside_a_function,
    is_transformed,
    memory_of,
    saved_tensor_hooks,
    set_grad_enabled,
    tree_leaves,
    tree_map_only,
    version_of,
    without_subclass_functions,
    without_torch_function,
    without_transforms,
)
from s2f_kernels.fusion.rules.synchronised import shared_batch_norm
from s2f_kernels.fusion.rules.table import OPENERS, RULES, Rule
from s2f_kernels.fusion.tape.effects import (
    SHARING,
    Effect,
    effect_of,
    is_unwatched,
    note_output,
    note_sharing,
    written_by,
)
from s2f_kernels.fusion.tape.launching import launch
from s2f_kernels.fusion.tape.lazy import (
    Detour,
    Lazy,
    data_of,
    follow,
    is_empty,
    make_real_in,
    replaced,
    reroot,
    stand_in,
    stays,
    tensors_in,
    usable,
)
from s2f_kernels.fusion.tape.nodes import (
    Kind,
    NearMiss,
    Node,
    ancestry,
    laid_out,
    update_statistics,
)
from s2f_kernels.fusion.tape.pieces import Piece, pieces_for
from s2f_kernels.ops.dispatch import serves, uncompiled
from s2f_kernels.ops.fused_pass.traced import is_traced

_PLAIN_TYPES = Tensor, nn.Parameter, FakeTensor, FunctionalTensor


@dataclass
class Lessons:
    """The keys of nodes that earlier calls needed after all. They change the speed alone."""

    wanted: set[int] = field(default_factory=set)  # a fused chain had skipped it
    at_once: set[int] = field(default_factory=set)  # it went where we are not asked for it


class Tape(TorchFunctionMode):
    """Without lessons, it skips no layer's output that the model holds, on any call."""

    def __init__(self, lessons: Lessons | None) -> None:
        super().__init__()
        self.lessons, self.is_careful = lessons or Lessons(), lessons is None
        self.calls = self.candidates = 0  # all that it has seen, and those that have a rule
        self.nodes: list[weakref.ref[Node]] = []
        self.updates: list[Node] = []  # BatchNorms that have yet to change their statistics
        self.updated: set[int] = set()  # the memory of those
        self.shared: list[Node] = []  # BatchNorms that have yet to talk to other processes
        self.read: set[int] = set()  # the memory of the nodes' real inputs
        self.outputs: weakref.WeakSet[Any] = weakref.WeakSet()  # the pieces' storages
        self.hooks, self.in_inference = saved_tensor_hooks(), torch.is_inference_mode_enabled()
        self.in_function = inside_a_function()
        self.stream: Any = None

    def note_piece(self, piece: Piece) -> None:
        """For subclasses."""

    def note_miss(self, func: Any, miss: Exception) -> None:
        """For subclasses."""

    def place(self) -> str:
        """For subclasses: where in the model we are."""
        return ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a part of the model, which is left to it
            return func(*args, **kwargs or {})
        self.calls += 1
        rule = RULES.get(func)
        self.candidates += rule is not None
        if not self.nodes and rule not in OPENERS and Lazy not in types and func not in SHARING:
            return func(*args, **kwargs or {})
        return self.handle(func, args, kwargs or {}, rule)

    @uncompiled
    def handle(self, func: Any, args: Any, kwargs: dict[str, Any], rule: Rule | None = None) -> Any:
        """Puts a call off, or makes it on real tensors once all that it could disturb is done."""
        effect = effect_of(func)
        with without_torch_function():
            if args and type(args[0]) is Lazy and _is_foretold(effect, args[0].s2f_node):
                return func(usable(args[0]), *args[1:], **kwargs)
            tensors = tensors_in((args, kwargs))
            lazies = [x for x in tensors if type(x) is Lazy]
            may_match = rule is not None and (lazies or (tensors and rule in OPENERS))
            if may_match and (result := self._put_off(func, args, kwargs, tensors)) is not None:
                return result
            if func is shared_batch_norm:
                self._compute([])  # all processes must exchange their sums in the model's order
            if func is set_grad_enabled and torch.compiler.is_exporting():
                self.settle(self._held())  # a program cannot go back to the earlier setting
            if effect not in (Effect.DESCRIBES, Effect.TELLS_STRIDES):
                self._update_statistics_in(tensors)
            if lazies:
                self.settle(lazies)
                real = data_of if effect is Effect.EXPOSES else usable
                args, kwargs = replaced((args, kwargs), real)
            if written := written_by(effect, args, kwargs):
                self.before_writing(written)
            if func in SHARING:
                note_sharing(func, args[0])
        if lazies and Lazy in map(type, (*filter(stays, lazies), *tensors_in((args, kwargs)))):
            with without_subclass_functions():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if written and torch.is_grad_enabled():
            self._after_writing(lazies)
        # A call that returns its argument, as one in place does, must return that very object.
        return lazies[0] if lazies and result is lazies[0].s2f_actual is not None else result

    def _put_off(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Tensor | None:
        """The call's lazy result, or None if PyTorch must run it now."""
        node = self._recognised(func, args, kwargs, tensors)
        if node is None or node.is_held:  # a call that changes nothing gives its input's node
            return None if node is None else node.lazy()
        if any(is_unwatched(x, self.outputs) for x in _updated_by(node)):
            return None
        if unwatched := [x for x in node.real_inputs if is_unwatched(x, self.outputs)]:
            # A copy differs only where PyTorch would keep the memory for its backward pass. For a
            # weight that is worth it, since one look through NumPy marks it for good.
            is_kept = node.modes.grad and node.has_history
            if is_kept and not all(isinstance(x, nn.Parameter) for x in unwatched):
                return None
            copies = {id(x): x.clone() for x in unwatched}
            args, kwargs = replaced((args, kwargs), lambda x: copies.get(id(usable(x)), x), Tensor)
            if (node := self._recognised(func, args, kwargs, tensors)) is None:
                return None
        self._update_statistics_in(node.real_inputs)
        if statistics := _updated_by(node):
            self.before_writing(statistics)
        if _talks(node) and not {*self.shared} <= {*ancestry(node)}:
            self._compute([])  # a fused chain could take its branches in another order
        for parent in node.parents:
            loses_history = parent.requires_grad and not node.modes.grad
            if parent.value is not None or parent.skipped or loses_history:
                return None
        self._record(node)
        lazy = stand_in(node, self)
        if node.key in self.lessons.at_once:
            self.settle([lazy])
        return usable(lazy)

    def _recognised(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Node | None:
        if not self._may_put_off(device := tensors[0].device):
            return None
        for x in tensors:
            if not (self._is_pending(x) or _is_plain(usable(x), device)):
                return None
        args, kwargs = replaced(
            (args, kwargs), lambda x: x.s2f_node if self._is_pending(x) else usable(x)
        )
        try:
            return RULES[func](*args, **kwargs)
        except (NearMiss, TypeError, ValueError, LookupError, AttributeError, RuntimeError) as miss:
            self.note_miss(func, miss)  # PyTorch knows more spellings, and names any mistake
        return None

    def _record(self, node: Node) -> None:
        node.key, node.place = self.candidates, self.place()
        node.wanted = node.key in self.lessons.wanted
        node.requires_grad = node.modes.grad and node.has_history
        node.versions = [version_of(x) for x in node.inputs]
        for parent in node.parents:
            parent.uses += 1
        self.nodes.append(weakref.ref(node))
        self.read.update(map(memory_of, node.real_inputs))
        if _talks(node):
            self.shared.append(node)
        if statistics := _updated_by(node):
            self.updates.append(node)
            self.updated.update(map(memory_of, statistics))

    def _is_pending(self, x: Tensor) -> bool:
        return type(x) is Lazy and x.s2f_tape is self and is_empty(x) and not x.s2f_node.skipped

    def _may_put_off(self, device: torch.device) -> bool:
        """Not inside a checkpoint, which runs its part again without us."""
        elsewhere = (inside_a_function(), saved_tensor_hooks()) != (self.in_function, self.hooks)
        if elsewhere or not serves(device):
            return False
        if device.type == "cuda":
            self.stream = self.stream or torch.cuda.current_stream(device)
            if torch.cuda.current_stream(device) != self.stream:
                return False
        return self.in_inference == torch.is_inference_mode_enabled()

    def settle(self, lazies: list[Lazy], is_unasked: bool = False) -> None:
        """Gives each lazy tensor a real one, or data of its own if it must stay."""
        is_unasked = (is_unasked or inside_a_function()) and not torch.compiler.is_exporting()
        for lazy in lazies:
            if lazy.s2f_tape is not self:
                lazy.s2f_tape.settle([lazy], is_unasked)
        lazies = [lazy for lazy in lazies if lazy.s2f_tape is self]
        if pending := [lazy.s2f_node for lazy in lazies if self._is_pending(lazy)]:
            self._compute(pending)
        for lazy in lazies:
            node = lazy.s2f_node
            if is_empty(lazy):
                self.lessons.wanted.add(node.key)
                node.revived.is_set = True
                with self._as_at_the_start():
                    data = node.recomputed()
                self.read.add(memory_of(data))
                if lazy.requires_grad:
                    lazy.s2f_kept = data
                else:
                    lazy.s2f_actual = data
            if is_unasked and lazy.requires_grad and lazy.s2f_actual is not None:
                self.lessons.at_once.add(node.key)
                lazy.s2f_kept = lazy.s2f_actual.detach()
                lazy.s2f_actual = None

    @uncompiled
    def data_for_dispatch(self, lazy: Lazy, is_written: bool) -> Tensor:
        with without_torch_function():
            self.settle([lazy], is_unasked=True)
            if is_written:
                self.before_writing([lazy])
            return data_of(lazy)

    def _compute(self, wanted: list[Node]) -> None:
        """Also all that follows a BatchNorm in training, so that statistics change in order."""
        pending = [node for node in self._living() if node.value is None and not node.skipped]
        updating = {*self.updates, *self.shared}
        for node in pending:
            if any(parent in updating for parent in node.parents):
                updating.add(node)
            if self.is_careful and node.is_held and not _can_be_made_up(node):
                node.wanted = True
        for node in wanted:
            node.wanted = True
        used = {parent for node in pending for parent in node.parents}
        pieces = pieces_for(
            wanted + [node for node in pending if node in updating and node not in used]
        )
        with self._as_at_the_start(), _statistics_in_order(self.updates):
            self.updates, self.shared, self.updated = [], [], set()
            pieces.reverse()
            del pending, updating, used  # so that each value goes with its last user
            while pieces:
                self._launch(pieces.pop())

    def _launch(self, piece: Piece) -> None:
        node, lazy = piece.node, piece.node.lazy()
        self.note_piece(piece)
        for part in (node, *piece.skipped):
            part.check_inputs()
        held = [part for part in piece.skipped if part.requires_grad and part.is_held]
        with node.modes.restored():
            value = launch(piece)
            if node.kind is not Kind.SPECTRUM:  # whose strides we do not foretell
                value = laid_out(value, node.meta)
            may_detour = piece.is_ours and node.requires_grad and not is_traced(value)
            if held or may_detour:
                # A ReLU's gradient follows its output, and `.data` can change that. Ours would not.
                watched = held + [node] * (may_detour and node.kind is Kind.CLAMP)
                if any(isinstance(x, Node) for x in piece.needs):
                    reroot([*piece.skipped, node])
                value = Detour.apply(value, node.history, watched)
            if lazy is not None:
                lazy.s2f_actual = value
                if value.requires_grad:
                    follow(lazy, value)
        node.value, node.history = value, None
        node.keep(value)
        self.read.add(memory_of(value))
        note_output(value, self.outputs)
        for part in piece.skipped:
            is_shareable = part.kind is Kind.RESIDUALS or not piece.layers
            part.skipped = part.value is None and (part in held or not is_shareable)
        if not node.requires_grad:  # nothing will run it again, so its inputs may go
            node.inputs, node.versions, node.parents = [], [], []
            node.meaning = node.meaning if node.kind is Kind.RESIDUALS else None

    @contextmanager
    def _as_at_the_start(self) -> Iterator[None]:
        with ExitStack() as stack:
            if is_transformed():
                stack.enter_context(without_transforms())
            if self.in_inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.in_inference))
            if saved_tensor_hooks() != self.hooks:
                hooks = self.hooks or (Tensor.detach, lambda x: x)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            if (
                self.stream
                and (now := torch.cuda.current_stream(self.stream.device)) != self.stream
            ):
                stack.callback(now.wait_stream, self.stream)
                stack.enter_context(torch.cuda.stream(self.stream))
            yield

    def _living(self) -> list[Node]:
        nodes = [node for reference in self.nodes if (node := reference()) is not None]
        self.nodes = [weakref.ref(node) for node in nodes]
        return nodes

    def _held(self) -> list[Lazy]:
        return [lazy for node in self._living() if (lazy := node.lazy()) is not None]

    def _update_statistics_in(self, tensors: list[Tensor]) -> None:
        if self.updated and any(
            type(x) is not Lazy and memory_of(x) in self.updated for x in tensors
        ):
            self._compute([])

    def before_writing(self, tensors: list[Tensor]) -> None:
        """Whatever could still be asked for is computed from the values that are about to go."""
        memory = {memory_of(data_of(x)) for x in tensors}
        if memory.isdisjoint(self.read):
            return

        def reads_it(start: Node) -> bool:
            inputs = (
                x.data if isinstance(x, Node) else x for n in ancestry(start) for x in n.inputs
            )
            return any(x is not None and memory_of(x) in memory for x in inputs)

        for node in self._living():
            if node.kind is Kind.CLAMP and node.data is not None and memory_of(node.data) in memory:
                node.revived.is_set = True
        if any(map(reads_it, self.updates)):
            self._compute([])
        self.settle([x for x in self._held() if is_empty(x) and reads_it(x.s2f_node)])

    def _after_writing(self, lazies: list[Lazy]) -> None:
        """A change in place gives a real tensor a new history, through a view of it too."""
        with without_torch_function():
            others = [
                x for x in self._held() if version_of(x.s2f_actual) != x.s2f_node.data_version
            ]
            for lazy in (*lazies, *others):
                if lazy.s2f_actual is not None and lazy.s2f_actual.requires_grad:
                    follow(lazy, lazy.s2f_actual)

    def watch(self, forward: Callable[[], Any], owners: Iterable[Any] = ()) -> Any:
        """The result of `forward`, with real tensors in it and in the owners' attributes."""
        result = None
        try:
            with self:
                result = forward()
        finally:  # after an exception too, since the model may have kept a feature
            self._close(held := self._held())
            for owner in (*owners, result) if held else ():
                make_real_in(getattr(owner, "__dict__", {}))
        has_lazies = held and Lazy in map(type, tree_leaves(result))
        return tree_map_only(Lazy, usable, result) if has_lazies else result

    def _close(self, held: list[Lazy]) -> None:
        """Nothing stays pending, since weights may change now."""
        with without_torch_function():
            try:
                self.settle(held)
                if self.updates or self.shared:
                    self._compute([])
            finally:
                for node in self._living():
                    # Autograd's graph holds the node, and no cycle may remain.
                    node.value, node.history, node.skipped = None, None, True
                self.nodes, self.read = [], set()


def _is_foretold(effect: Effect, node: Node) -> bool:
    knows_strides = node.kind is not Kind.SPECTRUM
    return effect is Effect.DESCRIBES or (effect is Effect.TELLS_STRIDES and knows_strides)


def _can_be_made_up(node: Node) -> bool:
    """Whether even a careful tape may skip it. An exported program cannot hold a `Detour`."""
    is_cheap = node.kind in (Kind.RESIDUALS, Kind.SPECTRUM)
    return is_cheap and not (node.requires_grad and torch.compiler.is_exporting())


def _is_plain(x: Tensor, device: torch.device) -> bool:
    plain = type(x) in _PLAIN_TYPES and x.layout is torch.strided and not x.is_nested
    return plain and not has_symbolic_sizes(x) and x.device == device and x.numel() > 0


def _talks(node: Node) -> bool:
    return node.kind is Kind.NORM and bool(node.meaning.group)


def _updated_by(node: Node) -> list[Tensor]:
    updates = node.kind is Kind.NORM and node.meaning.training and node.meaning.mean is not None
    return list(node.meaning[:2]) if updates else []


@contextmanager
def _statistics_in_order(norms: list[Node]) -> Iterator[None]:
    """Fused chains may reorder the calls of one BatchNorm. Each gets statistics of its own."""
    calls = Counter(memory_of(x) for norm in norms for x in _updated_by(norm))
    later: list[tuple[Any, list[Tensor]]] = []
    for norm in norms:
        if any(calls[memory_of(x)] > 1 for x in _updated_by(norm)):
            shared = norm.meaning
            # Each is overwritten. They differ so that a compiler cannot merge them into one.
            fills = [(2 * len(later) + i) * 2**-20 for i in (0, 1)]
            mean, variance = (torch.full_like(shared.mean, fill) for fill in fills)
            norm.meaning = shared._replace(mean=mean, variance=variance, momentum=1.0)
            later.append((shared, [mean, variance]))
    yield
    for shared, batch in later:
        update_statistics(shared[:2], batch, shared.momentum)
