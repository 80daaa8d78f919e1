"""An edited model computes what it would unfused, and what we recognise in it is still fused."""

import copy
import dataclasses
import pickle
from functools import partial
from types import MethodType
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from examples.edited_models import EDITS
from examples.public_models import Attention, HighPass, PatchCraft, Release, block, residuals
from s2f_kernels.cases import relative_error
from s2f_kernels.fusion import watching
from s2f_kernels.fusion.tape.lazy import Lazy
from s2f_kernels.reference import SRM_WEIGHT
from s2fnet import fuse, fusion_report
from tests.agreement import assert_same_state, random_views
from tests.kinks import Kinks
from tests.s2f_kernels.fusion.fusing import (
    assert_same_calls,
    lively,
    release,
    steps_of,
    with_twin,
)

pytestmark = pytest.mark.filterwarnings("error:fuse found nothing")
SIZE = 16
SWITCH = {"on": False}


def views(batch=3, size=SIZE):
    return torch.randn(batch, 2, 3, size, size)


def count(report, part):
    return sum(part in line for line in report.fused)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_the_edits_of_the_benchmark(edit, training):
    plain, fused = with_twin(lively(EDITS[edit](32), 32).train(training))
    assert_same_calls(plain, fused, views(2, 32))
    report = fusion_report(fused, views(2, 32))
    assert count(report, "SRM, conv") >= 2
    assert count(report, "BatchNorm") >= 6


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def late_skip(stage, x):
    y = stage[:3](x)
    return stage[3:](y).tanh() + y


def changed_through_a_view(stage, x):
    y = stage[:5](x)
    view = y.unflatten(1, (4, 8))
    view[:, 0].mul_(3)
    return Reversed.apply(y)


def input_changed_meanwhile(stage, x):
    if x.requires_grad or torch.is_grad_enabled():
        return stage(x)
    x = x.clone()
    y = stage(x)
    x.numpy()[:] = 1
    return y + x


def weight_changed_meanwhile(stage, x):
    y = stage(x)
    if not torch.is_grad_enabled():
        stage[0].weight.data.mul_(0.9)
    return y


def discarded(stage, x):
    stage(x * 2)
    return stage(x)


def interleaved(stage, x):
    a, b = stage[:3](x), stage[:3](x.flip(2))
    b = stage[3:](b)
    return stage[3:](a) - b


def partly_without_gradients(stage, x):
    with torch.no_grad():
        y = stage[:3](x)
    return stage[3:](y) + x


def inner_gradient(stage, x):
    y = stage[:3](x)
    z = stage[3:](y).tanh()
    return (
        z + torch.autograd.grad(z.sum(), y, retain_graph=True)[0].mean() if y.requires_grad else z
    )


def late_tensor_hook(stage, x):
    y = stage[:3](x)
    z = stage[3:](y).tanh()
    if y.requires_grad:
        y.register_hook(lambda grad: grad * 3)
    return z


def before_the_relu(stage, x):
    y = stage[:5](x)
    F.relu(y, inplace=True)
    return y


def pruned_through_data(stage, x):
    y = stage[:3](x)
    y.data[:, ::2] = 0
    return stage[3:](y)


def tiles_in_numpy(stage, x):
    buffer, results = np.empty(x.shape, np.float32), []
    for scale in (1, -2):
        buffer[:] = scale * x.detach().numpy()
        results.append(stage[:3](torch.from_numpy(buffer)).detach())
    return stage(x) + results[0] - results[1]


def labelled(stage, x):
    y = stage[:3](x)
    y.node, y.tape, y.actual, y.kept = 1, 2, 3, 4
    return stage[3:](y) * (y.node + y.tape + y.actual) / y.kept


