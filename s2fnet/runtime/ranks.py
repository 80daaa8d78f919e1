"""The processes that torchrun started, or else this one alone."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from s2fnet.runtime.monitor import Monitor

Result = TypeVar("Result")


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

    def each(self, function: Callable[[], Result]) -> list[Result]:
        """Every process's result. An error in one is raised in all, so none is left waiting."""
        if self.size == 1:
            return [function()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: Result | Exception = function()
        except (OSError, ValueError, FloatingPointError) as error:
            outcome = error
        dist.all_gather_object(outcomes, outcome, group=self.host)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def leader(self, function: Callable[[], Result]) -> Result:
        """Runs in the first process alone. All get the result, or the error."""
        return self.each(function if self.leads else lambda: None)[0]  # type: ignore[arg-type,return-value]

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, src=0)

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
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        return loss[0]


ALONE = Ranks()


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    """A GPU must be the current one already."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    finally:
        dist.destroy_process_group()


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
