"""torch's profiler and FLOP counter see our steps."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import s2f_kernels
from examples import public_models
from s2f_kernels.fused import Wiring, fused_features
from s2fnet import PatchCraft, S2FNet, fuse
from tests.agreement import random_views
from tests.s2f_kernels.fusion.fusing import release, steps_of, with_twin

SIZE = 16


def run(model, *inputs):
    if (out := model(*inputs)).requires_grad:
        out.sum().backward()


def flops_of(model, *inputs):
    with FlopCounterMode(display=False) as counter:
        run(model, *inputs)
    return counter.get_total_flops()


def our_events(model, *inputs):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True) as found:
        run(model, *inputs)
    return [event for event in found.events() if event.name.startswith("s2f_kernels::")]


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")


@pytest.mark.parametrize(
    "make",
    [
        lambda: S2FNet(size=SIZE),
        lambda: S2FNet(size=SIZE).eval().requires_grad_(False),
        lambda: compiled(PatchCraft(SIZE)),
        lambda: fuse(release(SIZE)),
        lambda: compiled(fuse(public_models.PatchCraft())),
    ],
)
def test_the_profiler_shows_every_step_inside_its_pass(make):
    model, views = make(), torch.rand(2, 2, 3, SIZE, SIZE)
    run(model, views)
    steps, events = steps_of(lambda: run(model, views)), our_events(model, views)
    inner = [event for event in events if "fused_pass" not in event.name]
    assert steps.count("stem") == 2
    assert Counter(event.name for event in inner) == Counter(f"s2f_kernels::{s}" for s in steps)
    assert all(event.cpu_parent.name.startswith("s2f_kernels::fused_pass") for event in inner)
    assert [2, 3, SIZE, SIZE] in [e.input_shapes[0] for e in inner if e.name.endswith("::stem")]


def test_the_profiler_shows_the_public_operators():
    def every_operator(image):
        views = s2f_kernels.smash(image, s2f_kernels.sample_origins(32, 32, 8, 8)[None], 8, 2)[0]
        planes = s2f_kernels.srm_conv(s2f_kernels.srm(views)[:, :1], torch.ones(2, 30, 3, 3))
        return s2f_kernels.spectral_energy(planes, torch.ones(1, 16, 16))

    events = our_events(every_operator, torch.rand(1, 3, 32, 32, requires_grad=True))
    names = {event.name.removeprefix("s2f_kernels::") for event in events}
    public = {
        f"{n}{end}" for n in ("srm", "srm_conv", "spectral_energy") for end in ("", "_backward")
    }
    assert names >= {"smash", *public}


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 12), st.integers(1, 12)),
    needs=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_an_operator_counts_as_its_reference(shape, needs):
    x, weight, bias = (
        torch.randn(size, requires_grad=needed)
        for size, needed in zip((shape, (5, 30 * shape[1], 3, 3), (5,)), needs, strict=True)
    )
    for name, inputs in (("srm", [x]), ("srm_conv", [x, weight, bias])):
        ours, literal = (getattr(home, name) for home in (s2f_kernels, s2f_kernels.reference))
        assert flops_of(ours, *inputs) == flops_of(literal, *inputs) > 0


def whole_pass(model):
    """The counter hooks every module, and so a model would call its layers one by one."""
    wiring = Wiring(model._branches(), model.stages, model.mean, model.std, model.subtracts)
    return lambda views: model.head(fused_features(wiring, views))


@pytest.mark.parametrize("make", [S2FNet, PatchCraft])
@settings(max_examples=8)
@given(
    training=st.booleans(),
    to_views=st.booleans(),
    frozen=st.integers(0, 60),
    keeps=st.integers(0, 60),
)
def test_a_model_counts_as_it_does_unfused(make, training, to_views, frozen, keeps):
    fused, plain = (make(size=SIZE, fused=choice).train(training) for choice in (True, False))
    for model in (fused, plain):
        for place, weight in enumerate(model.parameters()):
            weight.requires_grad_(place >= frozen or place == keeps)
    views = torch.rand(3, 2, 3, SIZE, SIZE, requires_grad=to_views)
    assert flops_of(fused, views) == flops_of(whole_pass(fused), views) == flops_of(plain, views)


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
@pytest.mark.parametrize("form", ["fused", "compiled", "exported"])
@pytest.mark.parametrize("own", [True, False])
def test_so_does_a_graph_and_a_swapped_model(own, form):
    views = random_views(2, SIZE) / 255
    plain, fused = (
        (S2FNet(size=SIZE, fused=False), S2FNet(size=SIZE))
        if own
        else with_twin(public_models.PatchCraft())
    )
    if form == "compiled":
        run(fused := compiled(fused), views)
    elif form == "exported":
        fused = torch.export.export(fused, (views,)).module()
    assert flops_of(fused, views) == flops_of(plain, views)


@pytest.mark.parametrize("imports", ["s2f_kernels, {}", "{}, s2f_kernels"])
def test_the_order_of_the_imports_does_not_matter(imports):
    program = (
        f"import {imports.format('torch.utils.flop_counter')}\n"
        "with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:\n"
        "    s2f_kernels.srm(torch.ones(1, 1, 2, 2))\n"
        "print(counter.get_total_flops())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 2 * 4 * 30 * 25
