"""Runs a step's kernel or its reference, and on request both, to compare them.

A step skips torch's dispatcher, so it tells torch's profiler of itself.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from s2f_kernels._torch import ProfiledRange, is_profiling, tree_leaves

#: Takes a step's name, its kernel, its reference and their arguments. Returns the kernel's result.
Observer = Callable[[str, Callable[..., Any], Callable[..., Any], tuple[Any, ...]], Any]


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


def profiled[Function: Callable[..., Any]](name: str, function: Function) -> Function:
    """The function, which torch's profiler shows as the operator s2f_kernels::<name>."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if not is_profiling():
            return function(*args)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        with ProfiledRange(f"s2f_kernels::{name}", tensors):
            return function(*args)

    return cast(Function, run)


def step[Function: Callable[..., Any]](
    reference: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Marks a function that launches kernels, and names its definition in stock PyTorch."""

    def decorate(kernel: Function) -> Function:
        name, launch = kernel.__name__, profiled(kernel.__name__, kernel)

        @functools.wraps(kernel)
        def run(*args: Any) -> Any:
            if _thread.observer is not None:
                return _thread.observer(name, launch, reference, args)
            return launch(*args) if is_profiling() else kernel(*args)

        return cast(Function, run)

    return decorate


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Hands this thread's steps to `observer`, those of backward passes too."""
    before, _thread.observer = _thread.observer, observer
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread.observer = before
