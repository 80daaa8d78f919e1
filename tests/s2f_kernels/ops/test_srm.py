import pytest
import torch
import torch.nn.functional as F

import s2fnet
from s2f_kernels import nn, reference, srm, srm_conv
from s2f_kernels.cases import relative_error
from s2f_kernels.ops.srm.reference import WEIGHT
from s2f_kernels.ops.srm_conv.reference import normalise
from tests.backends import KERNELS, LOWER_LEVELS, on


def test_bank_is_the_releases(test_data):
    state = torch.load(test_data / "golden/release_layout.pth", weights_only=True)["model"]
    assert torch.equal(WEIGHT, state["hpf.hpf.weight"])


@on(KERNELS)
def test_impulse_shows_each_filter_in_its_channel(device):
    x = torch.zeros(1, 2, 5, 5, device=device)
    x[0, 1, 2, 2] = 1
    out = srm(x)[0].cpu()
    assert not out[:30].any()
    torch.testing.assert_close(out[30:].flip(1, 2), WEIGHT[:, 0])
    assert out[30 + 4, 2].tolist() == [0, 1, -1, 0, 0]  # east neighbour less centre


@on(KERNELS)
def test_nan_gradient_spreads_as_in_the_reference(device):
    x = torch.randn(1, 1, 9, 20, device=device, requires_grad=True)
    grad = torch.randn(1, 30, 9, 20, device=device)
    grad[0, 3, 4, 15] = torch.nan
    expected = torch.zeros(9, 20, dtype=torch.bool)
    expected[2:7, 13:18] = True
    assert torch.equal(torch.autograd.grad(srm(x), x, grad)[0][0, 0].isnan().cpu(), expected)


@on(["cpu", *LOWER_LEVELS])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_value_converts_as_in_torch(device, dtype):
    """Filter 4 is the east neighbour less the centre: on a lone pixel, exactly its negation."""
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    halves = halves[halves.abs() < 1e36].view(1, -1, 1, 1)
    assert torch.equal(srm(halves)[0, 4::30].flatten(), -halves.flatten())
    floats = torch.randn(1, 20_000, 1, 1) * torch.logspace(-9, 6, 20_000).view(1, -1, 1, 1)
    with torch.autocast("cpu", dtype):
        assert torch.equal(srm(floats)[0, 4::30].flatten(), -floats.flatten().to(dtype))


@pytest.fixture(scope="module")
def poor_views(test_data):
    paths = sorted(test_data.glob("images/test/**/*_*/*.*"))
    views = torch.stack([nn.Smash(seed=25)(s2fnet.read_image(path))[0] for path in paths])
    return normalise(views / 255, s2fnet.S2FNet.mean, s2fnet.S2FNet.std, torch.float32)


@on(KERNELS)
@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)], ids=str
)
def test_texture_poor_views_keep_their_digits(device, poor_views, dtype, limit, request):
    roughness = poor_views.diff(dim=3).abs().mean((1, 2, 3))
    views = poor_views[roughness.argsort()[roughness.sort().values > 0]]
    views = views[:2, :, :24, :64] if "emulated" in request.node.name else views[::8]
    weight = nn.SRMConv2d(3, 32).weight.detach()
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        results = srm_conv(views.to(device), weight.to(device)), srm(views.to(device))
    residuals = reference.srm(views.double())
    expected = F.conv2d(residuals, weight.double(), padding=1), residuals
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == dtype
        assert max(map(relative_error, result, wanted)) <= limit
        # The zero padding makes large residuals, which would hide errors inside the image.
        inside = (..., slice(3, -3), slice(3, -3))
        assert max(map(relative_error, result[inside], wanted[inside])) <= limit


def test_modules():
    module, x = nn.SRMConv2d(2, 7), torch.randn(2, 2, 6, 5)
    conv = torch.nn.Conv2d(60, 7, 3, padding=1)
    conv.load_state_dict(module.state_dict())
    torch.testing.assert_close(module(x), conv(nn.SRM()(x)))
    assert list(nn.SRMConv2d(1, 1, bias=False).state_dict()) == ["weight"]


def test_output_may_be_changed_in_place():
    module, x = nn.SRMConv2d(1, 4), torch.randn(1, 1, 6, 5)
    (grad,) = torch.autograd.grad(module(x).relu_().sum(), module.weight)
    expected = reference.srm_conv(x, module.weight, module.bias).relu().sum()
    assert relative_error(grad, torch.autograd.grad(expected, module.weight)[0]) < 1e-5


@on(["stock"])
def test_devices_without_kernels_keep_smooth_views_digits_too(device, poor_views):
    views, weight = poor_views[::8, :, :64, :64], nn.SRMConv2d(3, 32).weight.detach()
    with torch.autocast(device, torch.bfloat16):
        results = srm(views), srm_conv(views, weight)
    expected = reference.srm(views.double()), reference.srm_conv(views.double(), weight.double())
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == torch.bfloat16
        assert max(map(relative_error, result, wanted)) <= 1e-2


@on(["cpu", *LOWER_LEVELS])
@pytest.mark.parametrize("width", [97, 200, 256])
def test_large_outputs_that_bypass_the_cache_equal_small_ones(device, width):
    x = torch.randn(6, 3, 48, width)
    assert torch.equal(srm(x), torch.cat([srm(image) for image in x.split(1)]))
