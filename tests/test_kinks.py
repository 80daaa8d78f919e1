"""The comparison of gradients forgives a ReLU that rounding flips, and nothing else."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples.public_models import block
from s2f_kernels.ops.steps import observed
from tests.backends import REAL, on
from tests.kinks import gradient_errors
from tests.s2f_kernels.fusion.fusing import assert_same_calls, outcome, with_twin


class Edge(nn.Module):
    """Its first activation gets three values that lie `offset` from a kink."""

    def __init__(self, activation, kink, offset, checkpointed=False):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 8))
        self.tail = nn.Sequential(activation, nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.value, self.checkpointed = kink + offset, checkpointed

    def forward(self, x):
        x = x * self.weight
        x[0, :3] += self.value - x[0, :3].detach()
        return checkpoint(self.tail, x, use_reentrant=False) if self.checkpointed else self.tail(x)


def either_side(activation, kink, offset, device, checkpointed=False):
    plain = Edge(activation, kink, offset, checkpointed).to(device)
    other = copy.deepcopy(plain)
    other.value = kink - offset
    return plain, other, torch.randn(6, 8).to(device)


@on(REAL)
@pytest.mark.parametrize("offset", [1e-6, -1e-6])
@pytest.mark.parametrize(
    ("activation", "kink", "checkpointed"),
    [
        (nn.ReLU(), 0, True),
        (nn.ReLU(inplace=True), 0, False),
        (nn.Hardtanh(), -1, False),
        (nn.Hardtanh(inplace=True), 1, False),
    ],
)
def test_a_flip_by_rounding_is_no_mismatch(device, activation, kink, checkpointed, offset):
    *models, x = either_side(activation, kink, offset, device, checkpointed)
    literally = (outcome(model, x, 0)[1] for model in models)
    assert max(gradient_errors(*literally, 2e-2).values()) > 1
    assert_same_calls(*models, x)


def test_a_flip_beyond_rounding_is_one():
    plain, other, x = either_side(nn.ReLU(), 0, 1e-3, "cpu")
    found = outcome(other, x, 0)[1]
    assert gradient_errors(found, outcome(plain, x, 0, like=found)[1], 2e-2)["weight"] > 1


def test_a_flip_hides_no_other_error():
    plain, other, x = either_side(nn.ReLU(), 0, 1e-6, "cpu")
    other.weight.register_hook(lambda grad: grad * 1.03)
    with pytest.raises(AssertionError, match="the gradient of weight"):
        assert_same_calls(plain, other, x)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sources, weight, *rest: (sources, weight * 1.03, *rest),
        lambda sources, *rest: ([source._replace(low=0.01) for source in sources], *rest),
    ],
    ids=["scale", "mask"],
)
def test_a_wrong_backward_kernel_is_caught(spoil):
    def spoiled(name, kernel, _, arguments):
        return kernel(*spoil(*arguments) if name == "norm_conv_backward" else arguments)

    models, x = with_twin(block(32, 2)), torch.randn(2, 32, 24, 24)
    with observed(spoiled), pytest.raises(AssertionError, match="the gradient of"):
        assert_same_calls(*models, x, calls=1)
