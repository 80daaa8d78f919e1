"""For the length of one call: real tensors for hooks, and no tape inside modules that mind it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from s2f_kernels._torch import (
    CHILDREN,
    COMPILED_CALL,
    function_mode,
    hooks_of,
    pop_function_mode,
    push_function_mode,
    without_torch_function,
)
from s2f_kernels.fused import SelfFusing
from s2f_kernels.fusion.tape.lazy import Lazy, replaced, tensors_in, usable
from s2f_kernels.fusion.tape.tape import Tape
from s2f_kernels.modules import out_of_compile
from s2f_kernels.patterns import shared_group

# They leave their fast path under any torch function mode.
_ATTENTION = nn.MultiheadAttention, nn.TransformerEncoder


def special_modules(model: nn.Module) -> list[nn.Module]:
    """Those that need `guarded`. It reads each `__dict__` directly, since it runs on every call."""
    found, waiting = [], [*model.__dict__[CHILDREN].values()]
    for module in waiting:
        if module is None:
            continue
        own = module.__dict__
        if (compiled := own.get(COMPILED_CALL)) is not None:  # it compiles its hooks too
            if getattr(compiled, "func", None) is not _call_unwatched:
                own[COMPILED_CALL] = partial(_call_unwatched, compiled)
            continue
        if _is_unwatched(module):
            found.append(module)
            continue
        if any(hooks_of(module)) or type(module) is nn.SyncBatchNorm:
            found.append(module)
        waiting += own[CHILDREN].values()
    return found


def needs_no_tape(module: nn.Module) -> bool:
    """Whether it calls the fused pass itself, or the same module in another process may."""
    if not isinstance(module, SelfFusing):
        return False
    talks = dist.is_initialized() and any(map(shared_group, module.modules()))
    return talks or module.runs_fused(None)


def _is_unwatched(module: nn.Module) -> bool:
    is_compiled = out_of_compile(module) is not module
    return is_compiled or isinstance(module, _ATTENTION) or needs_no_tape(module)


@contextmanager
def guarded(modules: list[nn.Module]) -> Iterator[None]:
    """What it adds does nothing on a thread without a tape."""
    with ExitStack() as stack:
        for module in modules:
            before, *others = hooks_of(module)
            if hooked := any(others):
                stack.enter_context(module.register_forward_hook(_real_last, prepend=True))
            if hooked or before:
                stack.enter_context(module.register_forward_pre_hook(_real_last, prepend=True))
            if _is_unwatched(module):
                pause = _Pause()
                stack.enter_context(module.register_forward_pre_hook(pause.begin))
                stack.enter_context(module.register_forward_hook(pause.end, always_call=True))
        yield


class _Pause:
    """Takes the tape off the thread that made it while a module runs."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.tape: Tape | None = None

    def begin(self, module: Any, args: Any) -> Any:
        args = _made_real(args)
        if threading.get_ident() == self.thread and isinstance(function_mode(), Tape):
            self.tape = tape = pop_function_mode()
            with without_torch_function():
                tape.before_writing(tensors_in(args))
        return args

    def end(self, *_: Any) -> None:
        if threading.get_ident() == self.thread and self.tape is not None:
            push_function_mode(self.tape)
            self.tape = None


def _call_unwatched(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return call(*args, **kwargs)
    pause = _Pause()
    args, kwargs = pause.begin(None, (args, kwargs))
    try:
        return call(*args, **kwargs)
    finally:
        pause.end()


def _made_real(value: Any) -> Any:
    with without_torch_function():
        if lazies := [x for x in tensors_in([value]) if type(x) is Lazy]:
            lazies[0].s2f_tape.settle(lazies)
    return replaced(value, usable)


def _real_last(*arguments: Any) -> Any:
    """A hook's last argument is what it may replace: the inputs, or the output."""
    return _made_real(arguments[-1])
