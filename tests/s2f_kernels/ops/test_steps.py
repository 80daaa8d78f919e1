"""Single steps of the fused pass against their references, at the corners of their kernels."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from s2f_kernels import reference
from s2f_kernels.cases import Size
from s2f_kernels.ops.batch_norm.op import batch_norm, batch_norm_backward
from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.comparison import relative_error
from s2f_kernels.ops.gate.op import gate, gate_backward
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.norm_conv.op import norm_conv, norm_conv_backward, norm_conv_pooled
from s2f_kernels.ops.norm_relu.op import norm_relu, norm_relu_backward
from s2f_kernels.ops.operands import Activated, OutputGradient
from s2f_kernels.ops.spectral_energy.op import activated_energy, activated_energy_backward
from s2f_kernels.ops.srm_conv.op import stem, stem_backward
from s2f_kernels.precision import exact_kernels
from tests.backends import CUDA, KERNELS, LOWER_LEVELS, REAL, on
from tests.s2f_kernels.ops.operands import (
    FUSED_SIZES,
    activated,
    every_step_checked,
    image,
    output_gradient,
)

MEAN, STD = (123.675, 116.28, 103.53), (58.4, 57.1, 57.4)
PRECISIONS = {
    "exact": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


@pytest.fixture(params=PRECISIONS)
def dtype(request, device):
    """`device` has turned TF32 off, and will restore the setting."""
    if request.param == "tf32":
        torch.backends.cudnn.conv.fp32_precision = "tf32"
    return PRECISIONS[request.param]


def run_conv(size, outputs, dtype, device, count=2, **options):
    sources = [activated(size, dtype, device, images=size.batch, **options) for _ in range(count)]
    weight = torch.randn(outputs, count * size.channels, 3, 3, device=device) / 9
    result = size._replace(channels=outputs)
    with every_step_checked():
        norm_conv(sources, weight, dtype, True)
        norm_conv_pooled(sources, weight, dtype, activated(result, dtype, device)[1:])
        gradient = output_gradient(result, dtype, device, planar=False)
        norm_conv_backward(sources, weight, gradient, True, True)
    return sources, weight, gradient


@on(KERNELS)
def test_conv_of_two_planar_sources(device, dtype):
    run_conv(Size(2, 32, 5, 67), 32, dtype, device, bounds=(-1.0, 1.5))


@on(KERNELS)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (24, 40), (64, 64), (72, 8)])
def test_conv_of_any_width(device, inputs, outputs):
    run_conv(Size(1, inputs, 3, 9), outputs, torch.bfloat16, device, count=1, planar=False)


@on(KERNELS)
def test_conv_gives_either_gradient_alone(device):
    sources, weight, gradient = run_conv(Size(1, 8, 3, 5), 8, torch.float32, device)
    plain = [Activated(sources[0].x.mT.contiguous().mT)]
    with every_step_checked():
        norm_conv_backward(sources, weight, gradient, True, False)
        norm_conv_backward(sources, weight, gradient, False, True)
        norm_conv_backward(plain, weight[:, :8], OutputGradient(gradient.grad), True, True)


@on([CUDA, "emulated"])
def test_cudnns_backward_pass_keeps_float32_where_torch_allows_tf32(device, monkeypatch):
    backward, dtypes = torch.ops.aten.convolution_backward, []

    def watched(grad, *rest):
        dtypes.append(grad.dtype)
        return backward(grad, *rest)

    monkeypatch.setattr(torch.ops.aten, "convolution_backward", watched)
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    with exact_kernels():
        run_conv(Size(2, 72, 8, 8), 72, torch.float32, device, count=1)
    assert set(dtypes) == {torch.float64}


@on(KERNELS)
@pytest.mark.parametrize("pixels", [torch.uint8, torch.float32], ids=str)
def test_stem(device, dtype, pixels):
    x = torch.randint(256, (2, 3, 4, 135), device=device).to(pixels)
    weight = torch.randn(7, 90, 3, 3, device=device) / 30
    with every_step_checked():
        y, _ = stem(x, MEAN, STD, weight, None, dtype, True)
        stem_backward(x, MEAN, STD, weight, output_gradient(y.shape, dtype, device), False, True)


@on(KERNELS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 2), (2, 2, 3), (3, 70, 4), (5, 3, 5)], ids=str)
def test_stem_of_few_bytes(device, shape):
    x = torch.randint(256, (1, *shape), dtype=torch.uint8, device=device)
    mean, std = (MEAN * 2)[: shape[0]], (STD * 2)[: shape[0]]
    weight = torch.randn(35 if shape[0] == 2 else 3, 30 * shape[0], 3, 3, device=device)
    with every_step_checked():
        y, _ = stem(x, mean, std, weight, None, torch.float32, True)
        stem_backward(x, mean, std, weight, output_gradient(y.shape, y.dtype, device), False, True)


@on(KERNELS)
@pytest.mark.parametrize("level", [3, 124, 250])
def test_stem_keeps_the_digits_of_smooth_bytes(device, dtype, level):
    """One step of noise. At 124 the padding is as plain as the image, so the border counts too."""
    x = (level + torch.randint(2, (1, 3, 12, 24), device=device)).byte()
    x[:, 1:] -= 8 * (level == 124) * torch.tensor([1, 2], device=device).byte()[:, None, None]
    weight = torch.randn(8, 90, 3, 3, device=device)
    y, _ = stem(x, MEAN, STD, weight, None, dtype, False)
    normalised = reference.normalise(x, MEAN, STD, torch.float64)
    expected, inner = (
        reference.srm_conv(normalised, weight.double()),
        (..., slice(3, -3), slice(3, -3)),
    )
    allows_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"
    limit = 1e-2 if dtype != torch.float32 else 2e-3 if allows_tf32 else 1e-5
    assert relative_error(y, expected) <= limit
    assert relative_error(y[inner], expected[inner]) <= limit


@on(KERNELS)
def test_tf32_rounds_and_does_not_shrink(device):
    """Tensor cores truncate. Over a dozen layers, a bias of that size would add up."""
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    x, weight = torch.rand(1, 16, 4, 32, device=device), torch.rand(16, 16, 3, 3, device=device)
    y, _ = norm_conv([Activated(x)], weight, torch.float32, False)
    assert (y / F.conv2d(x.double(), weight.double(), padding=1)).mean() == pytest.approx(
        1, abs=5e-5
    )


@on(KERNELS)
@pytest.mark.parametrize("operator", ["conv", "wide conv", "stem"])
def test_sums_keep_the_variance_under_a_large_mean(device, operator):
    if operator == "stem":  # the east neighbour less the centre, on a ramp that wraps at the border
        x = 1e3 * torch.arange(-64.0, 0) + torch.randn(1, 1, 6, 64)
        weight = torch.zeros(1, 30, 3, 3)
        weight[0, 4, 1, 1] = 1
        y, moments = stem(x.to(device), (), (), weight.to(device), None, torch.float32, True)
    else:
        weight = torch.zeros(72 if operator == "wide conv" else 2, 1, 3, 3, device=device)
        weight[..., 1, 1] = 1
        x = 1e3 + torch.randn(2, 1, 9, 70, device=device)
        y, moments = norm_conv([Activated(x)], weight, torch.float32, True)
    count, total, squares = moments.sum(2)
    assert (total / count).min() > 500 * y.std()
    variance = squares / count - (total / count).square()
    assert relative_error(variance, y.double().var((0, 2, 3), correction=0)) <= 1e-4


@on(KERNELS)
@pytest.mark.parametrize("operator", ["conv", "stem"])
def test_terms_below_bfloat16s_precision_are_not_rounded_away(device, operator):
    """BatchNorm's gradient adds terms that are tiny at each pixel, and count only in their sum."""
    x = torch.arange(64.0).expand(2, 1, 16, 64).to(device, torch.bfloat16)
    one = (1 + torch.rand(1, 32, 16, 64)).to(x)  # between 1 and 2, bfloat16 has steps of 8e-3
    grad = torch.cat([one, -one]).contiguous(memory_format=torch.channels_last)
    terms = torch.tensor([[2e-3], [0.0]], device=device).repeat(1, 32)
    gradient = OutputGradient(grad, torch.zeros_like(grad), terms)
    weight = torch.zeros(32, 30 if operator == "stem" else 1, 3, 3, device=device)
    if operator == "stem":
        _, result = stem_backward(x, (), (), weight, gradient, False, True)
    else:
        _, result = norm_conv_backward([Activated(x)], weight, gradient, False, True)
    inputs = reference.srm(x.double()) if operator == "stem" else x.double()
    whole = torch.full(grad.shape, 2e-3, dtype=torch.float64, device=device)
    expected = torch.nn.grad.conv2d_weight(inputs, weight.shape, whole, padding=1)
    assert relative_error(result.mean(0), expected.mean(0)) < 0.1


