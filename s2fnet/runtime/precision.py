"""A job's precision, set for the calling thread alone. torch's own switches are process-wide."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from s2f_kernels._torch import (
    DispatchMode,
    convolution,
    decomposition,
    pop_dispatch_mode,
    push_dispatch_mode,
    schema_of,
    tree_map_only,
)
from s2f_kernels.precision import exact_kernels, rounds_convs, rounds_matrix_products
from s2fnet.runtime.errors import require_choice
from s2fnet.runtime.settings import Precision

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# What torch's layers come down to, by the setting that they follow.
_CONVS = {"aten::convolution", "aten::convolution_backward"}
_MATRIX_PRODUCTS = {
    *(f"aten::{name}" for name in ("mm", "bmm", "mv", "dot", "_addmm_activation")),
    *(
        f"aten::{name}{end}"
        for name in ("addmm", "addmv", "addbmm", "baddbmm")
        for end in ("", "_")
    ),
    *(f"aten::_scaled_dot_product_flash_attention_for_cpu{end}" for end in ("", "_backward")),
    *("aten::_native_multi_head_attention", "aten::_transformer_encoder_layer_fwd"),
}


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """For forward passes."""
    return torch.autocast(device.type, _HALVES.get(precision), enabled=precision in _HALVES)


@contextmanager
def float32_mode(precision: Precision, device: torch.device, fused: bool) -> Iterator[None]:
    """For forward and backward passes. All but "fp32" follow torch: by default, TF32 in convs.

    A `fused` model calls no conv of torch's, so it is spared the cost of watching for them.
    """
    require_choice("precision", precision, Precision)
    with ExitStack() as stack:
        if precision == "fp32":
            stack.enter_context(exact_kernels())
            # Or a GPU's backward pass would run on another thread.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            names = _CONVS if not fused and rounds_convs(device) else set()
            if names := names | (_MATRIX_PRODUCTS if rounds_matrix_products(device) else set()):
                stack.enter_context(_Unrounded(names))
        yield


class _Unrounded(DispatchMode):
    """Runs these operators in float64, unless cuDNN can be told for the one call.

    Down here it also sees backward passes, compiled code, and the calls that `fuse` has put off.
    """

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self.names = names
        self.supports_higher_order_operators = True

    def __enter__(self) -> "_Unrounded":
        push_dispatch_mode(self)  # torch's own __enter__ also sets flags that all threads share
        return self

    def __exit__(self, *_: Any) -> None:
        pop_dispatch_mode()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would leave the model uncompiled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (schema := schema_of(func)) is None:
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # we see what the subclass makes of it
        if schema.name not in self.names:
            # In inference mode conv2d, for one, arrives whole.
            if torch.is_inference_mode_enabled() and (parts := decomposition(func)):
                with self:
                    return parts(*args, **kwargs)
            return func(*args, **kwargs)
        if args[0].dtype != torch.float32:
            return func(*args, **kwargs)
        # cuDNN's backward pass takes no such argument.
        if func is torch.ops.aten.convolution.default and args[0].is_cuda:
            return conv_without_tf32(*args)
        return _in_float64(func, args, kwargs)


def conv_without_tf32(*args: Any) -> Tensor:
    """torch.convolution, which passes the process's settings on to this same function."""
    cudnn = torch.backends.cudnn
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    settings = cudnn.benchmark, deterministic, cudnn.enabled
    return convolution(*args, *settings, False)  # type: ignore[call-overload]


def _in_float64(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def cast(values: Any, source: torch.dtype, target: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(target) if x.dtype == source else x, values)

    wide_args, wide_kwargs = cast((args, kwargs), torch.float32, torch.float64)
    result = func(*wide_args, **wide_kwargs)
    if not schema_of(func).is_mutable:
        return cast(result, torch.float64, torch.float32)
    target = kwargs.get("out", args[0])
    return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
