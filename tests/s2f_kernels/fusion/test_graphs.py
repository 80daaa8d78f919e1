"""A fused model under torch.compile and torch.export."""

import copy
from functools import partial
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.public_models import HighPass, PatchCraft, block, residuals
from s2f_kernels.reference import SRM_WEIGHT
from s2fnet import fuse
from tests.agreement import random_views
from tests.s2f_kernels.fusion.fusing import assert_same_calls, release, steps_of, with_twin

SWITCH = {"on": False}


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.hpf, self.stem, self.stage = HighPass(), block(90, 1), block(32, 1)

    def forward(self, x):
        y = self.stage(self.stem(residuals(self.hpf, x)))
        return y.tanh() if SWITCH["on"] else y


class Branching(Small):
    def forward(self, x):
        y = self.stem(residuals(self.hpf, x))
        return self.stage(y if y.mean() > 0 else -y)


class Repeating(Small):
    def forward(self, x):
        bank = self.hpf.hpf.weight.repeat(3, 1, 1, 1)
        return self.stage(self.stem(F.conv2d(x, bank, padding=2, groups=3)))


class Switching(Small):
    def forward(self, x):
        with torch.no_grad():
            y = self.stem(residuals(self.hpf, x))
        with torch.autocast("cpu"):
            narrow = self.stage[0](torch.ones_like(y))
        return self.stage(y), narrow


class Reusing(Small):
    """One BatchNorm runs in PyTorch, and then twice in one fused run."""

    def forward(self, x):
        y = self.stage[1](self.stem(residuals(self.hpf, x)).sin())
        return self.stage(self.stage(y))


class Recording:
    """A back end that keeps the names of the operators in the graphs that AOTAutograd traces."""

    def __init__(self):
        self.operators = []

    def __call__(self, module, examples):
        from torch._dynamo.backends.common import aot_autograd

        def note(traced, _):
            self.operators += [str(node.target) for node in traced.graph.nodes]
            return torch._functorch.aot_autograd.make_boxed_func(traced.forward)

        return aot_autograd(fw_compiler=note)(module, examples)


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def images(batch=2):
    return torch.randn(batch, 3, 12, 12)


def kernels_of(model, x):
    steps = steps_of(model, x)
    return steps.count("stem"), steps.count("norm_conv")


@pytest.mark.filterwarnings("error:s2f_kernels")
def test_the_release_is_one_graph_of_our_operators():
    (plain, fused), backend = with_twin(release(16)), Recording()
    fused.compile(fullgraph=True, backend=backend)
    assert_same_calls(plain, fused, torch.randn(3, 2, 3, 16, 16), calls=1)
    assert backend.operators.count("s2f_kernels.fused_pass.default") == 4
    assert not [name for name in backend.operators if "convolution" in name or "fft" in name]


def test_a_compiled_model_follows_a_switch_and_a_changed_bank(monkeypatch):
    plain, fused = with_twin(Small())
    fused.compile(fullgraph=True, backend="aot_eager")
    for on in (False, True):
        monkeypatch.setitem(SWITCH, "on", on)
        assert_same_calls(plain, fused, images(), calls=1)
    for bank, stems in ((SRM_WEIGHT.flip(0), 0), (SRM_WEIGHT, 1)):
        for model in (plain, fused):
            model.hpf.hpf.weight.data.copy_(bank)
        assert_same_calls(plain, fused, images(), calls=1)
        x = images()
        assert kernels_of(fused, x)[0] == stems
        plain(x)  # to keep the statistics alike


@pytest.mark.parametrize(
    ("build", "dynamic"), [(Small, True), (Branching, False), (Repeating, False), (Reusing, False)]
)
def test_other_forwards_and_sizes_keep_the_kernels(build, dynamic):
    plain, fused = with_twin(build())
    fused.compile(backend="aot_eager", dynamic=dynamic, fullgraph=build is not Branching)
    for batch in (2, 4)[: 1 + dynamic]:
        assert_same_calls(plain, fused, images(batch), calls=1)
    assert kernels_of(fused, images()) == (1, 1 + (build is Reusing))


def test_uint8_views_are_normalised_across_a_graph_break():
    (plain, fused), views = with_twin(PatchCraft().eval()), random_views(2, 16)
    fused.group3.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    fused.compile(backend="eager")
    torch.testing.assert_close(fused(views), plain(plain.prepare(views)), rtol=0, atol=1e-4)
    assert steps_of(fused, views).count("stem") == 2


@pytest.mark.parametrize("bind", [MethodType, partial])
def test_a_forward_that_is_set_on_the_instance_compiles(bind):
    plain, fused = with_twin(Small().eval())
    for model in (plain, fused):
        model.forward = bind(lambda self, x: 2 * Small.forward(self, x), model)
    fused.compile(fullgraph=True, backend="eager")
    assert_same_calls(plain, fused, images(), calls=1)
    assert kernels_of(fused, images()) == (1, 1)


def test_a_model_without_a_stem_stays_with_the_compiler_at_a_graph_break():
    class Breaking(nn.Conv2d):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x).sin()

    model, backend = fuse(Breaking(3, 4, 1)), Recording()
    torch.compile(model, backend=backend)(images())
    assert "aten.sin.default" in backend.operators


def test_an_unfused_model_of_the_same_class_compiles_without_our_kernels():
    plain, fused = with_twin(Small().eval())
    for model, kernels in ((fused, (1, 1)), (plain, (0, 0))):
        assert kernels_of(torch.compile(model, backend="eager"), images()) == kernels


def test_an_exported_program_has_our_operators_and_checks_its_bank():
    plain, fused = with_twin(release(16).eval())
    views = random_views(2, 16)
    program = torch.export.export(fused, (views,)).module()
    assert kernels_of(program, views) == (2, 10)
    torch.testing.assert_close(program(views), plain(plain.prepare(views)), rtol=0, atol=1e-4)
    program.hpf.hpf.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="the SRM bank changed"):
        program(views)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Small, {}),
        (Repeating, {}),
        (Switching, {}),
        (Small, {"dynamic_shapes": ({0: torch.export.Dim("batch")},)}),
    ],
)
def test_an_exported_program_trains_like_the_model(build, options):
    plain, fused = with_twin(build().eval())
    program = torch.export.export(fused, (images(),), **options).module()
    assert_same_calls(plain, program, images(2 + ("dynamic_shapes" in options)), calls=1)


@pytest.mark.parametrize("strict", [False, True])
def test_a_bank_of_one_s_own_is_exported_as_it_is(strict):
    plain, x = Small().eval(), images()
    plain.hpf.hpf.weight.data.normal_()
    program = torch.export.export(fuse(copy.deepcopy(plain)), (x,), strict=strict).module()
    torch.testing.assert_close(program(x), plain(x), rtol=1e-4, atol=1e-4)
