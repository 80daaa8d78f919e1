import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch

from s2f_kernels import nn, spectral_energy
from s2f_kernels.cases import CASES, Size, errors
from s2f_kernels.ops import dispatch
from s2f_kernels.ops.spectral_energy import op
from tests.backends import KERNELS, LOWER_LEVELS, REAL, on

CASE = next(case for case in CASES if case.name == "spectral_energy")


@on([*REAL, *LOWER_LEVELS])
@pytest.mark.parametrize("size", op.SIZES)
def test_every_fused_size(device, size):
    inputs = CASE.inputs(torch.float32, device, Size(1, 3, size, size))
    assert op.uses_kernel(inputs[0])
    forward, backward = errors(CASE, inputs)
    assert forward <= 1e-5
    assert backward <= 1e-4


@on(KERNELS)
def test_a_cosine_reads_its_two_bins_of_the_mask(device):
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    wave = torch.cos(2 * torch.pi * (3 * y - 5 * x) / 64)[None, None]
    mask = torch.full((1, 64, 64), -100.0)
    mask[0, 32 + 3, 32 - 5], mask[0, 32 - 3, 32 + 5] = 100, 0
    energy = spectral_energy(wave.to(device), mask.to(device))
    assert energy.item() == pytest.approx(32 * (1 + 0.5), rel=1e-5)


@on([*KERNELS, "stock"])
def test_dead_and_constant_planes_have_bounded_gradients(device):
    x = torch.tensor([0.0, 3.7], device=device).view(1, 2, 1, 1).repeat(1, 1, 64, 64)
    mask = torch.randn(2, 64, 64, device=device, requires_grad=True)
    spectral_energy(x.requires_grad_(), mask).sum().backward()
    assert not x.grad[0, 0].any()
    assert not mask.grad[0].any()
    assert x.grad[0, 1].norm() <= 64


@on(KERNELS)
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_squares_neither_overflow_nor_vanish(device, scale):
    x, mask = CASE.inputs(torch.float32, device, Size(1, 2, 64, 64))
    forward, backward = errors(CASE, [(x.detach() * scale).requires_grad_(), mask])
    assert forward <= 1e-5
    assert backward <= 1e-4


@on(REAL)
def test_saves_no_spectrum(device):
    x, mask = CASE.inputs(torch.float32, device)
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.update({t.data_ptr(): t.nbytes}), lambda _: None
    ):
        spectral_energy(x, mask)
    assert saved.pop(x.data_ptr())
    assert list(saved.values()) == [mask.nbytes]


@pytest.mark.parametrize("installed", [None, "13"])
def test_a_gpu_without_a_recent_cupy_warns_once_with_the_command(monkeypatch, installed):
    monkeypatch.setattr(dispatch, "_family_of", lambda device: "gpu")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: installed)
    without_from_external = SimpleNamespace(cuda=SimpleNamespace(Stream=object))
    monkeypatch.setitem(sys.modules, "cupy", without_from_external)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    op._find_cupy.cache_clear()
    try:
        with pytest.warns(UserWarning, match="pip install cupy-cuda12x") as caught:
            results = [errors(CASE, CASE.inputs(torch.float32, "cpu")) for _ in range(2)]
    finally:
        op._find_cupy.cache_clear()
    assert len(caught) == 1
    assert max(results[1]) <= 1e-5


def test_initial_masks():
    def corner_and_centre(band, variant):
        mask = nn.FrequencyAttention(4, 2, 9 if variant == "release" else 8, band, variant).mask
        return [mask[1, 0, 0].item(), mask[1, 4, 4].item()]

    assert corner_and_centre("high", "paper") == [1, 0.5]
    assert corner_and_centre("low", "paper") == [0.5, 1]
    assert corner_and_centre("high", "release") == [0, 5]
    assert corner_and_centre("low", "release") == [5, 0]


def test_gains():
    x = torch.randn(2, 4, 64, 64)
    paper = nn.FrequencyAttention(4, 2, 64)
    paper.weight.data = torch.tensor([3.0, -1.0])
    gain = 3 * spectral_energy(x, paper.mask)[:, 0] / (64**2 * 2)
    torch.testing.assert_close(paper(x)[:, :2], x[:, :2] * gain.view(2, 1, 1, 1))
    assert not paper(x)[:, 2:].any()

    release = nn.FrequencyAttention(4, 2, 64, variant="release")
    release.weight.data *= 1e-3
    gain = torch.sigmoid(release.weight.flatten() * spectral_energy(x, release.mask, True))
    torch.testing.assert_close(release(x), x * gain[..., None, None])


@on(["cpu", *LOWER_LEVELS])
@pytest.mark.parametrize("channels", [6, 8, 12, 32])
def test_channels_last_planes_are_read_in_bundles(device, channels):
    x, *rest = CASE.inputs(torch.float32, device, Size(2, channels, 64, 64))
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    forward, backward = errors(CASE, [x, *rest])
    assert forward <= 1e-5
    assert backward <= 1e-4
