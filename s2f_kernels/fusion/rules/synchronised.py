"""SyncBatchNorm as one torch function. Its own forward hides the work in an autograd Function."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from s2f_kernels._torch import saved_tensor_hooks
from s2f_kernels.fusion.tape.nodes import final, update_statistics
from s2f_kernels.ops.fused_pass.sweeps import summed_over_ranks
from s2f_kernels.patterns import shared_group

_PER_CHANNEL = 0, 2, 3


@contextmanager
def synchronising(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Those that share their statistics call `shared_batch_norm` meanwhile."""
    with ExitStack() as stack:
        for norm in modules:
            if (
                type(norm) is nn.SyncBatchNorm
                and shared_group(norm)
                and "forward" not in vars(norm)
            ):
                vars(norm)["forward"] = partial(_forward, norm, saved_tensor_hooks())
                stack.callback(vars(norm).pop, "forward", None)
        yield


def _forward(norm: nn.SyncBatchNorm, hooks: Any, input: Tensor) -> Tensor:
    group = shared_group(norm)
    # A checkpoint within the model will run its part again, with PyTorch's own forward.
    if not group or input.ndim != 4 or saved_tensor_hooks() != hooks:
        return nn.SyncBatchNorm.forward(norm, input)
    mean = variance = None
    momentum = norm.momentum or 0.0
    if norm.track_running_stats and norm.num_batches_tracked is not None:
        mean, variance = norm.running_mean, norm.running_var
        norm.num_batches_tracked.add_(1)
        if norm.momentum is None:
            momentum = 1 / float(norm.num_batches_tracked)
    return shared_batch_norm(
        input, mean, variance, norm.weight, norm.bias, True, momentum, norm.eps, group
    )


@torch.overrides.wrap_torch_function(lambda x, *_: (x,))
def shared_batch_norm(
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
    group: str,
) -> Tensor:
    """F.batch_norm in training, over the batches of a whole process group.

    It sends the same two messages as the fused pass, so each process may take either way.
    """
    with torch.no_grad():
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        count = torch.full(
            (x.shape[1],), x.numel() // x.shape[1], dtype=torch.float64, device=x.device
        )
        moments = count.new_zeros((3, len(count), 1))
        if x.numel():
            variance, mean = (v.double() for v in torch.var_mean(wide, _PER_CHANNEL, correction=0))
            moments = torch.stack([count, count * mean, count * (variance + mean**2)])[..., None]
        count, total, squares = summed_over_ranks(moments, group)[..., 0]
        mean = total / count
        variance = (squares / count - mean**2).clamp_min(0)
        if running_mean is not None:
            unbiased = variance * count / (count - 1)
            batch = [value.to(running_mean.dtype) for value in (mean, unbiased)]
            update_statistics((running_mean, running_var), batch, momentum)
        statistics = torch.stack([mean, (variance + eps).rsqrt(), count]).to(wide.dtype)
    return _Normalised.apply(x, weight, bias, statistics[..., None, None], group)


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, statistics: Tensor, group: str
    ) -> Tensor:
        mean, inverse, _ = statistics
        scale = inverse if weight is None else inverse * weight[:, None, None]
        ctx.group = group
        ctx.save_for_backward(x, weight, scale, statistics)
        y = (x - mean) * scale
        return (y if bias is None else y + bias[:, None, None]).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, (mean, inverse, count) = ctx.saved_tensors
        with torch.no_grad():
            centred, wide = x - mean, grad.to(mean.dtype)
            own = torch.stack([(wide * centred).sum(_PER_CHANNEL), wide.sum(_PER_CHANNEL)])
            shared = summed_over_ranks(own.to(torch.float64, copy=True), ctx.group)
            slope, constant = shared.to(own.dtype)[..., None, None] / count
            by_x = (wide - constant - centred * slope * inverse**2) * scale
            found = by_x, own[0] * inverse.flatten(), own[1].clone(), None, None
        pairs = zip(found, ctx.needs_input_grad, strict=True)
        return tuple(final([g if needed else None for g, needed in pairs], x, weight, grad))
