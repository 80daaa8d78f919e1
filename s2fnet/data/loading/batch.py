"""An image's views, and the batches in which they pass to a model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from torch import Tensor

from s2f_kernels import sample_origins, smash
from s2f_kernels.checks import UnusableImageError
from s2f_kernels.nn import Smash
from s2fnet.runtime.devices import seeded
from s2fnet.runtime.monitor import Monitor

Transform = Callable[[Tensor], Tensor]
Checker = Callable[[Tensor], str | None]  # from pixels to the first check that they fail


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
    failed_checks: Sequence[str | None] = ()  # one for each image

    def report(self, monitor: Monitor) -> None:
        for skipped in self.skipped:
            monitor.skip(skipped.path, skipped.cause)
        monitor.advance(len(self.indices) + len(self.skipped))


def own_views(transform: Transform, seed: int | None, pixels: Tensor) -> Tensor:
    """Through a user's transform. A `seed` restarts for every image."""
    with nullcontext() if seed is None else seeded(seed):
        try:
            return transform(pixels.contiguous())
        except ValueError as error:  # how it asks to skip a file
            raise UnusableImageError(str(error) or type(error).__name__) from error


def drawn_views(single: Smash, draws: int, pixels: Tensor) -> Tensor:
    """[draws,2,C,S,S]. With a seed, the first draw is what `single` gives."""
    _, height, width = pixels.shape
    origins = sample_origins(height, width, draws * single.count, single.patch, single.seed)
    copies, shares = pixels.expand(draws, -1, -1, -1), origins.view(draws, single.count, 2)
    return smash(copies, shares, single.patch, single.grid, single.rich_descending)


def repeated(single: Transform, draws: int) -> Transform:
    """The views of one draw have no axis for the draws."""
    if draws == 1:
        return single
    if type(single) is not Smash:
        raise ValueError(f"draws must be 1 for a {type(single).__name__}, got {draws}")
    return partial(drawn_views, single, draws)