@on(KERNELS)
@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("size", [Size(2, 35, 10, 67), Size(1, 1, 1, 1)], ids=str)
def test_activation(device, pool, size):
    source = activated(size, torch.float32, device, images=size.batch, bounds=(-1.0, 1.5))
    with every_step_checked():
        grad = torch.randn_like(norm_relu(source, pool))
        norm_relu_backward(source, pool, grad, None, True, True)
        norm_relu_backward(source, pool, grad, torch.randn(2, size.channels).to(grad), True, False)


def run_energy(size, dtype, device):
    source = activated(size, dtype, device)
    source.affine[:, 1].abs_()  # a plane that is all but dead has a spectrum of few digits
    weights = torch.rand(math.gcd(size.channels, 2), *size[2:], device=device)
    with every_step_checked():
        grad = torch.randn_like(activated_energy(source, weights))
        activated_energy_backward(source, weights, grad, source.x / 9, True)
        activated_energy_backward(source, weights, grad, source.x.mT.contiguous().mT, False)
        activated_energy_backward(source, weights, grad, None, True)


@on([*REAL, *LOWER_LEVELS])
@pytest.mark.parametrize("sides", FUSED_SIZES, ids=str)
def test_energy_at_fused_sizes(device, sides):
    run_energy(Size(1, 3, *sides), torch.float32, device)


