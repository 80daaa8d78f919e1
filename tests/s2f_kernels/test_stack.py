"""ConvStack against the Sequential of the same layers, and the other plans that `fuse` builds."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from examples.edited_models import ThirdBranch
from examples.public_models import block
from s2f_kernels.cases import relative_error
from s2f_kernels.nn import ConvStack
from s2f_kernels.ops.dispatch import family
from tests.backends import on
from tests.s2f_kernels.fusion.fusing import assert_same_calls, lively, release, steps_of, with_twin

AFTER = {
    "nothing": lambda: [],
    "pool": lambda: [nn.AvgPool2d(3, 2, 1)],
    "other pool": lambda: [nn.AvgPool2d(3, 2, 1, count_include_pad=False)],
    "dropout": lambda: [nn.Dropout(0.2)],
}
LAYER = st.tuples(
    st.sampled_from([16, 19, 32]),
    st.sampled_from([nn.ReLU, nn.Hardtanh, nn.GELU]),
    st.sampled_from(list(AFTER)),
)


@given(st.lists(LAYER, min_size=1, max_size=3), st.booleans(), st.booleans(), st.integers(17, 30))
def test_any_layers(layers, training, channels_last, size):
    torch.manual_seed(size)
    plain, inputs = nn.Sequential(), 16
    for width, activation, after in layers:
        plain.extend(
            [
                nn.Conv2d(inputs, width, 3, padding=1),
                nn.BatchNorm2d(width),
                activation(),
                *AFTER[after](),
            ]
        )
        inputs = width
    stack = ConvStack(*copy.deepcopy(plain)).train(training)
    x = torch.randn(3, 16, size, 24)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    assert_same_calls(plain.train(training), stack, x.requires_grad_(), calls=1)


def test_it_fuses_all_but_a_hooked_layer_and_compiles():
    plain, x, seen = block(16, 3, nn.AvgPool2d(3, 2, 1)), torch.randn(2, 16, 16, 16), []
    stack = ConvStack(*copy.deepcopy(plain))
    compiled = copy.deepcopy(stack)
    compiled.compile(fullgraph=True, backend="aot_eager")
    assert_same_calls(plain, compiled, x, calls=1)
    assert steps_of(stack, x).count("norm_conv") == 3
    stack[4].register_forward_hook(lambda *values: seen.append(values[2].shape))
    assert steps_of(stack, x).count("norm_conv") == 2
    assert seen == [(2, 32, 16, 16)]
    with pytest.raises(ValueError, match=r"weight \(conv 1 of the model\) must have shape"):
        stack(x[:, :15])


def test_it_leaves_a_tiny_input_to_pytorch():
    stack, x = ConvStack(*block(16, 2)), torch.randn(8, 16, 8, 8)
    assert not steps_of(stack, x[:1])
    assert steps_of(stack, x).count("norm_conv") == 2


def test_float32_input_under_autocast():
    plain, x = block(16, 2), torch.randn(2, 16, 16, 16, requires_grad=True)
    with torch.autocast("cpu"):
        y = ConvStack(*plain)(x)
    assert y.dtype == torch.bfloat16
    assert relative_error(y, plain(x)) < 1e-2
    gradients = (torch.autograd.grad(out.float().square().sum(), x)[0] for out in (y, plain(x)))
    assert relative_error(*gradients) < 5e-2


def shortened(model):
    """Small enough for the emulated GPU."""
    model.fc.forward = model.fc.conv_blocks0[:3].forward
    return model


def gated_stems_that_end_written():
    model = release(4)
    model.poor_fexture[2] = nn.Hardtanh()
    return model


PLANS = {
    "no stem, no activation": lambda: (block(16, 2)[:5], (2, 16, 12, 12)),
    "three stems": lambda: (shortened(lively(ThirdBranch(4), 4)), (1, 2, 3, 4, 4)),
    "stems that end written": lambda: (shortened(gated_stems_that_end_written()), (1, 2, 3, 4, 4)),
    "one stem": lambda: (nn.Sequential(release(8).hpf, block(30, 2)), (1, 1, 4, 6)),
    "a pooled stem": lambda: (
        nn.Sequential(release(8).hpf, block(30, 1, nn.AvgPool2d(3, 2, 1)), block(32, 1)),
        (1, 1, 5, 6),
    ),
}


@on(["cpu", "emulated"])
@pytest.mark.parametrize("plan", PLANS)
def test_other_plans(plan, device):
    if plan == "three stems" and family(torch.device(device)) != "cpu":
        pytest.skip("by design: on a GPU these end written, which another case covers")
    model, shape = PLANS[plan]()
    plain, fused = with_twin(model)
    assert_same_calls(plain, fused, torch.randn(shape, requires_grad=True), calls=1)
