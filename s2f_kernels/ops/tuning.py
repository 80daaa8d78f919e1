"""Chooses a Triton kernel's shape: the first of a list that fits the card, with no spills.

What fits depends on the card, the layer's width and Triton's version, so the compiler is asked.
Nothing is timed, so one machine always makes the same choice.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

Launch = Callable[..., None]


class Tuning(NamedTuple):
    run: int  # pixels at a time
    block: int  # channels, or entries of a window, at a time
    warps: int
    stages: int  # steps whose loads are in flight
    apart: bool = False  # a launch for each source, or for each gradient
    registers: int = 255  # ptxas fills any limit and may overshoot it, so another limit can fit

    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class _DoesNotFit(Exception):
    pass


_chosen: dict[Hashable, Tuning | None] = {}


@functools.lru_cache(maxsize=256)
def _kinds(*numbers: int) -> tuple[int, ...]:
    return tuple(n if n == 1 else 16 * (n % 16 == 0) for n in numbers)


def alignments(x: Tensor) -> tuple[int, ...]:
    """What Triton compiles into a kernel of an image's address, width and strides."""
    return _kinds(x.data_ptr() % 16, x.shape[3], *x.stride())


def first_fitting(
    key: Hashable, tunings: Callable[[], Iterable[Tuning]], run: Callable[[Tuning, Launch], Any]
) -> Tuning | None:
    """`run(tuning, launch)` makes the launches. `key` holds what their compilation depends on."""
    if key not in _chosen:
        _chosen[key] = next((tuning for tuning in tunings() if _fits(tuning, run)), None)
    return _chosen[key]


def _fits(tuning: Tuning, run: Callable[[Tuning, Launch], Any]) -> bool:
    try:
        run(tuning, _compile)
    except (_DoesNotFit, triton.OutOfResources):
        return False
    return True


def _compile(kernel: Any, programs: int, on: Tensor, *args: Any, **options: Any) -> None:
    with torch.cuda.device_of(on):
        compiled = kernel.run(
            *args, grid=(programs,), warmup=True, enable_fp_fusion=True, **options
        )
        if compiled is not None:  # Triton's interpreter compiles nothing
            compiled._init_handles()
            if compiled.n_spills:
                raise _DoesNotFit
