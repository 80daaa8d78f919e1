"""The processes that torchrun started, or else this one alone."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from s2fnet.runtime.errors import InputError
from s2fnet.runtime.monitor import Monitor

_FORESEEN = (OSError, ValueError, TypeError, ArithmeticError)
_PATIENCE = timedelta(days=1)  # the others wait while the first lists a million files
_JOBS = itertools.count()


@dataclass(frozen=True)
class Ranks:
    """Every process must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    host: Any = None  # a gloo group: what the hosts agree on must not wait for the GPUs

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        return slice(self.rank, None, self.size)

    def total(self, *numbers: int) -> list[int]:
        counts = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if self.size > 1:
            dist.all_reduce(counts, group=self.host)
        return counts.tolist()

    def each[T](self, function: Callable[[], T]) -> list[T]:
        """Every process's result. An error in one is raised in all, so none is left waiting."""
        if self.size == 1:
            return [function()]
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, _outcome(function), group=self.host)
        return _results(outcomes)

    def gather[T](self, items: Iterable[T]) -> list[T]:
        """Every process's items, the leader's first. A generator's error is raised in all."""
        return [item for share in self.each(lambda: list(items)) for item in share]

    def leader[T](self, function: Callable[[], T]) -> T:
        """Runs in the first process alone. All get the result, or the error."""
        if self.size == 1:
            return function()
        outcomes = [_outcome(function) if self.leads else None]
        dist.broadcast_object_list(outcomes, src=0, group=self.host)
        return _results(outcomes)[0]

    def require_agreement(self, value: object, message: str) -> None:
        if any(other != value for other in self.each(lambda: value)):
            raise InputError(message)

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(whole := tensor.contiguous(), src=0)  # it sends raw memory
            if whole is not tensor:
                tensor.detach().copy_(whole)

    def sum_gradients(self, parameters: list[Tensor], loss: Tensor) -> Tensor:
        """Sums the gradients and the loss over all processes, in one message of 5 MB.

        DistributedDataParallel reorders its buckets after its first step. That changes the order
        of the sums, so a resumed run would round differently from an unbroken one.
        """
        if self.size == 1:
            return loss
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = torch.cat([part.reshape(-1) for part in (*grads, loss)])
        dist.all_reduce(flat)
        *parts, loss = flat.split([*(p.numel() for p in parameters), 1])
        for parameter, grad, part in zip(parameters, grads, parts, strict=True):
            # Autograd gives a gradient its parameter's layout, and fused optimisers count on that.
            whole = part.view_as(grad)
            fits = grad.is_contiguous() and grad.dtype == whole.dtype
            parameter.grad = whole if fits else grad.copy_(whole)
        return loss[0]


ALONE = Ranks()


def _outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except _FORESEEN as error:
        return error


def _results(outcomes: list[Any]) -> list[Any]:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


@functools.cache
def _meeting_place() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    """A GPU must be the current one already. A group that the program made is used, and left."""
    with ExitStack() as stack:
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            store, rank, size = _meeting_place()
            # Or a second job would find the addresses that the first one left there.
            job = f"s2fnet/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_JOBS)}"
            backend, hook = "nccl" if device.type == "cuda" else "gloo", sys.excepthook
            store = dist.PrefixStore(job, store)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
            sys.excepthook = hook
            stack.callback(dist.destroy_process_group)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            yield ALONE
            return
        host = dist.new_group(backend="gloo", timeout=_PATIENCE)
        stack.callback(dist.destroy_process_group, host)
        yield Ranks(dist.get_rank(), dist.get_world_size(), host)


@dataclass
class RankMonitor(Monitor):
    """Names each bad file once, from whichever process meets it. The rest comes from the leader."""

    inner: Monitor
    ranks: Ranks
    named: set[str] = field(default_factory=set)

    def begin(self, task: str, total: int, done: int = 0) -> None:
        if self.ranks.leads:
            self.inner.begin(task, total, done)

    def advance(self, images: int, loss: float | None = None) -> None:
        if self.ranks.leads:
            self.inner.advance(images, loss)

    def note(self, message: str) -> None:
        if self.ranks.leads:
            self.inner.note(message)

    def warn(self, message: str) -> None:
        if self.ranks.leads:
            self.inner.warn(message)

    def skip(self, path: str, cause: str) -> None:
        if path not in self.named:
            self.named.add(path)
            self.inner.skip(path, cause)

    def miss(self, path: str, cause: str) -> None:
        if self.ranks.leads and path not in self.named:
            self.named.add(path)
            self.inner.miss(path, cause)
