"""A BatchNorm module as a scale and a shift, which the next kernel applies as it loads."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

Norm = nn.BatchNorm2d | nn.SyncBatchNorm


def needs_sums(norm: Norm) -> bool:
    return norm.training or norm.running_mean is None


def affine_of(norm: Norm, y: Tensor, sums: Tensor | None, bias: Tensor | None) -> Tensor:
    """[B,2,C] such that norm(y + bias) is y·affine[:,0] + affine[:,1].

    `sums` are y's channel sums, if needs_sums(norm). Running statistics change as they would in a
    call of the module. Nothing is cached, so every edit of a parameter shows at once.
    """
    dtype = torch.promote_types(y.dtype, torch.float32)
    if sums is None:
        assert norm.running_mean is not None
        assert norm.running_var is not None
        variance, centre = norm.running_var.to(dtype), norm.running_mean.to(dtype)
        # A copy, since a later training step changes the buffer before this one's backward pass.
        centre = centre.clone() if bias is None else centre - bias
    else:
        centre, variance = _batch_statistics(norm, y, sums, bias).to(dtype)
        if bias is not None:  # it cancels, but optimisers and DDP expect its gradient of zero
            centre = centre.add(bias, alpha=0)
    scale = torch.rsqrt(variance + norm.eps)
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = -centre * scale if norm.bias is None else norm.bias - centre * scale
    return torch.stack([scale, shift]).expand(y.shape[0], -1, -1)


def _batch_statistics(norm: Norm, y: Tensor, sums: Tensor, bias: Tensor | None) -> Tensor:
    pixels = y.shape[0] * y.shape[2] * y.shape[3]
    count: int | Tensor = max(pixels, 1)
    shared = _is_shared(norm)
    if shared:
        local = torch.cat([sums, sums.new_full((1, sums.shape[1]), pixels)])
        total = _SumOverRanks.apply(local, norm.process_group)
        sums, count = total[:2], total[2].detach()
    elif pixels == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {y.shape}"
        )
    mean, mean_square = sums / count
    variance = torch.addcmul(mean_square, mean, mean, value=-1).clamp_min(0)
    if norm.training and norm.track_running_stats:
        with torch.no_grad():
            assert norm.num_batches_tracked is not None
            batches = norm.num_batches_tracked.add_(1)
            if shared or pixels:
                unbiased = variance * (count / (count - 1))
                _track(norm, mean if bias is None else mean + bias, unbiased, batches)
    return torch.stack([mean, variance])


def _track(norm: Norm, mean: Tensor, variance: Tensor, batches: Tensor) -> None:
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        assert running is not None
        if norm.momentum is None:
            running.add_((value - running) / batches)
        else:
            running.lerp_(value.to(running.dtype), norm.momentum)


def _is_shared(norm: Norm) -> bool:
    if not isinstance(norm, nn.SyncBatchNorm) or not norm.training or not dist.is_initialized():
        return False
    return dist.get_world_size(norm.process_group) > 1


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None
