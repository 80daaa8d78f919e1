"""What passes from the readers of images to a model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from s2fnet.runtime.monitor import Monitor

Transform = Callable[[Tensor], Tensor]
Examine = Callable[[Tensor], str | None]  # from pixels to the check that doubts them, if any


class Skipped(NamedTuple):
    place: int  # in the job's paths
    path: str
    cause: str

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class Batch(NamedTuple):
    """The images of a batch that could be read, and the files that could not. Both may be empty."""

    data: Tensor
    indices: list[int]
    formats: Sequence[str] = ()
    skipped: Sequence[Skipped] = ()
    doubts: Sequence[str | None] = ()  # for each image, if they were examined

    def report(self, monitor: Monitor) -> None:
        for skipped in self.skipped:
            monitor.skip(skipped.path, skipped.cause)
        monitor.advance(len(self.indices) + len(self.skipped))
