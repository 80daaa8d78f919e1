"""Looking through torch's wrappers of a module, and copying a module without its tensors."""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from s2f_kernels._torch import CHILDREN, COMPILED_CALL, COMPILED_CHILD


def out_of_compile(module: nn.Module) -> nn.Module:
    """Out of torch.compile's wrapper, which prefixes every key."""
    return vars(module)[CHILDREN].get(COMPILED_CHILD, module)


def unparallel(module: nn.Module) -> nn.Module:
    """Out of DataParallel or DistributedDataParallel."""
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return module.get_submodule("module") if is_parallel else module


def unwrapped(module: nn.Module) -> nn.Module:
    """Out of all those wrappers, in whatever order they lie."""
    inner = out_of_compile(unparallel(module))
    return module if inner is module else unwrapped(inner)


def twin_of[Model: nn.Module](model: Model) -> Model:
    """Copies of the modules, which share the original's tensors, hooks and other attributes.

    deepcopy would refuse a model that holds a lock or a graph. The twin is not compiled, since
    compiled code would call the original.
    """
    twins: dict[int, Any] = {}  # a module that is used twice stays one

    def copied(module: Any) -> Any:
        if module is None:
            return None
        module = out_of_compile(module)
        if id(module) not in twins:
            twin = twins[id(module)] = object.__new__(type(module))
            own = {name: _rebound(value, module, twin) for name, value in vars(module).items()}
            children = {name: copied(child) for name, child in own[CHILDREN].items()}
            vars(twin).update(own | {CHILDREN: children, COMPILED_CALL: None})
        return twins[id(module)]

    return copied(model)


def _rebound(value: Any, module: nn.Module, twin: nn.Module) -> Any:
    if value is module:
        return twin
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, twin)
    if isinstance(value, partial):
        arguments = (_rebound(argument, module, twin) for argument in value.args)
        return partial(value.func, *arguments, **value.keywords)
    return value
