"""How the weights lie in memory changes no gradient and no update."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from s2fnet import ModelConfig, fuse
from s2fnet.models.networks import build
from tests.agreement import assert_gradients_close, gradients_of, loss_of, random_views
from tests.s2f_kernels.fusion.fusing import release
from tests.s2fnet.layouts import LAYOUTS, laid_out, weights_after
from tests.s2fnet.processes import TORCHRUN, started


def ours(variant, hooked=False):
    model = build(ModelConfig.for_size(16, None, None, variant=variant, channels=8))
    if hooked:  # so that it calls the public operators
        model.stages[0][2].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: ours("paper"),
        lambda: ours("release"),
        lambda: ours("paper", True),
        lambda: fuse(release(16)),
    ],
)
@settings(max_examples=6)
@given(layout=st.sampled_from(LAYOUTS[1:]), seed=st.integers(0, 99))
def test_our_operators_give_the_same_gradients(make, layout, seed):
    torch.manual_seed(0)
    model, views = make(), random_views(2, 16)
    other = laid_out(model, layout, seed)
    for each in (model, other):
        loss_of(each(views)).backward()
    assert_gradients_close(gradients_of(other), gradients_of(model), 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_graph_expects_the_strides_that_the_fused_pass_returns(layout):
    model, views = laid_out(ours("release"), layout), random_views(2, 16)
    graph = make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(views)
    (run := torch.fx.Interpreter(graph, garbage_collect_values=False)).run(views)
    target = torch.ops.s2f_kernels.fused_pass.default
    first, *_ = graph.graph.find_nodes(op="call_function", target=target)
    assert [out.stride() for out in run.env[first]] == [out.stride() for out in first.meta["val"]]


@pytest.mark.parametrize("recipe", [{}, {"average": 3, "clip": 0.1}, {"optimizer": "soap"}])
@settings(max_examples=6)
@given(layouts=st.permutations(LAYOUTS))
def test_a_run_takes_the_same_steps_and_resumes_in_another_layout(recipe, layouts):
    expected = weights_after(["contiguous"] * 2, **recipe)
    torch.testing.assert_close(weights_after(layouts[:2], **recipe), expected, rtol=0, atol=1e-6)


def test_two_processes_take_the_same_steps(pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    with started(*TORCHRUN, "-m", "tests.s2fnet.layouts") as process:
        errors = process.communicate(timeout=240)[1]
    assert process.returncode == 0, errors
