"""What `fusion_report` says."""

import pytest
import torch
from torch import nn

from examples.public_models import HighPass, block
from s2f_kernels import fusion_report
from s2f_kernels.fusion import report as reporting
from s2fnet import S2FNet
from tests.agreement import random_views


def images(channels=32):
    return torch.randn(2, channels, 16, 16)


@pytest.fixture
def clock(monkeypatch):
    """It stands still, but for what a test adds to its one number."""
    now = [0.0]
    monkeypatch.setattr(reporting, "perf_counter", lambda: now[0])
    return now


def test_like_lines_are_printed_once_and_listed_singly():
    report = fusion_report(block(32, 5, nn.AvgPool2d(2)), images())
    assert report.fused == [f"{3 * i}: conv, BatchNorm, ReLU" for i in range(5)]
    assert str(report).splitlines()[1:] == [
        "  0, 3, 6 and 2 more: conv, BatchNorm, ReLU",
        "Left to PyTorch:",
        "  15: the pool is not AvgPool2d(3, stride=2, padding=1)",
    ]


def test_the_share_is_of_the_unfused_call_s_time(clock):
    class Ticking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            clock[0] += func is torch.conv2d
            return func(*args, **kwargs or {})

    with Ticking():
        report = fusion_report(block(32, 3, nn.Conv2d(32, 32, 1)), images())
    assert report.share == 0.75
    assert str(report).startswith("Fused (75% of the unfused call's time):\n")


def test_the_share_of_our_own_model(clock):
    model = S2FNet(size=16)
    assert fusion_report(model, random_views(2, 16)).share == 1
    outer = nn.Sequential(model, nn.Tanh())
    for module, seconds in ((model.head, 1), (outer[1], 3)):
        module.register_forward_hook(lambda *_, by=seconds: clock.append(clock.pop() + by))
    assert fusion_report(outer, random_views(2, 16)).share == 0.25
    assert fusion_report(outer[1], images()).share == 0


@pytest.mark.parametrize("with_grad", [True, False])
def test_an_ordinary_conv_is_no_srm_bank(with_grad):
    with torch.set_grad_enabled(with_grad):
        for padding in (0, 2):
            assert not fusion_report(nn.Conv2d(1, 30, 5, padding=padding), images(1)).near_misses
        report = fusion_report(HighPass().requires_grad_(), images(1))
    assert report.near_misses == ["hpf: the SRM bank is trainable"] * with_grad
    assert report.fused == ["hpf: SRM"] * (not with_grad)


def test_a_call_that_a_rule_cannot_read_is_a_near_miss_and_a_usual_one_is_not():
    class Ending(nn.Sequential):
        def forward(self, x):
            return self.end(super().forward(x))

    model = Ending(*block(32, 1))
    model.end = lambda y: torch.sub(y, y, alpha=2)
    (line,) = fusion_report(model, images()).near_misses
    assert line.startswith("model: a call of sub is not understood: TypeError: ")
    for model.end in (torch.sum, lambda y: y.to("cpu", torch.half), lambda y: y - 1, torch.flatten):
        assert not fusion_report(model, images()).near_misses