DETOURS = {
    "skip": lambda stage, x: stage(x) + x,
    "skip in place": lambda stage, x: stage[:5](x).add_(x).relu_(),
    "conv used twice": lambda stage, x: stage[1:](y := stage[0](x)) + y,
    "norm used twice": lambda stage, x: stage[3:](F.relu(y := stage[:2](x))) * y.sigmoid(),
    "stage used twice": lambda stage, x: stage(stage(x)),
    "minus itself": lambda stage, x: stage[3:]((y := stage[:3](x)) - y) * 0 + y,
    "global": lambda stage, x: stage(x) * 0.5 if SWITCH["on"] else stage(x),
    "data": lambda stage, x: y if (y := stage(x)).mean() > 0.4 else -y,
    "steps": lambda stage, x: stage(x) if stage[1].num_batches_tracked % 2 else stage[:3](x),
    "statistics read": lambda stage, x: (
        (stage(x), stage[1].running_mean.clone()[:, None, None])[1] + x
    ),
    "dropout": lambda stage, x: F.dropout(stage(x), 0.2),
    "noise": lambda stage, x: (y := stage(x)) + 0.1 * torch.randn_like(y),
    "view": lambda stage, x: stage(x).view(len(x), -1).roll(1, 1).view_as(x),
    "reversed": lambda stage, x: Reversed.apply(stage(x)),
    "swish": lambda stage, x: stage[3:](Swish.apply(stage[:2](x))),
    "doubled": lambda stage, x: Doubled.apply(stage[:5](x)),
    "checkpoint": lambda stage, x: checkpoint(stage[3:], stage[:3](x), use_reentrant=False),
    "reentrant": lambda stage, x: checkpoint(stage[3:], stage[:3](x), use_reentrant=True),
    "same object": lambda stage, x: (y := stage[:5](x)) * (y.mean() + (y.float().relu_() is y)),
    "in a transform": lambda stage, x: (lambda y: torch.vmap(lambda k: k * y)(torch.ones(1))[0])(
        stage(x)
    ),
    "detached": lambda stage, x: stage[3:](stage[:3](x).detach()),
    **{
        edit.__name__: edit
        for edit in (
            late_skip,
            changed_through_a_view,
            input_changed_meanwhile,
            weight_changed_meanwhile,
            discarded,
            interleaved,
            partly_without_gradients,
            inner_gradient,
            late_tensor_hook,
            before_the_relu,
            pruned_through_data,
            tiles_in_numpy,
            labelled,
        )
    },
}


def patch(stage, detour):
    stage.forward = MethodType(lambda self, x: DETOURS[detour](self[:], x), stage)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("mode", ["train", "eval", "no_grad"])
@pytest.mark.parametrize("detour", DETOURS)
def test_each_detour(detour, mode, monkeypatch):
    monkeypatch.setattr(watching, "_CALLS_AT_REST", 0)  # or so small a model is watched once
    plain, fused = with_twin(
        nn.Sequential(block(16, 1), block(32, 2), block(32, 1)).train(mode != "eval")
    )
    for model in (plain, fused):
        patch(model[1], detour)
    with torch.set_grad_enabled(mode != "no_grad"):
        assert_same_calls(plain, fused, torch.randn(2, 16, 12, 12, requires_grad=mode == "eval"))


