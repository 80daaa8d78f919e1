"""Chooses how to run a step on the user's card: the fastest candidate that matches the reference.

Triton's own autotuner times one kernel on the caller's operands. Here a candidate may be several
launches or a library's route, must be checked first, and must not depend on the batch. So we use
Triton's parallel compiler and its clock, and choices.py keeps the result.
"""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
import triton
import triton.testing
from torch import Tensor

from s2f_kernels import choices
from s2f_kernels._torch import spilled_registers
from s2f_kernels.choices import Choice
from s2f_kernels.ops.comparison import compared
from s2f_kernels.ops.samples import Sampler, pixels_of
from s2f_kernels.ops.tiles import Card, compile_only
from s2f_kernels.precision import allows_tf32, exact_kernels

Launch = Callable[..., None]

_CHECKED_PIXELS = 3 * 2**12  # small images then fill several programs, and the last one in part
_TIMED_PIXELS = 2**21  # the paper's batch: far more than any card's cache holds
_LEAD = 0.97  # a later candidate must be faster by more than the clock's noise
_REGISTERS = 65536  # of a processor
_MOST_SPILLED = 64  # registers of a thread, in a candidate that is taken without timing


class Tuning(NamedTuple):
    """The shape of a Triton kernel."""

    run: int  # pixels at a time
    block: int  # channels at a time
    warps: int
    stages: int  # steps whose loads are in flight
    apart: bool = False  # a launch for each source, or for each gradient
    wide: bool = False  # a conv makes three rows in one product
    split: bool = False  # a wide conv's exact products take three bfloat16 parts, not two of TF32
    registers: int = 255  # fewer leave room for more programs on a processor

    def __str__(self) -> str:
        flags = [name for name in ("apart", "wide", "split") if getattr(self, name)]
        limit = [f"{self.registers} registers"] * (self.registers < 255)
        shape = f"{self.run}×{self.block}", f"{self.warps} warps", f"{self.stages} stages"
        return ", ".join([*shape, *limit, *flags])

    def resident(self, card: Card) -> int:
        """The programs that the card's registers hold at once."""
        return card.processors * max(_REGISTERS // (32 * self.warps * self.registers), 1)

    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


def narrowed(tunings: Sequence[Tuning], channels: int) -> list[Tuning]:
    return list(dict.fromkeys(t._replace(block=min(t.block, channels)) for t in tunings))


class Work(NamedTuple):
    """A class of calls that share one choice. The batch is no part of it."""

    step: str
    dtype: torch.dtype
    precision: str
    sizes: tuple[tuple[str, int], ...]
    traits: tuple[tuple[str, bool], ...]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        kind = dtype if self.precision in ("", "half") else f"{dtype} ({self.precision})"
        sizes = (f"{name} {size}" for name, size in self.sizes)
        return ", ".join([self.step, kind, *sizes, *(name for name, has in self.traits if has)])


class Trial[Candidate](NamedTuple):
    candidates: Sequence[Candidate]  # the likeliest first
    call: Callable[[Sampler], Callable[[], Any]]  # the step, on random operands
    launches: Callable[[Any, Launch], Any] | None = None  # a Tuning's, to compile them


class _Thread(threading.local):
    forced: Any = None


_thread = _Thread()


@contextmanager
def forced(candidate: Hashable) -> Iterator[None]:
    """This thread's steps take this candidate."""
    before, _thread.forced = _thread.forced, candidate
    try:
        yield
    finally:
        _thread.forced = before


def chosen[Candidate](work: Work, on: Tensor, trial: Callable[[], Trial[Candidate]]) -> Candidate:
    """A process keeps its first answer, so that its results repeat."""
    if _thread.forced is not None:
        return _thread.forced
    key = on.get_device(), work
    if (candidate := choices.in_use.get(key)) is None:
        with torch.cuda.device_of(on):
            candidate = choices.in_use[key] = _choose(str(work), on, trial())
    return candidate


def _choose[Candidate](work: str, on: Tensor, trial: Trial[Candidate]) -> Candidate:
    by_name, device = {str(candidate): candidate for candidate in trial.candidates}, on.device
    if len(by_name) == 1:
        return trial.candidates[0]

    def usable(choice: Choice | None) -> Choice | None:
        return choice if choice and choice.winner in by_name else None

    choice = usable(choices.of_job(device, work)) or usable(choices.stored(device).get(work))
    if choice is None and _may_time(on):
        _announce()
        _compile_all(trial)
        with choices.locked(device), suppress(torch.OutOfMemoryError):
            if (choice := usable(choices.stored(device).get(work))) is None:
                choice = _race(work, on, trial)
                choices.store(device, work, choice)
    if choice is None:
        fitting = (c for c in trial.candidates[:-1] if _fits(c, trial))
        choice = Choice(str(next(fitting, trial.candidates[-1])), {}, {})
    proposed = choices.agreed(device, work, choice.winner)
    choice = choice._replace(winner=proposed) if proposed in by_name else choice
    choices.store_for_job(device, work, choice)
    return by_name[choice.winner]


def has_clock(on: Tensor) -> bool:
    """An emulated card has none."""
    return on.is_cuda


def _may_time(on: Tensor) -> bool:
    """The reference for a giant image could fill the card."""
    is_usual = on.numel() > 0 and pixels_of(on) <= _TIMED_PIXELS
    return has_clock(on) and is_usual and not is_forbidden_to_time()


def is_forbidden_to_time() -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        or torch.compiler.is_compiling()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


@functools.cache
def _announce() -> None:
    print("s2f_kernels: timing kernels on this card; the choices are kept", file=sys.stderr)


def _compile_all(trial: Trial[Any]) -> None:
    """Side by side. A candidate that fails here fails again when it is checked."""
    with (
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        for candidate in trial.candidates:
            if trial.launches and isinstance(candidate, Tuning):
                with suppress(Exception):
                    trial.launches(candidate, compile_only)


def _fits(candidate: Any, trial: Trial[Any]) -> bool:
    spills = []

    def load(*arguments: Any, **options: Any) -> None:
        if (compiled := compile_only(*arguments, **options)) is not None:  # unless interpreted
            spills.append(spilled_registers(compiled))

    try:
        if trial.launches and isinstance(candidate, Tuning):
            trial.launches(candidate, load)
    except triton.OutOfResources:
        return False
    return max(spills, default=0) <= _MOST_SPILLED


def clock(call: Callable[[], Any]) -> float:
    """In milliseconds, with a cold cache."""
    return triton.testing.do_bench(call, warmup=3, rep=12, return_mode="median")


def _race(work: str, on: Tensor, trial: Trial[Any]) -> Choice:
    """On a thread of its own, which has none of the caller's modes, hooks or autocast.

    Inside an operator autograd is switched off, too, and the references need it.
    """
    with ThreadPoolExecutor(1) as thread:
        times, failures = thread.submit(_time_all, on, trial, allows_tf32()).result()
    torch.cuda.empty_cache()
    causes = "; ".join(f"[{name}] {cause}" for name, cause in failures.items())
    if not times:
        raise RuntimeError(f"no kernel works on this card for {work}: {causes}")
    if failures:
        warnings.warn(f"s2f_kernels left out kernels for {work}: {causes}", stacklevel=2)
    fastest = min(times.values())
    return Choice(next(name for name in times if times[name] * _LEAD <= fastest), times, failures)


def _time_all(on: Tensor, trial: Trial[Any], tf32: bool) -> tuple[dict[str, float], dict[str, str]]:
    times, failures = {}, {}
    with torch.cuda.device_of(on), torch.no_grad(), nullcontext() if tf32 else exact_kernels():
        timed = trial.call(Sampler(on, _TIMED_PIXELS))
        for candidate in trial.candidates:
            try:
                with forced(candidate):
                    _check(trial.call(Sampler(on, _CHECKED_PIXELS)))
                    times[str(candidate)] = clock(timed)
            except triton.OutOfResources:
                continue  # it was meant for a larger card, or a narrower layer
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                failures[str(candidate)] = f"{error}".strip().rpartition("\n")[2] or repr(error)
    return times, failures


def _check(call: Callable[[], Any]) -> None:
    with compared() as comparisons:
        call()
    for _, error, tolerance in comparisons:
        if not error <= tolerance:
            raise ArithmeticError(f"off from the reference by {error:.1e}, past {tolerance:.0e}")
