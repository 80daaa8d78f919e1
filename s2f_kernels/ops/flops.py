"""Tells torch's FlopCounterMode what our operators stand for: the FLOPs of their references.

A counter copies torch's formulas when it is made, and importing its module imports Triton. So ours
are registered as soon as the program imports that module, and no sooner.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from s2f_kernels._torch import count_dispatch_modes, dispatch_modes

_COUNTER = "torch.utils.flop_counter"
_waiting: dict[Any, Callable[..., int]] = {}


def count_as(op: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the operator's arguments."""
    _waiting[op.overloadpacket] = lambda *args, out_val=None: formula(*args)
    if counter := sys.modules.get(_COUNTER):
        _register(counter)


def conv_flops(x: torch.Tensor, weight: torch.Tensor) -> int:
    """Of a conv that keeps the size of x, and of each of its two gradients."""
    return 2 * x.shape[0] * x.shape[-2] * x.shape[-1] * weight.numel()


def are_counted() -> bool:
    """Whether a counter runs on this thread. It sees only registered operators."""
    if not count_dispatch_modes():
        return False
    return any(type(mode).__module__ == _COUNTER for mode in dispatch_modes())


def _register(counter: ModuleType) -> None:
    while _waiting:
        op, formula = _waiting.popitem()
        counter.register_flop_formula(op, get_raw=True)(formula)


class _AfterImport:
    """Leaves every import to the other finders, and calls `_register` after the counter's."""

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != _COUNTER:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, *args) for finder in others)), None)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _COUNTER:  # a loader may serve others too
                _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _AfterImport())