LAYERS = [
    (2, lambda: nn.GELU()),
    (2, lambda: nn.ReLU6(inplace=True)),
    (2, lambda: nn.SiLU(inplace=True)),
    (2, lambda: nn.Hardtanh(-1, 2)),
    (2, lambda: nn.Identity()),
    (1, lambda: nn.GroupNorm(4, 32)),
    (1, lambda: nn.BatchNorm2d(32, momentum=None, affine=False)),
    (1, lambda: nn.BatchNorm2d(32, track_running_stats=False)),
    (3, lambda: nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect")),
    (3, lambda: nn.Conv2d(32, 32, 3, padding=2, dilation=2)),
    (3, lambda: nn.Conv2d(32, 32, 3, padding="same", bias=False)),
    (3, lambda: parametrizations.weight_norm(nn.Conv2d(32, 32, 3, padding=1))),
]
EDIT = st.tuples(
    st.integers(0, 2),
    st.sampled_from([*DETOURS, *range(len(LAYERS)), "swap", "hook", "freeze", "eval", "prune"]),
)


def apply(model, place, edit):
    stages = [m for m in model.modules() if isinstance(m, nn.Sequential) and len(m) in (6, 7)]
    stage = stages[place]
    if len(stage) == 7:  # PatchCraft's pool
        stage = stages[-1]
    torch.manual_seed(place)
    if edit in DETOURS:
        patch(stage, edit)
    elif edit == "swap":
        stage[0], stage[3] = stage[3], stage[0]
    elif edit == "hook":
        stage[place].register_forward_hook(lambda module, args, output: output * 1.5)
    elif edit == "freeze":
        stage[:3].requires_grad_(False)
    elif edit == "eval":
        stage[1].eval()
    elif edit == "prune":
        prune.random_unstructured(stage[0], "bias", 0.5) if type(stage[0]) is nn.Conv2d and stage[
            0
        ].bias is not None else None
    else:
        stage[LAYERS[edit][0]] = LAYERS[edit][1]()


def with_a_required_keyword(base):
    class Registered(base):
        def __init_subclass__(cls, *, name):
            cls.name = name

    class Model(Registered, name="mine"):
        pass

    return Model


def with_old_style_super(base):
    class Model(base):
        def forward(self, x):
            return 2 * super(self.__class__, self).forward(x)

        def train(self, mode=True):
            return super(type(self), self).train(mode)

    return Model


CLASSES = [lambda base: base, with_a_required_keyword, with_old_style_super]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@settings(max_examples=30)
@given(
    st.booleans(),
    st.lists(EDIT, max_size=2),
    st.lists(EDIT, max_size=2),
    st.booleans(),
    st.booleans(),
    st.integers(24, 40),
    st.sampled_from(CLASSES),
)
def test_random_edits_before_and_after_fusing(
    is_release, before, after, training, with_grad, size, derive
):
    # These count on a BatchNorm, which another edit may replace.
    before, after = (
        [e for e in edits if e[1] not in ("steps", "statistics read")] for edits in (before, after)
    )
    models = []
    for _ in range(2):
        torch.manual_seed(size)
        model = lively(derive(Release)(size), size) if is_release else derive(PatchCraft)()
        models.append(model.train(training))
    for turn, edits in enumerate((before, after)):
        for model in models:
            for edit in edits:
                apply(model, *edit)
        x = views(2, size if is_release else size + 3 * turn)
        with torch.set_grad_enabled(with_grad), mock.patch.dict(SWITCH, on=bool(turn)):
            assert_same_calls(models[0], fuse(models[1]), x, calls=1 + turn, seed=size)


def vectorised_jacobian(model, speed_up, x):
    return torch.autograd.functional.jacobian(speed_up(model), x, vectorize=True)


def gradient_at_a_kept_feature(model, speed_up, x):
    def forward(stem, x):
        stem.feature = nn.Sequential.forward(stem, x)
        return stem.feature

    model.rich_fexture.forward = MethodType(forward, model.rich_fexture)
    logits = speed_up(model)(x)
    return torch.autograd.grad(logits.sum(), model.rich_fexture.feature, create_graph=True)[0]


def with_accelerate(fused_first, model, speed_up, x):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    prepare = accelerator.prepare
    model = prepare(speed_up(model)) if fused_first else speed_up(prepare(model))
    accelerator.backward((logits := model(x)).sum())
    assert logits.dtype == torch.float32
    assert ("stem" in steps_of(model, x)) == (speed_up is fuse)
    bare = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert ("stem" in steps_of(bare, x)) == (speed_up is fuse)
    return torch.cat([logits, bare(x)])


USES = {
    "jacobian": vectorised_jacobian,
    "create_graph": gradient_at_a_kept_feature,
    "accelerate after fuse": partial(with_accelerate, True),
    "accelerate before fuse": partial(with_accelerate, False),
}
# PyTorch refuses these in one of the uses, or another edit may take their BatchNorm away.
UNFIT = "reentrant", "detached", "tiles_in_numpy", "steps", "statistics read"


@pytest.mark.parametrize("use", USES)
@settings(max_examples=4)
@given(st.lists(EDIT.filter(lambda e: e[1] not in UNFIT), max_size=2), st.sampled_from(CLASSES))
def test_random_edits_in_other_uses(use, edits, derive):
    results = []
    for speed_up in (fuse, lambda model: model):
        torch.manual_seed(0)
        model = lively(derive(Release)(24), 24).eval()
        for edit in edits:
            apply(model, *edit)
        results.append(USES[use](model, speed_up, views(2, 24)))
    assert results[0].requires_grad == results[1].requires_grad
    assert relative_error(*results) < 2e-2


def test_a_global_switch_a_step_count_and_a_method_patched_on_the_class(monkeypatch):
    class Scheduled(Release):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return super().forward(x.flip(1) if SWITCH["on"] else x) * min(self.steps, 3)

    plain, fused = with_twin(lively(Scheduled(SIZE), SIZE).eval())
    for on in (False, True):
        monkeypatch.setitem(SWITCH, "on", on)
        assert_same_calls(plain, fused, views())
    monkeypatch.setattr(Attention, "weighting", lambda self, mask: mask.tanh())
    assert_same_calls(plain, fused, views())
    pixels = random_views(2, SIZE)
    torch.testing.assert_close(fused(pixels), plain(plain.prepare(pixels)), rtol=0, atol=1e-4)
    assert fused.steps == plain.steps


def shifted(x, **options):
    return torch.fft.fftshift(torch.fft.fft2(x, **{"norm": "ortho", **options}), dim=(-2, -1))


def grouped(x):
    return x.view(len(x), 8, 4, *x.shape[2:])


def times(x, energy, weights):
    return x * torch.sigmoid(weights * energy).reshape(len(x), -1, 1, 1)


def in_a_loop(x, mask, weights):
    parts = []
    for g in range(8):
        part = x[:, 4 * g : 4 * g + 4]
        energy = (shifted(part).abs() * mask[g].sigmoid()).sum((2, 3))
        parts.append(part * torch.sigmoid(energy * weights[g])[:, :, None, None])
    return torch.cat(parts, 1)


def as_in_the_paper(x, mask, weights):
    energy = (grouped(shifted(x).abs()) * mask.sigmoid()[:, None]).sum((2, 3, 4)) / (
        4 * x.shape[-1] ** 2
    )
    gain = F.relu(energy * (weights[:, 0] * 100 + 1))
    return (grouped(x) * gain[:, :, None, None, None]).view_as(x)


WHOLE, ENERGY, NEITHER = "LFA", "spectral energy", None
LFAS = {
    "grouped first": (
        WHOLE,
        lambda x, m, w: times(
            x, (shifted(grouped(x)).abs() * m.sigmoid().unsqueeze(1)).sum((3, 4)), w
        ),
    ),
    "mask first": (
        WHOLE,
        lambda x, m, w: times(
            x, torch.abs(m[None, :, None] * grouped(shifted(x))).sum(-1).sum(-1), w
        ),
    ),
    "shift last": (
        WHOLE,
        lambda x, m, w: times(
            x,
            (grouped(torch.fft.fftshift(torch.fft.fft2(x).abs(), (2, 3))) * m[:, None])
            .flatten(-2)
            .mean(-1),
            w * 9,
        ),
    ),
    "no shift": (
        WHOLE,
        lambda x, m, w: times(
            x,
            (torch.fft.fftn(x, dim=(2, 3), norm="forward").abs() * m.repeat_interleave(4, 0)).sum(
                [2, 3]
            )
            * 16,
            w.flatten(),
        ),
    ),
    "no mask": (
        WHOLE,
        lambda x, m, w: (
            (shifted(x).abs().sum((2, 3), keepdim=True) * w.view(32, 1, 1)).sigmoid() * x
        ),
    ),
    "einsum": (
        WHOLE,
        lambda x, m, w: times(
            x, torch.einsum("bgchw,ghw->bgc", grouped(shifted(x).abs()), m.sigmoid()), w
        ),
    ),
    "masks in turn": (
        WHOLE,
        lambda x, m, w: times(
            x, (shifted(x).abs().view(-1, 4, 8, *x.shape[2:]) * m).sum((3, 4)), w.T
        ),
    ),
    "paper": (WHOLE, as_in_the_paper),
    "loop": (ENERGY, in_a_loop),
    "tanh": (
        ENERGY,
        lambda x, m, w: (
            x * ((grouped(shifted(x).abs()) * m[:, None]).sum((3, 4)) * w).tanh().view(-1, 32, 1, 1)
        ),
    ),
    "other channels": (
        ENERGY,
        lambda x, m, w: times(
            x,
            (grouped(shifted(x).abs()) * m[:, None]).sum((3, 4)).transpose(1, 2).reshape(-1, 8, 4),
            w,
        ),
    ),
    "residual": (
        ENERGY,
        lambda x, m, w: x + times(x, (grouped(shifted(x).abs()) * m[:, None]).sum((3, 4)), w),
    ),
    "squared": (
        NEITHER,
        lambda x, m, w: times(x, (grouped(shifted(x).abs() ** 2) * m[:, None]).sum((3, 4)), w),
    ),
    "transposed": (
        NEITHER,
        lambda x, m, w: times(
            x, (grouped(shifted(x).abs()).transpose(3, 4) * m[:, None]).sum((3, 4)), w
        ),
    ),
    "shift of all axes": (
        NEITHER,
        lambda x, m, w: times(x, grouped(torch.fft.fftshift(shifted(x)).abs()).sum((3, 4)), w),
    ),
    "real and imaginary": (
        NEITHER,
        lambda x, m, w: times(
            x, grouped(((z := shifted(x)).real ** 2 + z.imag**2 + 1e-6).sqrt()).sum((3, 4)), w
        ),
    ),
    "filter": (NEITHER, lambda x, m, w: torch.fft.ifft2(torch.fft.fft2(x) * m[0].sigmoid()).real),
}


@pytest.mark.parametrize(
    ("name", "size"), [*((name, 17) for name in LFAS), ("mask first", 64), ("tanh", 64)]
)
def test_lfa_as_people_write_it(name, size):
    expected, attend = LFAS[name]
    plain, fused = with_twin(release(size))
    plain.freAttent.attend = fused.freAttent.attend = attend
    assert_same_calls(plain, fused, views(3, size), calls=1)
    report = fusion_report(fused, views(2, size))
    assert [part for part in (WHOLE, ENERGY) if count(report, part)] == [expected] * bool(expected)
    assert report.near_misses or expected


class Front(nn.Module):
    def __init__(self, filtered, inputs, tail):
        super().__init__()
        self.filtered = filtered
        self.register_buffer("bank", SRM_WEIGHT.clone())
        self.tail = block(inputs, 1)[:tail]

    def forward(self, x):
        return self.tail(
            self.filtered(x, lambda y, w=self.bank, **k: F.conv2d(y, w, padding=2, **k), self.bank)
        )


def planes(x):
    return x.flatten(0, 1)[:, None]


FRONTS = {
    "planes": (90, lambda x, srm, _: srm(planes(x)).view(len(x), 90, *x.shape[2:])),
    "groups": (90, lambda x, srm, bank: srm(x, bank.repeat(3, 1, 1, 1), groups=3)),
    "loop": (90, lambda x, srm, _: torch.cat([srm(x[:, c : c + 1]) for c in range(3)], dim=1)),
    "by filter": (
        90,
        lambda x, srm, _: srm(planes(x)).unflatten(0, (-1, 3)).permute(0, 2, 1, 3, 4).flatten(1, 2),
    ),
    "by colour": (
        90,
        lambda x, srm, _: (
            srm(planes(x.transpose(0, 1))).unflatten(0, (3, -1)).transpose(0, 1).flatten(1, 2)
        ),
    ),
    "summed": (30, lambda x, srm, bank: srm(x, bank.repeat(1, 3, 1, 1))),
    "grey": (30, lambda x, srm, _: srm(x.mean(1, keepdim=True))),
}


@pytest.mark.parametrize("tail", [0, 1, 2, 3])
@pytest.mark.parametrize("name", FRONTS)
def test_srm_however_it_is_arranged(name, tail):
    plain, fused = with_twin(Front(FRONTS[name][1], FRONTS[name][0], tail))
    x = torch.randn(2, 3, 9, 14, requires_grad=tail % 2 == 1)
    assert_same_calls(plain, fused, x, calls=1)
    lines = {line.partition(": ")[2] for line in fusion_report(fused, x).fused}
    assert lines == {", ".join(["SRM", "conv", "BatchNorm", "ReLU"][: tail + 1])}


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (
            lambda m: m.hpf.hpf.weight.data[3, 0, 0].add_(0.01),
            "hpf.hpf: a 5×5 conv with 30 filters does not hold",
        ),
        (lambda m: m.requires_grad_(True), "hpf.hpf: the SRM bank is trainable"),
        (lambda m: setattr(m.fc.pool, "count_include_pad", False), "fc.pool: the pool is not"),
        (
            lambda m: setattr(m.fc.conv_blocks1[0], "stride", 2),
            "fc.conv_blocks1.0: a 3×3 conv needs stride 1",
        ),
        (
            lambda m: m.rich_fexture.__setitem__(2, nn.Hardtanh()),
            "freAttent: LFA's gain is fused only after",
        ),
        (
            lambda m: m.fc.conv_blocks0[3].register_forward_hook(lambda *_: None),
            "fc.conv_blocks0.3: ",
        ),
    ],
)
def test_the_report_names_a_near_miss_and_changes_nothing(edit, reason):
    plain, fused = with_twin(release())
    x = views(4, 32)
    assert_same_calls(plain, fused, x, calls=1)
    edit(plain), edit(fused)
    drawn, before = torch.get_rng_state(), copy.deepcopy(fused)
    assert reason in "\n".join(fusion_report(fused, x).near_misses)
    assert torch.equal(torch.get_rng_state(), drawn)
    assert_same_state(fused, before)
    assert_same_calls(plain, fused, x, calls=1)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize(
    "path", ["hpf", "rich_fexture", "freAttent", "fc.pool", "fc.conv_blocks0.3"]
)
def test_a_hook_sees_real_tensors_and_costs_only_what_it_interrupts(path, kind):
    models, seen, x = with_twin(release().eval()), ([], []), views(2, 32)
    handles = [
        getattr(model.get_submodule(path), f"register_{kind}_hook")(
            lambda _, *values, into=into: into.append(values)
        )
        for model, into in zip(models, seen, strict=True)
    ]
    assert_same_calls(*models, x, calls=1, tolerance=1e-3)  # so that no flip is left to show
    expected, got = ([t for t in torch.utils._pytree.tree_leaves(s) if t is not None] for s in seen)
    assert len(expected) % len(got) == 0 if got else not expected  # the last backward pass counts
    for ours, theirs in zip(got, expected[-len(got) :], strict=True):
        assert type(ours) is torch.Tensor
        assert (ours - theirs).norm() <= 2e-2 * theirs.norm()
    assert count(fusion_report(models[1], x), "BatchNorm") >= 6
    handles[1].remove()
    assert steps_of(models[1], x) == steps_of(fuse(release().eval()), x)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in models[1].modules())


