"""Every candidate of every card matches the reference, in emulation."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from s2f_kernels.cases import Size
from s2f_kernels.ops import tiles
from s2f_kernels.ops.norm_conv import tunings as conv_tunings
from s2f_kernels.ops.norm_conv.op import norm_conv, norm_conv_backward, norm_conv_pooled
from s2f_kernels.ops.spectral_energy.op import activated_energy, activated_energy_backward
from s2f_kernels.ops.srm_conv import tunings as stem_tunings
from s2f_kernels.ops.srm_conv.op import stem, stem_backward
from s2f_kernels.ops.tuning import forced
from tests.backends import CUDA, on
from tests.s2f_kernels.ops.operands import activated, every_step_checked, output_gradient

MEAN, STD = (123.675, 116.28, 103.53), (58.4, 57.1, 57.4)
DTYPES = {"half": torch.bfloat16, "tf32": torch.float32, "exact": torch.float32}


def distinct(tunings):
    """The stages and the limit on registers mean nothing to the interpreter."""
    return sorted({tuning._replace(stages=1, registers=255) for tuning in tunings})


def conv_cases(table):
    return [
        pytest.param(precision, tuning, id=f"{precision}, {tuning}")
        for precision in DTYPES
        for tuning in [
            *distinct([t for lists in table.values() for t in lists[precision]]),
            *[conv_tunings.MODEST, conv_tunings.CUDNN] * (precision == "half"),
        ]
    ]


def use(precision):
    """`device` restores the setting."""
    torch.backends.cudnn.conv.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    return DTYPES[precision]


def layers(dtype, device="cpu"):
    """Aligned planes, of which a run takes several; and ragged pixels, in several runs."""
    for size, count, planar in ((Size(3, 20, 3, 16), 2, True), (Size(1, 20, 3, 131), 1, False)):
        sources = [
            activated(size, dtype, device, images=size.batch, planar=planar) for _ in range(count)
        ]
        weight = torch.randn(20, count * 20, 3, 3, device=device) / 9
        yield sources, weight, output_gradient(size, dtype, device, planar=False)


@on(["emulated"])
@pytest.mark.parametrize(("precision", "tuning"), conv_cases(conv_tunings.FORWARD))
def test_conv(device, precision, tuning):
    for sources, weight, _ in layers(dtype := use(precision)):
        with forced(tuning), every_step_checked():
            norm_conv(sources, weight, dtype, True)


@on(["emulated"])
@pytest.mark.parametrize(("precision", "tuning"), conv_cases(conv_tunings.BACKWARD))
def test_conv_backward(device, precision, tuning):
    for sources, weight, gradient in layers(use(precision)):
        with forced(tuning), every_step_checked():
            norm_conv_backward(sources, weight, gradient, True, True)


@on(["emulated"])
@settings(max_examples=10)
@given(
    st.integers(1, 5),
    st.integers(1, 7),
    st.sampled_from([1, 2, 3, 4, 8, 16, 21, 32, 48]),
    st.booleans(),
    st.sampled_from(conv_tunings.FORWARD["hopper"]["half"]),
)
def test_images_that_share_a_run_do_not_mix(device, batch, height, width, planar, tuning):
    torch.manual_seed(height * width)
    size, weight = Size(batch, 32, height, width), torch.randn(32, 32, 3, 3) / 9
    source = activated(size, torch.bfloat16, images=batch, planar=planar)
    alone = source._replace(x=source.x[-1:], affine=source.affine[-1:])
    with forced(tuning), every_step_checked():
        y, _ = norm_conv([source], weight, torch.bfloat16, True)
        assert torch.equal(y[-1:], norm_conv([alone], weight, torch.bfloat16, False)[0])
        norm_conv_pooled([source], weight, torch.bfloat16, activated(size)[1:])
        gradient = output_gradient(size, torch.bfloat16, planar=False)
        norm_conv_backward([source], weight, gradient, True, True)


@on(["emulated", CUDA])
@pytest.mark.parametrize("odd", [torch.inf, torch.nan])
def test_split_products_keep_an_infinity_and_a_nan_apart(device, odd):
    source = activated(Size(1, 16, 4, 16), device=device)._replace(affine=None)
    source.x[0, 3, 1, 5], weight = odd, torch.randn(16, 16, 3, 3, device=device)
    with forced(conv_tunings.FORWARD["ampere"]["exact"][0]):
        y, _ = norm_conv([source], weight, torch.float32, False)
    expected = torch.conv2d(source.x.cpu().double(), weight.cpu().double(), padding=1)
    torch.testing.assert_close(y.cpu(), expected.float(), atol=1e-4, rtol=0, equal_nan=True)


def stem_cases(table):
    return distinct(tuning._replace(warps=4) for tunings in table.values() for tuning in tunings)


def stem_operands():
    """Odd sides, so that the last windows hang over."""
    x = torch.randint(256, (3, 3, 15, 21), dtype=torch.uint8)
    return x, MEAN, STD, torch.randn(7, 90, 3, 3) / 30


@on(["emulated"])
@pytest.mark.parametrize("tuning", stem_cases(stem_tunings.FORWARD), ids=str)
def test_stem(device, tuning):
    with forced(tuning), every_step_checked():
        stem(*stem_operands(), None, torch.bfloat16, True)


@on(["emulated"])
@pytest.mark.parametrize("tuning", stem_cases(stem_tunings.GRADIENT), ids=str)
def test_stem_backward(device, tuning):
    gradient = output_gradient(Size(3, 7, 15, 21), torch.bfloat16)
    with forced(tuning), every_step_checked():
        stem_backward(*stem_operands(), gradient, False, True)


@on(["emulated", CUDA])
@pytest.mark.parametrize("sides", [(256, 256), (96, 35)], ids=str)
def test_fft(device, sides):
    from s2f_kernels.ops.spectral_energy.cuda import CUFFT, candidates

    source, weights = activated(Size(1, 2, *sides), device=device), torch.rand(1, *sides)
    source.affine[:, 1].abs_()  # any kernel is right on a dead plane
    *ours, library = candidates(source.x)
    assert len(ours) > 1
    assert library == CUFFT
    for candidate in ours:
        with forced(candidate), every_step_checked():
            grad = torch.randn_like(activated_energy(source, weights.to(device)))
            activated_energy_backward(source, weights.to(device), grad, source.x / 9, True)


def test_every_generation_has_its_own_lists():
    generations = {tiles.generation_of(major) for major in range(8, 20)}
    assert len({tiles.generation_of(major) for major in (8, 9, 10, 12)}) == 4
    for module in (conv_tunings, stem_tunings):
        tables = module.FORWARD, getattr(module, "BACKWARD", None) or module.GRADIENT
        assert all(table.keys() == generations for table in tables)
