import importlib.util
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from s2f_kernels import nn, spectral_energy
from s2f_kernels.cases import CASES, Size, errors
from s2f_kernels.ops import dispatch
from s2f_kernels.ops.spectral_energy import cpu, op
from s2f_kernels.ops.spectral_energy.sizes import SIDES
from tests.backends import KERNELS, LOWER_LEVELS, REAL, on
from tests.s2f_kernels.ops.operands import FUSED_SIZES

CASE = next(case for case in CASES if case.name == "spectral_energy")


def assert_fused_and_right(size, device):
    inputs = CASE.inputs(torch.float32, device, size)
    assert op.uses_kernel(inputs[0])
    forward, backward = errors(CASE, inputs)
    assert forward <= 1e-5, size
    assert backward <= 1e-4, size


def test_the_fused_sides():
    products = {2**a * 3**b * 5**c * 7**d for a, b, c, d in itertools.product(range(10), repeat=4)}
    assert list(SIDES) == sorted(n for n in products if 16 <= n <= 512)


@on(["cpu", *LOWER_LEVELS])
def test_every_fused_side_as_height_and_as_width(device):
    for side in SIDES:
        assert_fused_and_right(Size(1, 1, side, 21), device)
        assert_fused_and_right(Size(1, 1, 18, side), device)


@on([*REAL, *LOWER_LEVELS])
@pytest.mark.parametrize("sides", FUSED_SIZES, ids=str)
def test_fused_sizes(device, sides):
    assert_fused_and_right(Size(1, 3, *sides), device)


@on(["cpu", *LOWER_LEVELS])
@settings(max_examples=10)
@given(st.sampled_from(SIDES[:40]), st.sampled_from(SIDES[:40]), st.integers(0, 4))
def test_a_plane_does_not_depend_on_its_batch(device, height, width, image):
    def energy_and_gradient(x):
        energy = spectral_energy(x, mask, per_channel=True)
        return energy, torch.autograd.grad(energy.sum(), x)[0]

    x, mask = CASE.inputs(torch.float32, device, Size(5, 4, height, width))
    together, alone = energy_and_gradient(x), energy_and_gradient(x[image, None])
    assert all(torch.equal(a[image], b[0]) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize("sides", [(22, 64), (64, 22), (64, 3), (1, 64)], ids=str)
def test_the_cpu_kernel_refuses_a_size_that_it_cannot_transform(sides):
    x, weights = torch.ones(1, 1, *sides), torch.ones(1, *sides)
    assert not op.uses_kernel(x)
    with pytest.raises(RuntimeError, match="no FFT"):
        cpu.forward(x, None, weights, torch.empty(1, 1))


def test_a_compiled_call_chooses_anew_for_each_size():
    compiled = torch.compile(spectral_energy, fullgraph=True, dynamic=True, backend="aot_eager")
    for sides in [(20, 18), (21, 35), (22, 18), (20, 12)]:
        x, mask = torch.randn(2, 4, *sides), torch.randn(2, *sides)
        torch.testing.assert_close(compiled(x, mask), spectral_energy(x, mask))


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
@pytest.mark.parametrize("sides", [(64, 64), (35, 21)], ids=str)
def test_squares_neither_overflow_nor_vanish(device, scale, sides):
    x, mask = CASE.inputs(torch.float32, device, Size(1, 2, *sides))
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
@pytest.mark.parametrize("sides", [(64, 64), (21, 35)], ids=str)
def test_channels_last_planes_are_read_in_bundles(device, channels, sides):
    x, *rest = CASE.inputs(torch.float32, device, Size(2, channels, *sides))
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    forward, backward = errors(CASE, [x, *rest])
    assert forward <= 1e-5
    assert backward <= 1e-4