class Strides(TorchFunctionMode):
    """Notes the strides that each call's result says it has, and then those of its values."""

    def __init__(self, place):
        super().__init__()
        self.place, self.seen = place, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 3:
            self.seen.append(result.stride())
            if len(self.seen) == self.place:
                self.seen.append(result.detach().stride())
        return result


@settings(max_examples=20)
@given(st.booleans(), st.booleans(), st.booleans(), st.integers(1, 2), st.integers(1, 60))
def test_strides_are_pytorch_s_own(is_release, weights_last, views_last, batch, place):
    """A padded pool on CUDA has a wrong gradient for channels-last input, so none may appear."""

    def forward(self, x):
        with Strides(place) as strides:
            own_forward(self, x)
        return strides.seen

    plain = (release(SIZE) if is_release else PatchCraft()).eval()
    plain.to(memory_format=torch.channels_last if weights_last else torch.contiguous_format)
    own_forward, x = type(plain).forward, views(batch)
    x = x.movedim(2, 4).contiguous().movedim(4, 2) if views_last else x
    with mock.patch.object(type(plain), "forward", forward):
        plain, fused = with_twin(plain)
        assert fused(x) == plain(x)


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    rich: torch.Tensor


class Keeping(Release):
    def forward(self, x):
        self.kept = [self.poor_fexture(residuals(self.hpf, x[:, 0]))]
        rich = self.rich_fexture(residuals(self.hpf, x[:, 1]))
        return Result(self.fc(torch.cat(self.freAttent(rich, self.kept[0]), dim=1)), rich)


