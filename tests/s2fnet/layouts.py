"""Training in any layout of the weights. Run by torchrun, it checks that on two processes."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from s2fnet.runtime.ranks import ALONE, join_ranks
from s2fnet.training.recipe import Recipe
from s2fnet.training.trainer import Trainer
from tests.agreement import random_views

LAYOUTS = ("contiguous", "channels_last", "shuffled", "with gaps")


def laid_out(model, layout, seed=0):
    """A copy with the same values."""
    model, dice = copy.deepcopy(model), random.Random(seed)
    if layout == "channels_last":
        return model.to(memory_format=torch.channels_last)
    for weight in model.parameters():
        if layout == "shuffled":
            order = dice.sample(range(weight.ndim), weight.ndim)
            weight.data = torch.empty_permuted(weight.shape, order).copy_(weight.data)
        elif layout == "with gaps":
            weight.data = torch.stack([weight.data] * 2, -1)[..., 0]
    return model


class Network(nn.Module):
    """Its gradients have the same bits in any layout: an optimiser would magnify rounding."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(n, 6, 3, 3) / 7 for n in (6, 6, 1))

    def forward(self, views):
        x = views.flatten(1, 2) / 255
        for weight in self.weights:
            x = F.conv2d(x.tanh(), weight.contiguous())
        return x.mean((2, 3))


def weights_after(layouts, ranks=ALONE, **recipe):
    """Two steps in each layout, with a resume in between."""
    torch.manual_seed(0)
    model, state = Network(), None
    for layout in layouts:
        trainer = Trainer(
            laid_out(model, layout), Recipe("", lr=1e-3, **recipe), ranks, torch.clone
        )
        ranks.follow_leader([weight.detach() for weight in trainer.parameters])
        if state:
            trainer.load_state_dict(state)
        for _ in range(2):
            views, labels = random_views(4, 16), np.array([0, 0, 1, 1])
            trainer.step(views[ranks.share], labels[ranks.share], 4)
        trainer.settle([])
        state = trainer.state_dict()
    return nn.utils.parameters_to_vector(weight.contiguous() for weight in trainer.parameters)


def main():
    with join_ranks(torch.device("cpu")) as ranks:
        expected = weights_after(["contiguous"] * 2, ranks)
        for pair in (*zip(LAYOUTS[1:], LAYOUTS[1:], strict=True), LAYOUTS[:2]):
            found = weights_after([pair[ranks.rank]] * 2, ranks)
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-6, msg=str(pair))


if __name__ == "__main__":
    main()
