"""BatchNorm's gradient adds terms that are tiny at each pixel, and count only in their sum."""

import pytest
import torch

from s2f_kernels.cases import gradients, relative_error
from s2f_kernels.ops.norm_conv.op import norm_conv
from s2f_kernels.ops.norm_relu.reference import Activated
from s2f_kernels.ops.srm_conv.op import stem
from tests.backends import KERNELS, REAL, on


@on(KERNELS)
@pytest.mark.parametrize("operator", ["norm_conv", "stem"])
def test_terms_below_bfloat16s_precision_are_not_rounded_away(device, operator):
    def weight_gradient(dtype, device):
        weight = torch.zeros(32, 30 if operator == "stem" else 1, 3, 3).to(device, dtype)
        x = torch.arange(64.0).expand(2, 1, 16, 64).to(device, dtype)
        if operator == "stem":
            y, sums = stem(x, weight.requires_grad_(), [], [], True)
        else:
            y, sums = norm_conv([Activated(x, None)], weight.requires_grad_(), True)
        grad_sums = torch.tensor([[2e-3], [0.0]]).to(sums).expand_as(sums)
        (grad,) = torch.autograd.grad([y, sums], weight, [cancelling.to(y), grad_sums])
        return grad.double().mean(0)

    # Between 1 and 2, bfloat16 has steps of 8e-3.
    one = (1 + torch.rand(1, 32, 16, 64)).bfloat16()
    cancelling = torch.cat([one, -one])
    expected = weight_gradient(torch.float64, "cpu")
    assert relative_error(weight_gradient(torch.bfloat16, device), expected) < 0.1


@on(REAL)
def test_releasing_the_output_changes_no_gradient(device):
    x = torch.randn(2, 4, 9, 9, device=device, requires_grad=True)
    weight = torch.randn(5, 4, 3, 3, device=device, requires_grad=True)
    results = []
    for release in (False, True):
        y, sums = norm_conv([Activated(x, None)], weight, True, release_output=release)
        results.append(gradients([y * 2, sums], [x, weight]))
    assert max(map(relative_error, *results)) < 1e-5
