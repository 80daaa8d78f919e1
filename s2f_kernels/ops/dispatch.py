"""Registration with torch.library, and the choice of back end."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from s2f_kernels._torch import constant_under_compile, in_forward_mode, is_transformed

_LIBRARY = torch.library.Library("s2f_kernels", "DEF")
_OLDEST_GPU = (8, 0)
_WAY_OUT = "use s2f_kernels.reference, a model with fused=False, or yours without fuse"


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.disable, without importing the compiler for a program that has not."""
    disabled = None

    def call(*args: Any) -> Any:
        nonlocal disabled
        if disabled is None and "torch._dynamo" in sys.modules:
            disabled = torch.compiler.disable(function)
        return (disabled or function)(*args)

    return call


@functools.cache
def _family_of(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    nvidia = device.type == "cuda" and torch.version.hip is None
    return "gpu" if nvidia and torch.cuda.get_device_capability(device) >= _OLDEST_GPU else "stock"


@constant_under_compile
def family(device: torch.device) -> str:
    """Which kernels serve a device: "cpu", "gpu", or "stock" where we have none."""
    return _family_of(device)


def serves(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    """Whether our kernels would run. Tangents and torch.func's transforms take stock PyTorch."""
    transformed = in_forward_mode() or is_transformed()
    return dtype != torch.float64 and family(device) != "stock" and not transformed


def has_kernel(x: Tensor) -> bool:
    return serves(x.device, x.dtype)


_import = functools.cache(importlib.import_module)


def kernels(package: str, x: Tensor, gpu: str = "triton") -> ModuleType:
    """The operator's launchers for x's device. Triton and CuPy are first imported here."""
    return _import(f"{package}.{'cpu' if family(x.device) == 'cpu' else gpu}")


def under_autocast(x: Tensor) -> bool:
    return x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def result_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a conv of x has."""
    return torch.get_autocast_dtype(x.device.type) if under_autocast(x) else x.dtype


def in_float32(form: Callable[..., Tensor], x: Tensor, *others: Tensor | None) -> Tensor:
    """Runs a stock high-pass filter wide and rounds its result: in half precision it cancels."""
    dtype = result_dtype(x)
    if dtype.itemsize > 2:
        return form(x, *others)
    with torch.autocast(x.device.type, enabled=False) if under_autocast(x) else nullcontext():
        return form(*(t if t is None else t.float() for t in (x, *others))).to(dtype)


def operator[Function: Callable[..., Any]](
    fake: Callable[..., Any], suffix: str = ""
) -> Callable[[Function], Function]:
    """Registers a function as torch.ops.s2f_kernels.<its name>, and returns that operator.

    torch.library.custom_op would do, but its first call imports the compiler, in every
    DataLoader worker too, and its checks cost as much as `smash` itself.
    """

    def register(function: Function) -> Function:
        name = function.__name__.lstrip("_") + suffix
        untraced = uncompiled(function)

        def run(*args: Any) -> Any:
            if in_forward_mode():  # torch would take the tangent to be zero
                raise RuntimeError(
                    f"s2f_kernels::{name} has no forward-mode derivative: {_WAY_OUT}"
                )
            return untraced(*args)

        schema = torch.library.infer_schema(function, mutates_args=(), op_name=name)
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"s2f_kernels::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.s2f_kernels, name).default

    return register


def differentiate(op: Any, backward: Callable[..., Any], save: Callable[..., None]) -> None:
    torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)


def no_second_derivative(name: object) -> NoReturn:
    raise RuntimeError(f"{name} has no derivative of its own: for second derivatives {_WAY_OUT}")


def refuse_derivative(op: Any) -> None:
    """Makes differentiating a backward operator an error, where torch would only warn."""
    torch.library.register_autograd(op, lambda *_: no_second_derivative(op), lib=_LIBRARY)


def if_needed(needed: bool, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An output, or an empty stand-in for it: operators cannot return None."""
    return like.new_empty(shape if needed else (0,), dtype=dtype)


def or_none(tensor: Tensor) -> Tensor | None:
    return None if tensor.shape == (0,) else tensor
