"""SyncBatchNorm as one torch function. Its own forward hides the work in an autograd Function."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from s2f_kernels.fused import shared_group


def synchronised_forward(norm: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    group = shared_group(norm)
    if not group or input.ndim != 4:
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
    """F.batch_norm in training, over the batches of a whole process group."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    total = wide.sum((0, 2, 3), dtype=torch.float64)
    count = torch.full_like(total, x.numel() // x.shape[1])
    count, total = _SumOverRanks.apply(torch.stack([count, total]), group)
    mean = total / count
    centred = wide - mean.to(wide.dtype)[:, None, None]
    variance = _SumOverRanks.apply(centred.square().sum((0, 2, 3)), group) / count
    if running_mean is not None:
        unbiased = variance * count / (count - 1)
        for running, value in ((running_mean, mean), (running_var, unbiased)):
            running.lerp_(value.detach().to(running.dtype), momentum)
    scale = (variance + eps).rsqrt().to(wide.dtype) * (1 if weight is None else weight)
    y = centred * scale[:, None, None]
    return (y if bias is None else y + bias[:, None, None]).to(x.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=dist.distributed_c10d._resolve_process_group(group))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None
