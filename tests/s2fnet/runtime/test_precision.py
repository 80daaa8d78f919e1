"""Precision "fp32" is float32 in every layer, whatever torch's settings allow."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from examples.public_models import block
from s2f_kernels.cases import relative_error
from s2fnet import S2FNet, fuse
from s2fnet.runtime.precision import conv_without_tf32, float32_mode
from s2fnet.training.recipe import Recipe
from s2fnet.training.trainer import Trainer
from tests.agreement import random_views
from tests.backends import REAL
from tests.s2f_kernels.fusion.fusing import steps_of

CPU = torch.device("cpu")


class Products(TorchDispatchMode):
    """Most CPUs ignore the settings, so the error alone would show nothing."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__.rstrip("_")
        if name.endswith(("mm", "mv", "linear")) or "conv" in name or "attention" in name:
            self.dtypes.add(args[0].dtype)
        return func(*args, **kwargs or {})


class Calling(nn.Module):
    def __init__(self, call, layer=None):
        super().__init__()
        self.call, self.layer = call, layer or nn.Conv2d(32, 32, 3)

    def forward(self, x):
        return self.call(self.layer, x)


LAYERS = {
    "conv": lambda: nn.Conv2d(32, 32, 3, padding=1),
    "same": lambda: nn.Conv2d(32, 32, 3, padding="same"),
    "transposed": lambda: nn.ConvTranspose2d(32, 32, 3, 2),
    "1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(32, 32, 3)),
    "3d": lambda: nn.Conv3d(4, 8, 3),
    "linear": lambda: nn.Linear(16, 64),
    "by name": lambda: Calling(lambda conv, x: F.conv2d(input=x, weight=conv.weight)),
    "matmul": lambda: Calling(lambda conv, x: conv(x) @ conv(x)),
    "in place": lambda: Calling(lambda conv, x: conv(x)[0].baddbmm_(*x[:2, :, :14, :14])),
    "checkpoint": lambda: Calling(lambda conv, x: checkpoint(conv, x, use_reentrant=False)),
    "attention": lambda: Calling(
        lambda layer, x: layer(*[x[0]] * 3, need_weights=False)[0],
        nn.MultiheadAttention(16, 2, batch_first=True).eval(),
    ),
}


def allow_rounding(monkeypatch, device="cpu"):
    monkeypatch.setattr(torch.backends, "fp32_precision", "bf16" if device == "cpu" else "tf32")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("device", REAL)
def test_torch_s_layers_forward_and_backward(monkeypatch, device, name, mode):
    def outcome(layer, x):
        y, weight = layer(x), next(layer.parameters())
        return y, *(torch.autograd.grad(y.square().sum(), weight) if y.requires_grad else ())

    layer, x = LAYERS[name]().to(device), torch.randn(4, 32, 16, 16, device=device)
    expected = outcome(copy.deepcopy(layer).double(), x.double())
    allow_rounding(monkeypatch, device)
    with mode(), Products() as products, float32_mode("fp32", x.device, fused=False):
        found = outcome(layer, x)
    assert device != "cpu" or products.dtypes == {torch.float64}
    for ours, theirs in zip(found, expected, strict=False):
        assert ours.dtype == torch.float32
        assert relative_error(ours, theirs) <= 1e-5


@pytest.mark.parametrize("fused", [True, False])
def test_our_models_with_their_last_layer(monkeypatch, fused):
    allow_rounding(monkeypatch)
    model, views = S2FNet(size=16, fused=fused), random_views(2, 16)
    with Products() as products:
        Trainer(model, Recipe("", precision="fp32")).step(views, np.array([0, 1]), 2)
        model.predict(views[:, 0])
    assert products.dtypes == {torch.float64}


def test_the_calls_that_fuse_puts_off_and_then_leaves_to_torch(monkeypatch):
    allow_rounding(monkeypatch)
    model = fuse(nn.Sequential(block(32, 2), nn.Conv2d(32, 32, 3, padding=1), nn.Tanh()))
    x = torch.randn(2, 32, 16, 16)
    with Products() as products, float32_mode("fp32", CPU, fused=False):
        assert steps_of(lambda x: model(x).sum().backward(), x).count("norm_conv_backward") == 2
    assert products.dtypes == {torch.float64}


def test_a_compiled_model_stays_compiled(monkeypatch):
    allow_rounding(monkeypatch)
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Linear(14, 4)), torch.randn(2, 8, 16, 16)
    compiled = torch.compile(model, backend=(counter := CompileCounterWithBackend("aot_eager")))
    with Products() as products, float32_mode("fp32", CPU, fused=False):
        (y := compiled(x)).sum().backward()
    assert (counter.frame_count, products.dtypes) == (1, {torch.float64})
    assert relative_error(y, model.double()(x.double())) <= 1e-5


def test_a_fused_model_is_not_watched_under_torch_s_defaults():
    with float32_mode("fp32", torch.device("cuda"), fused=True):
        assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize("transposed", [False, True])
def test_the_conv_for_cudnn_is_torch_s(transposed):
    x, weight, bias = torch.randn(2, 4, 9, 9), torch.randn(4, 2, 3, 3), torch.randn(4)
    arguments = x, weight, bias, (2, 2), (1, 2), (2, 1), transposed, (0, 0), 2
    assert torch.equal(conv_without_tf32(*arguments), torch.convolution(*arguments))
