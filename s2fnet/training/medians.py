"""BatchNorm's statistics for validation and for saving.

Residuals are heavy-tailed, so one odd image spoils a running mean of variances, and a running mean
lags behind the weights too. These are medians over fresh batches, at the present weights. Training
never reads them, so setting them leaves its course as it was.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from s2f_kernels._torch import BatchNorm
from s2fnet.data.loading.loader import Batches
from s2fnet.models.eval_mode import buffers_kept
from s2fnet.runtime.ranks import ALONE, Ranks

FEWEST_BATCHES, _MOST_BATCHES = 9, 61
_STEPS_PER_BATCH = 4  # a batch costs a third of a step


def batches_after(steps: int) -> int:
    """How many batches an epoch of so many steps can afford. An odd number has a middle."""
    return min(max(steps // _STEPS_PER_BATCH | 1, FEWEST_BATCHES), _MOST_BATCHES)


def whole_batches(epoch: Batches, count: int) -> Batches:
    """`count` full batches of an epoch's files. A small data set is shuffled and dealt again."""
    size, random = min(epoch.size, len(epoch.order)), np.random.RandomState(epoch.seed[0])
    dealt = min(len(epoch.order) // size, count)
    rounds = [random.permutation(epoch.order)[: dealt * size] for _ in range(0, count, dealt)]
    return replace(epoch, order=np.concatenate(rounds)[: count * size], size=size)


def learning_norms(model: nn.Module) -> list[Any]:
    """A layer that is frozen, by its mode or by a momentum of 0, keeps its statistics."""
    norms = (part for part in model.modules() if isinstance(part, BatchNorm))
    return [n for n in norms if n.training and n.track_running_stats and n.momentum != 0]


def statistics_of(model: nn.Module) -> list[Tensor]:
    return [buffer for n in learning_norms(model) for buffer in (n.running_mean, n.running_var)]


def set_median_statistics(
    model: nn.Module,
    batches: Iterable[Tensor],
    forward: Callable[[Tensor], object],
    ranks: Ranks = ALONE,
) -> None:
    """`forward` runs the model in train mode. No other buffer changes, nor any if this raises."""
    norms = learning_norms(model)
    momenta, statistics, measured = [norm.momentum for norm in norms], statistics_of(model), []
    try:
        with torch.no_grad(), buffers_kept(model):
            for norm in norms:
                norm.momentum = 1.0  # the running statistics are then the batch's own
            for views in batches:
                forward(views)
                measured.append(torch.cat([buffer.float() for buffer in statistics]))
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
    if everyones := ranks.gather(values.cpu().numpy() for values in measured):
        stacked = torch.from_numpy(np.stack(everyones))
        medians = stacked.median(0).values.split([*map(len, statistics)])
        for buffer, median in zip(statistics, medians, strict=True):
            buffer.copy_(median)
