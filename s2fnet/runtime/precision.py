"""A job's precision, set for the calling thread alone. torch's own switches are process-wide."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from s2f_kernels.precision import exact_kernels
from s2fnet.runtime.settings import Precision, require_choice

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """For forward passes."""
    return torch.autocast(device.type, _HALVES.get(precision), enabled=precision in _HALVES)


@contextmanager
def float32_mode(precision: Precision, device: torch.device, fused: bool) -> Iterator[None]:
    """For forward and backward passes. All but "fp32" follow torch: by default, TF32 in convs.

    The pass of a `fused` model calls no conv of torch's, so it is spared the cost of watching them.
    """
    require_choice("precision", precision, Precision)
    with ExitStack() as stack:
        if precision == "fp32":
            stack.enter_context(exact_kernels())
            # Or a GPU's backward pass would run on another thread.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if not fused and (rounding := _rounding_layers(device)):
                stack.enter_context(_Unrounded(rounding))
        yield


def _rounding_layers(device: torch.device) -> list[Any]:
    """The functions whose float32 products torch's settings allow to be rounded there."""
    backends: Any = torch.backends
    settings = {F.conv2d: backends.mkldnn.conv, F.linear: backends.mkldnn.matmul}
    if device.type == "cuda":
        settings = {F.conv2d: backends.cudnn.conv, F.linear: backends.cuda.matmul}
    return [f for f, setting in settings.items() if setting.fp32_precision in ("tf32", "bf16")]


class _Unrounded(TorchFunctionMode):
    """Runs these functions in float64, unless cuDNN can be told for the one call."""

    def __init__(self, functions: list[Any]) -> None:
        super().__init__()
        self.functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self.functions or not args or args[0].dtype != torch.float32:
            return func(*args, **kwargs)
        by_name = any(isinstance(value, str) for value in (*args, *kwargs.values()))  # a padding
        # cuDNN's backward pass takes no such argument.
        if func is F.conv2d and args[0].is_cuda and not (torch.is_grad_enabled() or by_name):
            return conv_without_tf32(*args, **kwargs)
        wide = {name: _widened(value) for name, value in kwargs.items()}
        return func(*map(_widened, args), **wide).float()


def conv_without_tf32(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """F.conv2d, which passes the process's settings on to this same function."""
    cudnn = torch.backends.cudnn
    return torch._convolution(
        *(x, weight, bias, _pair(stride), _pair(padding), _pair(dilation)),
        transposed=False,
        output_padding=(0, 0),
        groups=groups,
        benchmark=cudnn.benchmark,
        deterministic=cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
        cudnn_enabled=cudnn.enabled,
        allow_tf32=False,
    )


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) else value
