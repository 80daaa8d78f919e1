"""What works after `fuse`."""

import abc
import contextlib
import copy
import functools
import gc
import inspect
import io
import pickle
import pickletools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import s2f_kernels
from examples.public_models import PatchCraft, Release, block
from s2f_kernels.cases import relative_error
from s2f_kernels.fusion.tape.nodes import Node
from s2fnet import PatchCraft as OurPatchCraft
from s2fnet import S2FNet, fuse, load, save
from tests.agreement import (
    assert_gradients_close,
    assert_same_state,
    gradients_of,
    loss_of,
    random_views,
    step_like,
)
from tests.backends import REAL, on
from tests.s2f_kernels.fusion.fusing import assert_same_calls, release, steps_of, with_twin

pytestmark = pytest.mark.filterwarnings("error:fuse found nothing")


@pytest.fixture(scope="module", params=[release, PatchCraft])
def fused_once(request):
    torch.manual_seed(0)
    plain = request.param()
    return plain, fuse(copy.deepcopy(plain))


@pytest.fixture
def pair(fused_once):
    return copy.deepcopy(fused_once)


def runs_fused(model, views):
    return steps_of(model, views).count("stem") == 2


def assert_same_step(plain, fused, size=32):
    views = plain.prepare(random_views(2, size))
    loss_of(got := fused(views)).backward()
    torch.testing.assert_close(got, step_like(fused, plain, views), rtol=0, atol=1e-4)
    assert_gradients_close(gradients_of(fused), gradients_of(plain))
    assert_same_state(fused, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("training", [True, False])
def test_same_logits_gradients_and_statistics(pair, training):
    plain, fused = (model.train(training) for model in pair)
    assert_same_step(plain, fused)
    assert isinstance(fused, type(plain))
    assert runs_fused(fused, random_views())


def test_uint8_views_and_a_keyword(pair):
    plain, fused = pair
    views = random_views()
    torch.testing.assert_close(fused(x=views), plain(plain.prepare(views)), rtol=0, atol=1e-4)


@settings(max_examples=6)
@given(size=st.integers(12, 48), groups=st.sampled_from([1, 2, 8, 32]))
def test_an_unedited_model_of_any_size_is_accepted(size, groups):
    torch.manual_seed(0)
    plain = release(size, groups)
    assert_same_step(plain, fuse(copy.deepcopy(plain)), size)


def test_an_earlier_optimiser_trains_the_same_weights():
    plain = release()
    fused = copy.deepcopy(plain)
    optimisers = [torch.optim.SGD(model.parameters(), 1e-4) for model in (plain, fused)]
    before, views = copy.deepcopy(plain), plain.prepare(random_views(4))
    assert fuse(fused) is fused
    for model, optimiser in zip((plain, fused), optimisers, strict=True):
        for _ in range(2):
            optimiser.zero_grad()
            loss_of(model(views)).backward()
            optimiser.step()
    moved = [m.rich_fexture[0].weight - before.rich_fexture[0].weight for m in (fused, plain)]
    assert moved[1].any()
    assert relative_error(*moved) < 5e-2
    assert list(fused.state_dict()) == list(plain.state_dict())
    before.load_state_dict(fused.state_dict())


def test_the_model_and_every_generator_are_untouched():
    def generators():
        return pickle.dumps(
            (torch.get_rng_state().numpy(), random.getstate(), np.random.get_state())
        )

    model, calls = release(), []
    model.fc.conv_blocks1.eval()
    model.register_forward_hook(lambda *_: calls.append("model"))
    model.fc.fc.register_forward_hook(lambda *_: calls.append("head"))
    model.fc.fc.weight.register_hook(lambda _: calls.append("weight"))
    before, drawn, parameters = copy.deepcopy(model), generators(), list(model.parameters())
    fuse(model)
    assert generators() == drawn
    assert_same_state(model, before)
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert not calls
    model(random_views()).sum().backward()
    assert calls == ["head", "model", "weight"]


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save]
)
def test_a_copy_is_fused_and_on_its_own(pair, clone):
    plain, fused = pair
    twin = clone(fused)
    for parameter in fused.parameters():
        parameter.data.zero_()
    assert_same_step(plain, twin)
    assert runs_fused(twin, random_views())