def assert_same_maps(plain, fused, run):
    """`run(model)` gives a loss and some maps, whose gradients are compared too."""

    def gradients(loss, maps):
        found = torch.autograd.grad(loss, maps, retain_graph=True)
        return {str(place): gradient for place, gradient in enumerate(found)}

    loss, maps = run(fused)
    found = gradients(loss, maps)
    with Kinks() as kinks:
        loss, expected = run(plain)
    wanted = kinks.nearest(lambda: gradients(loss, expected), found, 1e-3)
    for ours, theirs in zip([*maps, *found.values()], [*expected, *wanted.values()], strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()
    return maps


def test_tensors_that_outlive_the_call_are_in_the_graph():
    def run(model):
        result = model(x)
        return result.logits.sum(), [result.rich, model.kept[0]]

    models, x = with_twin(lively(Keeping(SIZE), SIZE).eval()), views()
    for _ in range(2):
        rich, kept = assert_same_maps(*models, run)
        assert torch.equal(pickle.loads(pickle.dumps(kept)), kept)
    assert type(rich) is torch.Tensor


def test_a_spectrum_that_is_held_while_its_gain_runs_in_pytorch():
    class Held(Attention):
        def attend(self, x, mask, weights):
            magnitude = self.magnitude(x).unflatten(1, (8, 4))
            gain = ((magnitude * mask[:, None]).sum((3, 4)) * weights).tanh()
            self.kept = [x, magnitude] if SWITCH["on"] else None
            return x * gain.view(-1, 32, 1, 1)

    models, x = with_twin(release(SIZE).eval()), views()
    for model in models:
        model.freAttent.__class__ = Held
    with mock.patch.dict(SWITCH, on=False):
        assert count(fusion_report(models[1], x), "spectral energy") == 2
        assert_same_calls(*models, x, calls=1)
    with mock.patch.dict(SWITCH, on=True):
        assert_same_maps(*models, lambda model: (model(x).sum(), model.freAttent.kept))


def test_a_model_that_gains_nothing_is_seldom_watched():
    class Counting(nn.Conv2d):
        def forward(self, x):
            watched.append(torch.overrides.has_torch_function((x,)))
            return super().forward(x)

    watched, model = [], fuse(Counting(2, 2, 1))
    with pytest.warns(UserWarning, match="found nothing"):
        [model(torch.zeros(1, 2, 4, 4)) for _ in range(300)]
    assert sum(watched) == 2


def test_a_lazy_tensor_hides_nothing_of_a_tensor_s():
    own = {name for name in (*vars(Lazy), *Lazy.__annotations__) if not name.startswith("__")}
    assert own & {*dir(torch.Tensor)} == {"detach"}


def test_a_second_derivative_is_an_error_that_names_the_way_out():
    x = views().requires_grad_()
    (gradient,) = torch.autograd.grad(fuse(release(SIZE))(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="for second derivatives use"):
        gradient.square().sum().backward()


def test_a_checkpoint_around_the_model():
    class Checkpointed(nn.Module):
        def __init__(self, model, reentrant):
            super().__init__()
            self.model, self.reentrant = model, reentrant

        def forward(self, x):
            return checkpoint(self.model, x, use_reentrant=self.reentrant)

    for reentrant in (False, True):
        pair = with_twin(release(SIZE).eval())
        for model in pair:
            patch(model.fc.conv_blocks1, "late_skip")
        assert_same_calls(*(Checkpointed(m, reentrant) for m in pair), views().requires_grad_())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_resnet(layout):
    plain = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 4)
    plain, fused = with_twin(plain.to(memory_format=layout))
    x = torch.randn(2, 3, 96, 96)
    assert count(fusion_report(fused, x), "conv, BatchNorm") == 2
    assert_same_calls(plain, fused, x, calls=1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_keeps_its_fast_path_which_zeroes_the_padding():
    class Hybrid(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = block(32, 1)
            self.encoder = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(32, 2, 8, batch_first=True), 1
            )

        def forward(self, x):
            padding = torch.arange(144).expand(2, -1) > 100
            return self.encoder(self.stem(x).flatten(2).mT, src_key_padding_mask=padding)

    with torch.no_grad():
        assert_same_calls(*with_twin(Hybrid().eval()), torch.randn(2, 32, 12, 12), calls=1)


@pytest.mark.parametrize("how", ["wrapper", "method", "function"])
def test_a_compiled_part(how):
    plain, fused = with_twin(release(SIZE).eval())
    stage = fused.fc.conv_blocks1
    if how == "wrapper":
        fused.fc.pool = torch.compile(fused.fc.pool, backend="eager")
    elif how == "method":
        fused.fc.compile(backend="eager", fullgraph=True)
    else:
        fused.freAttent.gain = torch.compile(fused.freAttent.gain, backend="eager")
        stage.forward = torch.compile(lambda x: stage[:](x) * 1, backend="eager")
    assert_same_calls(plain, fused, views())


def test_an_error_in_the_forward_is_the_model_s_own_and_leaves_the_same_statistics():
    plain, fused = with_twin(release(SIZE))
    for model in (plain, fused):
        model.fc.conv_blocks1[0] = nn.Conv2d(31, 32, 3, padding=1)
        model.fc.conv_blocks1[0].load_state_dict(plain.fc.conv_blocks1[0].state_dict())
        torch.manual_seed(1)
        with pytest.raises(RuntimeError, match="to have 31 channels"):
            model(views())
    assert_same_state(fused, plain, rtol=1e-4, atol=1e-5)


def test_uint8_arrives_untouched_where_the_forward_takes_it_or_the_keys_are_others():
    class Scaling(Release):
        def forward(self, x):
            return super().forward(x / 100 if x.dtype == torch.uint8 else x)

    pixels = random_views(2, SIZE)
    assert_same_calls(*with_twin(lively(Scaling(SIZE), SIZE).eval()), pixels, calls=1)
    with pytest.raises(RuntimeError, match=r"unsigned char|Byte"):
        fuse(EDITS["all names changed"](SIZE))(pixels)


@pytest.mark.parametrize("build", [lambda: nn.Linear(8, 2), lambda: nn.Conv2d(3, 4, 1)])
def test_one_warning_if_nothing_matched(build):
    with pytest.warns(UserWarning, match="found nothing to fuse") as caught:  # noqa: PT031
        model = fuse(build())
        for batch in (1, 2, 2):
            model(torch.randn(batch, 3, 8, 8))
    assert len(caught) == 1
    assert not fusion_report(model, torch.randn(1, 3, 8, 8)).fused


def test_a_forward_set_on_the_instance_is_fused_too():
    for first in (True, False):
        model = HighPass() if first else fuse(HighPass())
        model.forward = MethodType(lambda self, x: 2 * self.hpf(x), model)
        x = torch.randn(1, 1, 8, 8)
        with torch.profiler.profile() as profile:
            got = fuse(model)(x)
        assert "s2f_kernels::srm" in {event.name for event in profile.events()}
        torch.testing.assert_close(got, 2 * model.hpf(x))
