"""Runs a step's kernel or its reference, and on request both, to compare them."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

#: Takes a step's name, its kernel, its reference and their arguments. Returns the kernel's result.
Observer = Callable[[str, Callable[..., Any], Callable[..., Any], tuple[Any, ...]], Any]


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


def step[Function: Callable[..., Any]](
    reference: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Marks a function that launches kernels, and names its definition in stock PyTorch."""

    def decorate(kernel: Function) -> Function:
        @functools.wraps(kernel)
        def run(*args: Any) -> Any:
            if _thread.observer is None:
                return kernel(*args)
            return _thread.observer(kernel.__name__, kernel, reference, args)

        return cast(Function, run)

    return decorate


@contextmanager
def observed(observer: Observer | None) -> Iterator[None]:
    """Hands this thread's steps to `observer`, those of backward passes too."""
    before, _thread.observer = _thread.observer, observer
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread.observer = before
