"""What a torch function can do to its arguments, as far as its name tells."""

import functools
from enum import Enum, auto
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from s2f_kernels._torch import inside_a_function, is_operator
from s2f_kernels.fusion.tape.lazy import tensors_in


class Effect(Enum):
    DESCRIBES = auto()  # needs no values
    TELLS_STRIDES = auto()
    READS = auto()
    WRITES_FIRST = auto()
    WRITES_OTHERS = auto()  # running statistics, or an embedding's table
    WRITES_ANY = auto()
    EXPOSES = auto()  # hands out the memory, so that anybody may write to it


_DESCRIBING = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "layout"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "requires_grad"),
    *("device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested"),
}
_EXPOSING = {
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr"),
    *("storage", "untyped_storage", "_typed_storage"),
    *("tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
}
_OPERATORS = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_WRITING_HOMES = "torch.nn.init", "torch.distributed"
_WRITING = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)}
_REAL = Tensor, torch.nn.Parameter

#: These hand out memory for good.
SHARING = {
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.untyped_storage),
    vars(Tensor)["__cuda_array_interface__"].__get__,
}
_shared: WeakSet[Any] = WeakSet()


@functools.lru_cache(maxsize=4096)
def effect_of(func: Any) -> Effect:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # of a property
        name = getattr(getattr(func.__self__, "fget", func.__self__), "__name__", "")
    if name in _DESCRIBING:
        return Effect.DESCRIBES
    if name in ("stride", "is_contiguous"):
        return Effect.TELLS_STRIDES
    if name in _EXPOSING:
        return Effect.EXPOSES
    home = str(getattr(func, "__module__", None) or "torch")
    is_foreign = not home.startswith("torch") or home.startswith(_WRITING_HOMES)
    if is_foreign or is_operator(func):
        return Effect.WRITES_ANY
    if is_in_place(name):
        return Effect.WRITES_FIRST
    if any(part in name for part in ("batch_norm", "instance_norm", "embedding", "fake_quant")):
        return Effect.WRITES_OTHERS
    return Effect.READS


def is_in_place(name: str) -> bool:
    return name in _WRITING or (name.endswith("_") and not name.endswith("__"))


def written_by(effect: Effect, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if effect in (Effect.WRITES_ANY, Effect.EXPOSES):
        return tensors_in((args, kwargs))
    if effect is Effect.WRITES_OTHERS:
        return tensors_in((args[1:], kwargs))
    if effect is Effect.WRITES_FIRST or kwargs.get("inplace"):
        return tensors_in(args[:1] or kwargs)
    return tensors_in([kwargs["out"]]) if "out" in kwargs else []


def note_sharing(func: Any, x: Tensor) -> None:
    is_for_a_kernel = func is Tensor.data_ptr and inside_a_function()
    if type(x) in _REAL and not is_for_a_kernel:
        _shared.add(x.untyped_storage())


def note_output(x: Tensor, outputs: WeakSet[Any]) -> None:
    if type(x) in _REAL:
        outputs.add(x.untyped_storage())


def is_unwatched(x: Tensor, outputs: WeakSet[Any]) -> bool:
    """Whether code that PyTorch cannot see may write to it.

    Memory that came from elsewhere, or that NumPy has seen, cannot be resized. Neither can our
    kernels' large `outputs`, but a tape sees all that is done with those.
    """
    if type(x) not in _REAL:
        return False
    memory = x.untyped_storage()
    return memory in _shared or not (memory.resizable() or memory in outputs)