@on(KERNELS)
@pytest.mark.parametrize(
    "sides", [(64, 64), (35, 21), (6, 8), (7, 9), (6, 5), (1, 1), (41, 52)], ids=str
)
@pytest.mark.parametrize("halved", [False, True])
def test_energy_in_groups_with_either_fft(device, sides, halved):
    run_energy(Size(3, 12, *sides), torch.bfloat16 if halved else torch.float32, device)


@on(KERNELS)
@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_batch_norm(device, momentum, kind):
    vectors = [torch.rand(6, 2).to(device, kind) for _ in range(5)]
    parameters, running = (
        [v[:, 0].contiguous() for v in vectors[:3]],
        [v[:, 0] for v in vectors[3:]],
    )
    norm = Norm(*parameters, *running, torch.tensor(3, device=device), 1e-3, momentum)
    y = torch.randn(6, 700, 4, dtype=torch.float64, device=device)
    moments = torch.stack([torch.ones_like(y), y, y * y]).sum(3)
    sums = [torch.randn(3, 2, 6, parts, device=device) for parts in (200, 1)]
    with every_step_checked():
        batch_norm(Norm(*[None] * 6, 1e-3, momentum), moments)
        affine = batch_norm(norm, moments)
        batch_norm_backward(affine, sums[:1], None, True, kind)
        batch_norm_backward(affine, sums, torch.randn(2, 6).to(y), False, kind)


@on(KERNELS)
@pytest.mark.parametrize(("variant", "groups"), [("paper", 1), ("paper", 4), ("release", 4)])
def test_gate(device, variant, groups):
    weight = torch.tensor([2.0, -1, 0.5, 1])[:groups] if variant == "paper" else torch.randn(4, 3)
    lfa = Gate(torch.zeros(groups, 2, 3, device=device), weight.to(device), variant)
    affine, energy = image((1, 5, 12), device=device), torch.rand(37, 12, device=device)
    with every_step_checked():
        gate(lfa, affine, energy)
        gate_backward(lfa, affine, energy, torch.randn(37, 2, 12, 11, device=device))