@pytest.mark.parametrize("speed_up", [s2f_kernels.fuse, fuse])
def test_a_pickle_names_only_what_is_a_stored_format(speed_up):
    model = speed_up(release())
    model.forward = functools.partial(Release.forward, model)
    model(torch.randn(2, 2, 3, 32, 32))
    stored = pickle.dumps(model, protocol=2)
    names = {name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    ours = {"s2f_kernels.fusion.fuse new_fused"}
    ours |= {"s2fnet.models.pixels with_pixels"} if speed_up is fuse else set()
    assert {name for name in names if name.startswith("s2f")} == ours
    assert runs_fused(pickle.loads(stored), torch.randn(2, 2, 3, 32, 32))


def test_only_s2fnet_s_fuse_knows_the_public_models():
    model = s2f_kernels.fuse(release())
    with pytest.raises(RuntimeError, match=r"unsigned char|Byte"):
        model(random_views())
    assert runs_fused(fuse(model), random_views())
    assert runs_fused(s2f_kernels.fuse(model), random_views())


def test_the_model_s_code_sees_its_own_class():
    made = []

    class Registry(abc.ABCMeta):
        def __init__(cls, name, *_):
            made.append(name)

    class Counting(Release, metaclass=Registry):
        __slots__ = ("slot",)
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return super().forward(x)

    model = Counting(32)
    before = repr(model), inspect.getsource(type(model)), inspect.signature(model.forward)
    assert runs_fused(fuse(model), random_views())
    assert (repr(model), inspect.getsource(type(model)), inspect.signature(model.forward)) == before
    assert (Counting.calls, made) == (1, ["Counting"])
    assert pickle.loads(pickle.dumps(type(fuse(release())))) is Release


def test_modules_that_change_or_derive_their_own_class():
    x = torch.randn(2, 32, 12, 12)
    graph = fuse(torch.fx.symbolic_trace(plain := block(32, 1).eval()))
    torch.testing.assert_close(copy.deepcopy(graph)(x), plain(x))
    with pytest.warns(UserWarning, match="found nothing"):
        conv = fuse(nn.LazyConv2d(4, 3))
    expected = conv(x)
    nn.utils.parametrizations.weight_norm(fuse(conv))
    with pytest.warns(UserWarning, match="found nothing"):
        torch.testing.assert_close(conv(x), expected)
    assert "weight" not in vars(nn.Conv2d)


def test_a_data_parallel_replica_uses_its_own_tensors(pair):
    """What nn.parallel.replicate builds, which itself needs GPUs."""
    plain, fused = pair
    sources = dict(plain.named_modules())
    replicas = {name: m._replicate_for_data_parallel() for name, m in fused.named_modules()}
    for name, replica in replicas.items():
        for child in replica._modules:
            replica._modules[child] = replicas[f"{name}.{child}".lstrip(".")]
        for key, parameter in sources[name]._parameters.items():
            setattr(replica, key, None if parameter is None else parameter * 1)
    replicas[""](random_views()).sum().backward()
    assert all(gradient is not None for gradient in gradients_of(plain).values())
    assert all(gradient is None for gradient in gradients_of(fused).values())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.to(memory_format=torch.channels_last),
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_conversions_after_fusing(pair, change):
    plain, fused = (change(model).eval() for model in pair)
    views = plain.prepare(random_views()).to(next(plain.parameters()).dtype)
    torch.testing.assert_close(fused(views), plain(views), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("first", [True, False])
def test_half_precision_before_or_after(dtype, first):
    plain, views = release().eval(), random_views()
    fused = copy.deepcopy(plain)
    fused = fuse(fused.to(dtype)) if first else fuse(fused).to(dtype)
    logits = fused(plain.prepare(views).to(dtype))
    assert logits.dtype == dtype
    torch.testing.assert_close(logits.float(), plain(plain.prepare(views)), rtol=0, atol=1e-2)
    assert fused.float()(views).dtype == torch.float32


@contextlib.contextmanager
def loose_precision():
    before = torch.backends.fp32_precision
    torch.backends.fp32_precision = "bf16"
    try:
        yield
        assert torch.backends.mkldnn.conv.fp32_precision == "bf16"
    finally:
        torch.backends.fp32_precision = before
    assert torch.backends.mkldnn.conv.fp32_precision == before


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), loose_precision]
)
def test_the_caller_s_mode_does_not_matter(context):
    with context():
        assert runs_fused(fuse(release()), random_views())


