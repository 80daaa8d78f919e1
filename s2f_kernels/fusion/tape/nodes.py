"""A call that has been put off: what it computes, from what, and how PyTorch would run it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels._torch import (
    foreach_lerp_,
    keeping_versions,
    version_of,
    with_torch_function,
    without_dispatch_modes,
    without_torch_function,
)
from s2f_kernels.ops.fused_pass.op import NoDerivative


class Kind(Enum):
    RESIDUALS = auto()  # SRM's output, in any arrangement
    CONV = auto()
    NORM = auto()
    CLAMP = auto()
    POOL = auto()
    JOIN = auto()
    VIEW = auto()  # a layer's output, reshaped or cast
    SPECTRUM = auto()  # from the FFT up to the sum over its bins
    ENERGY = auto()  # that sum
    GAIN = auto()  # what is made of it
    GATED = auto()  # a layer's output times its gain


class NearMiss(Exception):
    """A call resembles one that we fuse. The message says why it is left to PyTorch."""


class Modes(NamedTuple):
    """The switches that a call must find again when it runs."""

    device: str
    grad: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device: str) -> "Modes":
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return cls(device, torch.is_grad_enabled(), autocast)

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = Modes.now(self.device)
        with ExitStack() as stack:
            if self.grad != now.grad:
                stack.enter_context(torch.set_grad_enabled(self.grad))
            if self.autocast != now.autocast:
                # torch.export records autocast through a torch function mode.
                stack.enter_context(with_torch_function())
                stack.enter_context(torch.autocast(self.device, self.autocast, bool(self.autocast)))
                stack.enter_context(without_torch_function())
            yield


def nothing() -> None:
    return None


@dataclass
class Flag:
    """Can be watched without keeping its owner alive."""

    is_set: bool = False


@dataclass(eq=False, repr=False)
class Node:
    """It never changes its inputs: a call in place gets a node of its own."""

    kind: Kind
    call: Callable[..., Tensor]  # of the inputs' values, in stock PyTorch
    inputs: list[Any]  # nodes, tensors and None
    meta: Tensor  # the result's shape, dtype and strides
    meaning: Any = None
    is_view: bool = False  # it may share its input's memory
    in_place: bool = False

    key: int = 0  # the same in each call of the model, as long as it takes the same path
    place: str = ""  # for the report
    uses: int = 0  # by other nodes
    requires_grad: bool = False
    wanted: bool = False  # no fused chain may skip it
    skipped: bool = False  # a fused chain went past it
    revived: Flag = field(default_factory=Flag)  # and then it was needed
    lazy: Callable[[], Any] = nothing  # a weak reference to the tensor that stands for it
    history: Tensor | None = None  # leads a gradient into the lazy tensor's history
    is_rerooted: bool = False
    value: Tensor | None = None  # in autograd's graph, until the model returns
    data: Tensor | None = None  # outside that graph
    data_version: int = 0
    versions: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.shape, self.dtype, self.ndim = self.meta.shape, self.meta.dtype, self.meta.ndim
        self.device: torch.device = self.inputs[0].device
        self.modes = Modes.now(self.device.type)
        self.parents = [x for x in self.inputs if type(x) is Node]

    def stride(self) -> tuple[int, ...]:
        return self.meta.stride()

    @property
    def real_inputs(self) -> list[Tensor]:
        return [x for x in self.inputs if x is not None and type(x) is not Node]

    @property
    def has_history(self) -> bool:
        return any(x is not None and x.requires_grad for x in self.inputs)

    @property
    def is_held(self) -> bool:
        """Whether the model's code could still use it."""
        return self.lazy() is not None

    def keep(self, data: Tensor) -> None:
        self.data, self.data_version = data.detach(), version_of(data)

    def check_inputs(self) -> None:
        for x, version in zip(self.inputs, self.versions, strict=True):
            if isinstance(x, Tensor) and version_of(x) != version:
                raise RuntimeError(
                    f"a tensor of shape {list(x.shape)} was changed in place while a fused layer "
                    "still needed it: change a clone of it, or do not fuse this model"
                )

    def recomputed(self) -> Tensor:
        """Its value without a history, from stock PyTorch if a fused chain skipped it."""
        if self.data is None or version_of(self.data) != self.data_version:
            inputs = self.recomputed_inputs()
            with self.modes._replace(grad=False).restored():
                self.keep(self.call(*inputs))
        assert self.data is not None
        self.keep(laid_out(self.data, self.meta))
        return self.data

    def recomputed_inputs(self) -> list[Any]:
        self.check_inputs()
        return [x.recomputed() if isinstance(x, Node) else x for x in self.inputs]


def ancestry(node: Node, stop: Any = None) -> list[Node]:
    """The node and all that it waits for, short of `stop`."""
    found, seen = [node], {node}
    for child in found:
        for parent in child.parents:
            if parent is not stop and parent.value is None and parent not in seen:
                seen.add(parent)
                found.append(parent)
    return found


def is_a(x: Any, *kinds: Kind) -> bool:
    return isinstance(x, Node) and x.kind in kinds and x.value is None


def update_statistics(running: tuple[Tensor, ...], batch: list[Tensor], momentum: float) -> None:
    """As BatchNorm does, which leaves their versions alone."""
    versioned = tuple(x for x in running if not x.is_inference())
    with keeping_versions(versioned):
        foreach_lerp_(running, batch, momentum)


def final(gradients: Sequence[Any], *sources: Any) -> Sequence[Any]:
    """Under `create_graph` they can be used, but differentiating them raises an error."""
    return NoDerivative.apply(gradients, *sources) if torch.is_grad_enabled() else gradients


def unrecorded() -> AbstractContextManager[Any]:
    """torch.export would put our own bookkeeping into its program."""
    return without_dispatch_modes() if torch.compiler.is_exporting() else nullcontext()


def blank(shape: Any, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    with unrecorded():
        return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)


def laid_out(x: Tensor, meta: Tensor) -> Tensor:
    """With PyTorch's own strides: `view` and dropout's mask depend on them."""
    if x.stride() == meta.stride() or 0 in meta.stride():
        return x
    axes = zip(x.shape, x.stride(), meta.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in axes):
        return x.as_strided(x.shape, meta.stride())
    return x.new_empty_strided(x.shape, meta.stride()).copy_(x)