def test_the_pool_pads_by_itself_where_cudas_gradient_is_wrong(monkeypatch):
    x, calls, pool = image((2, 3, 7, 8), planar=False).requires_grad_(), [], F.avg_pool2d
    expected = pool(x, 3, 2, 1)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(F, "avg_pool2d", lambda *a, **k: calls.append(k) or pool(*a, **k))
    result = reference.average_pool(x)
    assert calls == [{"stride": 2}]
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, expected) for y in (result, expected)))


@on(["cpu", *LOWER_LEVELS])
@given(
    st.integers(1, 2),
    st.sampled_from([12, 32, 40, 53]),
    st.integers(1, 35),
    st.integers(1, 40) | st.sampled_from([127, 128, 129, 130, 257]),
    st.booleans(),
)
def test_the_cpus_tiles_strips_and_threads_leave_no_seam(
    device, batch, wide, height, width, planar
):
    torch.manual_seed(height * width)
    size, before = Size(batch, wide, height, width), torch.get_num_threads()
    pixels = torch.randint(256, (batch, 3, height, width), dtype=torch.uint8)
    taps, after = torch.randn(wide, 90, 3, 3), activated(size)[1:]
    try:
        torch.set_num_threads(3)
        sources, weight, gradient = run_conv(size, wide, torch.float32, device, planar=planar)
        with every_step_checked():
            stem(pixels, MEAN, STD, taps, None, torch.float32, True, True)
            stem_backward(pixels, MEAN, STD, taps, gradient, False, True)
        shared = norm_conv_pooled(sources, weight, torch.float32, after)
        torch.set_num_threads(1)
        assert torch.equal(shared, norm_conv_pooled(sources, weight, torch.float32, after))
    finally:
        torch.set_num_threads(before)


def bfloat16_conv(x, weight):
    """The result, and the exact one."""
    y, _ = norm_conv([Activated(x.bfloat16())], weight, torch.bfloat16, False)
    return y, F.conv2d(x.bfloat16().double(), weight.double(), padding=1)


@given(st.integers(0, 999), st.sampled_from([3, 32, 72, 256]), st.integers(-12, 12))
def test_the_cpus_integer_products_keep_the_digits_of_faint_channels_and_places(seed, wide, power):
    torch.manual_seed(seed)
    by_channel = 10.0 ** torch.randint(-4, 5, (wide, 1, 1))
    x = torch.randn(2, wide, 9, 41).relu() * by_channel * 10.0**power
    x[..., :8] *= 1e4
    x[1] *= 1e-4
    y, expected = bfloat16_conv(x, torch.randn(20, wide, 3, 3) / by_channel)
    for place in (np.s_[...], np.s_[0, ..., 12:], np.s_[1, ..., 12:]):
        assert relative_error(y[place], expected[place]) < 4e-3


@given(st.integers(0, 999), st.sampled_from([1, 32, 256]))
def test_the_cpus_integer_products_bear_lone_peaks(seed, wide):
    torch.manual_seed(seed)
    x = torch.randn(1, wide, 24, 24).mul(3).exp()
    assert relative_error(*bfloat16_conv(x, torch.randn(32, wide, 3, 3))) < 6e-3


@given(st.integers(0, 999))
def test_the_cpus_integer_products_do_not_overflow(seed):
    """All channels alike, and tiles of many patterns, so that some reach the bound."""
    torch.manual_seed(seed)
    rows, columns = (torch.randint(-1, 2, shape).float() for shape in ((96, 1), (1, 96)))
    weight = torch.randn(32, 1, 3, 3).expand(-1, 32, -1, -1)
    assert relative_error(*bfloat16_conv((rows * columns).expand(1, 32, -1, -1), weight)) < 1e-2


@pytest.mark.parametrize("odd", [math.nan, math.inf, 0.0])
@pytest.mark.parametrize("where", ["pixel", "channel", "weight", "weights"])
def test_the_cpus_integer_products_spread_nan_as_a_conv_does(odd, where):
    x, weight = torch.randn(1, 5, 12, 12), torch.randn(4, 5, 3, 3)
    parts = {"pixel": x[0, 2, 5, 6], "channel": x[0, 2], "weight": weight[1, 2, 1, 1]}
    parts.get(where, weight[:, 2]).fill_(odd)
    y, expected = bfloat16_conv(x, weight)
    torch.testing.assert_close(y.double(), expected, rtol=1e-2, atol=0.1, equal_nan=True)