def frozen(model):
    model.requires_grad_(False).fc.fc.requires_grad_(True)


def frozen_statistics(model):
    model.poor_fexture[1].eval()


def other_batch_norms(model):
    model.rich_fexture[1] = nn.BatchNorm2d(32, eps=1e-2, momentum=None)
    model.fc.conv_blocks1[1] = nn.BatchNorm2d(32, affine=False, track_running_stats=False)


def no_bias(model):
    model.fc.conv_blocks2[0] = nn.Conv2d(32, 32, 3, padding="same", bias=False)


def deeper(model):
    model.fc.conv_blocks2.extend([nn.Conv2d(32, 32, 3, 1, 1), nn.BatchNorm2d(32), nn.ReLU()])


def other_head(model):
    model.fc.fc = nn.Sequential(nn.Linear(32, 8), nn.GELU(), nn.Linear(8, 3))


def shared_stem_conv(model):
    model.poor_fexture[0] = model.rich_fexture[0]


@pytest.mark.parametrize(
    "edit",
    [frozen, frozen_statistics, other_batch_norms, no_bias, deeper, other_head, shared_stem_conv],
)
@pytest.mark.parametrize("first", [True, False])
def test_edits_that_the_fused_pass_follows(edit, first):
    plain = release()
    fused = copy.deepcopy(plain) if first else fuse(copy.deepcopy(plain))
    for model in (plain, fused):
        torch.manual_seed(1)
        edit(model)
    assert_same_step(plain, fuse(fused) if first else fused)


def test_inside_a_wrapper_and_twice():
    wrapper = nn.ModuleDict({"student": nn.DataParallel(release()), "teacher": release()})
    wrapper.lock = threading.Lock()
    kind = type(fuse(wrapper)["teacher"])
    assert type(fuse(wrapper)["teacher"]) is kind
    assert runs_fused(wrapper["student"].module.cpu(), random_views())
    assert runs_fused(wrapper["teacher"], random_views())


def test_our_own_models():
    model = S2FNet(size=16)
    assert fuse(model) is model
    assert runs_fused(fuse(S2FNet(size=16, fused=False)), random_views(2, 16))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
        fuse(model.state_dict())


@pytest.mark.parametrize(
    ("build", "gates"),
    [
        (lambda: S2FNet(size=64), 2),
        (lambda: S2FNet("release", size=64), 2),
        (lambda: OurPatchCraft(64), 0),
    ],
)
def test_our_own_model_edited_is_fused_where_it_matches(build, gates):
    plain, fused = with_twin(build())
    for model in (plain, fused):
        model.stages[1][2] = nn.GELU()
        for name, weight in model.named_parameters():
            if model.variant == "release" and name in ("high.weight", "low.weight"):
                weight.data.mul_(1e-3)
    views = random_views(2, plain.size)
    assert_same_calls(plain, fused, views, calls=1)
    steps = steps_of(fused, views)
    assert [steps.count(name) for name in ("stem", "gate", "batch_norm")] == [2, gates, 12]


