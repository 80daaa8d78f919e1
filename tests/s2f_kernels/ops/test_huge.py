"""Outputs of more than 2**31 elements, from one small image repeated without a copy."""

import pytest
import torch

import s2f_kernels
from s2f_kernels.cases import relative_error
from tests.backends import CUDA, REAL, on

pytestmark = pytest.mark.huge


@on(REAL)
def test_srm_both_ways(device):
    one = torch.randn(1, 3, 256, 256, device=device).bfloat16().requires_grad_()
    many = one.detach().expand(365, -1, -1, -1).requires_grad_()
    out, expected = s2f_kernels.srm(many), s2f_kernels.srm(one)
    assert out.numel() > 2**31
    assert torch.equal(out[-1], expected[0])
    (grad,) = torch.autograd.grad(out, many, out.detach())
    assert torch.equal(grad[-1], torch.autograd.grad(expected, one, expected.detach())[0][0])


@on([CUDA])
def test_stem_and_spectrum_both_ways(device):
    def run(batch):
        x = image.expand(batch, -1, -1, -1).requires_grad_()
        y = s2f_kernels.srm_conv(x, weight)
        energy = s2f_kernels.spectral_energy(y, mask)
        grad_x, grad_weight = torch.autograd.grad(energy.sum(), (x, weight))
        return y[-1].clone(), energy[-1], grad_x[-1], grad_weight / batch

    image = torch.randn(1, 3, 256, 256, device=device).bfloat16()
    weight = torch.randn(32, 90, 3, 3, device=device).bfloat16().requires_grad_()
    mask = torch.randn(8, 256, 256, device=device)
    assert all(relative_error(*pair) <= 1e-2 for pair in zip(run(1030), run(1), strict=True))