def test_our_own_model_can_be_saved_and_pickled_after_fuse(tmp_path):
    model, views = fuse(S2FNet(size=16).eval()), random_views(2, 16)
    save(model, tmp_path / "model.safetensors")
    for twin in (load(tmp_path / "model.safetensors"), through_torch_save(model)):
        assert torch.equal(twin(views), model(views))


@pytest.mark.parametrize("trainable", [True, False])
def test_a_parameter_made_of_a_fused_layer_s_output(trainable):
    class Prototype(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            self.prototype = nn.Parameter(y, trainable)
            return y * self.prototype

    plain, fused = with_twin(Prototype(*block(32, 1)))
    assert_same_calls(plain, fused, torch.randn(2, 32, 12, 12), calls=1)
    assert (type(fused.prototype), vars(fused.prototype)) == (nn.Parameter, {})


def test_it_compiles_as_one_graph(pair):
    plain, fused = pair
    fused.compile(fullgraph=True, backend="eager")
    assert_same_step(plain, fused)
    views = random_views()
    torch.testing.assert_close(fused(views), plain(plain.prepare(views)), rtol=0, atol=1e-4)


def test_it_is_fast_again_once_the_hook_is_gone():
    model = fuse(release())
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not runs_fused(model, random_views())
    assert runs_fused(model, random_views())


def test_an_option_of_the_model_s_forward_still_works():
    class Optional(Release):
        def forward(self, x, probability=False):
            return super().forward(x).sigmoid() if probability else super().forward(x)

    model, views = fuse(Optional(32)), random_views()
    probabilities = model(views, probability=True)
    torch.testing.assert_close(probabilities, model(views).sigmoid(), rtol=0, atol=1e-4)


def test_it_can_be_traced_and_exported():
    model, x = fuse(block(32, 2).eval()), torch.randn(2, 32, 12, 12)
    graphs = (
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (x,)).module(),
    )
    for graph in graphs:
        torch.testing.assert_close(graph(x), model(x))


def test_threads_share_a_model(pair):
    plain, fused = (model.eval() for model in pair)
    next(fused.children()).register_forward_hook(lambda *_: None)
    batches = [plain.prepare(random_views()) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(fused, batches)), [*map(plain, batches)], rtol=0, atol=1e-4
        )


def test_a_step_leaves_nothing_for_the_garbage_collector(pair):
    gc.collect()
    gc.disable()
    try:
        pair[1](random_views())
        pair[1](random_views()).sum().backward()
        assert not [x for x in gc.get_objects() if type(x) is Node]
    finally:
        gc.enable()


def test_autocast(pair):
    plain, fused = (model.eval() for model in pair)
    views = plain.prepare(random_views())
    with torch.autocast("cpu"):
        logits, steps = fused(views), steps_of(fused, views)
    assert logits.dtype == torch.bfloat16
    assert (steps.count("norm_relu"), steps.count("gate")) == (3, 2 * isinstance(plain, Release))
    torch.testing.assert_close(logits.float(), plain(views), rtol=0, atol=1e-2)


@on(REAL)
def test_moved_to_a_device_before_or_after(pair, device):
    plain, fused = (model.to(device).eval() for model in pair)
    views = random_views()
    expected = plain(plain.prepare(views).to(device))
    torch.testing.assert_close(fused(views.to(device)), expected, rtol=0, atol=2e-3)
    assert runs_fused(fuse(plain), views.to(device))


@on(["stock"])
def test_without_kernels_it_runs_its_own_forward_and_does_not_warn(pair, device):
    plain, fused = pair
    views = random_views()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = fused(views)
    assert sum(event.name == "aten::batch_norm" for event in profile.events()) == 12
    torch.testing.assert_close(logits, plain(plain.prepare(views)), rtol=0, atol=1e-4)
    newly_fused = fuse(copy.deepcopy(plain))
    assert torch.equal(newly_fused(plain.prepare(views)), plain(plain.prepare(views)))
