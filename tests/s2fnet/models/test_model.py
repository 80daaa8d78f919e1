import copy

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.nn.utils import parametrizations

from s2f_kernels.cases import relative_error
from s2f_kernels.nn import SRMConv2d
from s2f_kernels.selftest import run_checks
from s2fnet import PatchCraft, S2FNet
from tests.agreement import gradients_of
from tests.backends import KERNELS, REAL, on, using
from tests.kinks import Kinks


def views(batch=3, size=64):
    return torch.randint(256, (batch, 2, 3, size, size), dtype=torch.uint8)


def twins(make=S2FNet, size=64, **options):
    """A fused model with nothing left at its neutral start, and its float64 reference."""
    fused = make(size=size, **options)
    for name, tensor in fused.state_dict().items():
        if tensor.ndim == 1 or "mask" in name:
            tensor.add_(0.3 * torch.rand_like(tensor))
        elif name in ("high.weight", "low.weight"):
            tensor.mul_(1e-3)  # the release's gate starts saturated
    reference = make(size=size, fused=False, **options)
    reference.load_state_dict(fused.state_dict())
    # With statistics that fit the data, the logits follow the input in eval mode too.
    torch.optim.swa_utils.update_bn([views(size=size)], reference)
    fused.load_state_dict(reference.state_dict())
    return fused, reference.double()


def assert_same_step(fused, reference, x, device="cpu"):
    labels = torch.arange(len(x))[:, None] % 2
    logits = [fused(x.to(device))]
    with Kinks() as kinks:
        logits.append(reference(x))
    losses = [F.binary_cross_entropy_with_logits(out, labels.to(out)) for out in logits]
    losses[0].backward()
    kinks.backward(losses[1], reference, gradients_of(fused))
    assert relative_error(*logits) <= 1e-4
    for (name, ours), theirs in zip(fused.named_parameters(), reference.parameters(), strict=True):
        if theirs.grad is None:
            assert ours.grad is None, name
        elif theirs.grad.norm() < 1e-10:  # a bias that BatchNorm cancels
            assert ours.grad.norm() < 1e-5, name
        else:
            assert relative_error(ours.grad, theirs.grad) <= 2e-2, name
    for (name, ours), theirs in zip(fused.named_buffers(), reference.buffers(), strict=True):
        assert relative_error(ours, theirs) <= 1e-5, name


MODELS = [
    {},
    {"variant": "release"},
    {"make": PatchCraft},
    {"lfa": "high", "groups": 32},
    {"lfa": "low", "groups": 1},
    {"lfa": "none", "size": 21, "grid": 3},
    {"channels": 20, "groups": 5},
    {"make": PatchCraft, "channels": 7, "size": 24},
    {"size": 40},
]


@pytest.mark.parametrize("options", MODELS, ids=str)
@pytest.mark.parametrize("training", [True, False])
@on(REAL)
def test_fused_equals_reference(options, training, device):
    fused, reference = (model.train(training) for model in twins(**options))
    assert_same_step(fused.to(device), reference, views(size=fused.size), device)


@pytest.mark.parametrize("backend", ["emulated", "stock"])
def test_whole_model_through_other_back_ends(backend):
    # The interpreter is slow. The tests of single steps have the full width.
    options = {"channels": 8, "size": 32} if backend == "emulated" else {"size": 64}
    with using(backend):
        assert_same_step(*twins(**options), views(1, options["size"]))


def test_parameter_counts():
    def count(**options):
        return sum(p.numel() for p in S2FNet(**options).parameters())

    assert round(count() / 1e6, 2) == 1.20
    assert count() - count(lfa="high") == count(lfa="low") - count(lfa="none") == 8 * 256**2 + 8


def test_every_mask_and_gate_weight_learns():
    model = S2FNet(size=64)
    model(views()).square().mean().backward()
    for lfa in (model.high, model.low):
        assert lfa.mask.grad.count_nonzero() == lfa.mask.numel()
        assert lfa.weight.grad.count_nonzero() == lfa.weight.numel()


def test_same_loss_curve_for_30_adam_steps():
    fused, reference = twins()
    labels = torch.tensor([[0.0], [1.0], [0.0], [1.0]])
    batches = [views(4) // (1 + labels.byte().view(4, 1, 1, 1, 1)) for _ in range(3)]
    curves = []
    for model in (fused, reference.float()):
        optimiser, losses = torch.optim.Adam(model.parameters(), 1e-4), []
        for step in range(30):
            loss = F.binary_cross_entropy_with_logits(model(batches[step % 3]), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], rel=5e-3)
    assert curves[0][-1] < 0.9 * curves[0][0]


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": None},
        {"momentum": 0.5, "eps": 0.1},
        {"affine": False},
        {"track_running_stats": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_options(options, training):
    models = twins(size=16)
    for model in models:
        for layers in (model.rich_stem, model.stages[1]):
            layers[1] = nn.BatchNorm2d(32, **options).to(layers[0].weight)
        model(torch.arange(2 * 6 * 256).view(2, 2, 3, 16, 16).byte())
        model.train(training)
    assert_same_step(*models, views(size=16))


def test_frozen_batch_norm_and_parameters():
    models = twins()
    for model in models:
        model.rich_stem.eval().requires_grad_(False)
        model.low.mask.requires_grad_(False)
        model.stages[0][4].eval()
        model.stages[2][0].requires_grad_(False)
    assert_same_step(*models, views())


def test_training_keeps_one_tensor_per_layer():
    model, x, saved = S2FNet(size=64, groups=1), views(2), {}

    def note(tensor):
        if tensor.ndim == 4 and tensor.shape[:2] == (2, 32):
            saved[tensor.data_ptr()] = tensor.shape[2]

    with torch.autograd.graph.saved_tensors_hooks(lambda t: (note(t), t)[1], lambda t: t):
        model(x)
    # Two stems and four convs, then a pooled input and two convs per stage.
    assert sorted(saved.values(), reverse=True) == [64] * 6 + [32] * 3 + [16] * 3 + [8] * 3


def test_an_edit_through_data_shows_at_once():
    fused, reference = (model.eval() for model in twins())
    x = views()
    before = fused(x)
    for model in (fused, reference):
        model.poor_stem[0].weight.data.mul_(2)
        model.stages[1][1].running_var.data.mul_(3)
    assert relative_error(fused(x), before) > 1e-3
    assert relative_error(fused(x), reference(x)) <= 1e-5


def test_hooks_fire_and_replaced_layers_count():
    # Small, since torch's own layers leave noise in a cancelled bias that grows with the pixels.
    (fused, reference), x, seen = twins(size=16), views(size=16), []
    hook = fused.stages[1][2].register_forward_hook(lambda *args: seen.append(args[2].shape))
    assert_same_step(copy.deepcopy(fused), copy.deepcopy(reference), x)
    assert seen == [(3, 32, 8, 8)]
    hook.remove()
    with nn.modules.module.register_module_forward_hook(lambda *args: seen.append(args[0])):
        copy.deepcopy(fused)(x)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in seen) == 12
    for model in (fused, reference):
        model.stages[0][5] = nn.GELU()
    assert_same_step(fused, reference, x)


def put(path, make):
    """An edit that puts a new module there."""
    return pytest.param(lambda model: model.set_submodule(path, make()), id=path)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def narrower_rich_stem(model):
    model.rich_stem = nn.Sequential(SRMConv2d(3, 8), nn.BatchNorm2d(8), nn.ReLU())
    model.high, model.stages[0][0] = None, nn.Conv2d(40, 32, 3, padding=1)


@pytest.mark.parametrize(
    "edit",
    [
        put("rich_stem.0", lambda: nn.Conv2d(3, 32, 3, padding=1)),
        narrower_rich_stem,
        put("poor_stem", lambda: block(3, 32)),
        put("poor_stem", lambda: nn.Conv2d(3, 32, 1)),
        put("rich_stem.2", nn.Hardtanh),
        put("high", nn.Identity),
        put("stages.0.0", lambda: nn.Sequential(nn.Conv2d(64, 32, 1), nn.Tanh())),
        put("stages.0.0", lambda: parametrizations.weight_norm(nn.Conv2d(64, 32, 3, padding=1))),
        put("stages.1.0", lambda: SRMConv2d(32, 32)),
        put("stages.1.0", lambda: nn.Conv2d(32, 32, 3, padding=1, groups=4)),
        put("stages.1.1", lambda: nn.GroupNorm(4, 32)),
        put("stages.1", nn.Identity),
        put("stages.2", nn.Sequential),
        put("stages.2", lambda: block(32, 5) + block(5, 32)),
        put("stages", lambda: nn.ModuleList([block(64, 32)])),
        put("stages.3", lambda: block(32, 32).append(nn.AvgPool2d(2))),
    ],
)
def test_an_edited_model_gives_the_edited_result(edit):
    fused, reference = twins(size=16)
    for model in (fused, reference):
        torch.manual_seed(1)
        edit(model)
    assert_same_step(fused, reference.double(), views(size=16))


def test_a_hook_on_the_head_sees_the_whole_batch():
    model, seen = S2FNet(size=16).eval(), []
    model.head.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].shape))
    model(views(size=16))
    assert seen == [(3, 32)]
    assert model.runs_fused(torch.device("cpu"))


@on(KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(device, dtype):
    """Within 1e-2, or as near as stock operators are at that precision."""
    fused, exact = (model.eval() for model in twins(size=16))
    fused, stock, x = fused.to(device), copy.deepcopy(exact).float().to(device), views(2, 16)

    def assert_close(expected):
        ours, stocks = (relative_error(m.features(x.to(device)), expected) for m in (fused, stock))
        assert ours <= max(1e-2, stocks)

    with torch.no_grad():
        with torch.autocast(device, dtype):
            assert_close(exact.features(x))
        fused.to(dtype), stock.to(dtype)
        assert_close(exact.to(dtype).double().features(x))  # the same rounded weights


@pytest.mark.parametrize("fused", [True, False])
def test_views_are_pixels(fused):
    model, x = S2FNet(size=64, fused=fused).eval(), views()
    torch.testing.assert_close(model(x / 255), model(x))
    assert model(x[:0]).shape == (0, 1)
    assert model.features(x).shape == (3, 32)
    for scaled in (x.float(), x / 64 - 2):
        with pytest.raises(ValueError, match=r"views must be pixels.*got values from"):
            model(scaled)
    with pytest.raises(ValueError, match=r"views must have shape \[B, 2, 3, 64, 64\]"):
        model(views(size=32))


def test_predict_takes_any_image_and_ignores_batch_and_mode(tmp_path):
    model, _ = twins()
    images = [torch.randint(256, (3, 30 + i, 50), dtype=torch.uint8) for i in range(19)]
    picture = Image.fromarray(images[0].permute(1, 2, 0).numpy())
    picture.save(tmp_path / "a.png")
    model.stages[0][1].eval()
    state = copy.deepcopy(model.state_dict())
    scores = model.predict(images)
    assert torch.equal(scores, torch.cat([model.predict(image) for image in images]))
    assert model.predict([tmp_path / "a.png", picture]).tolist() == [scores[0].item()] * 2
    assert model.predict([]).shape == (0,)
    assert (model.training, model.stages[0][1].training) == (True, False)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"images\[1\]: the image is 4×50"):
        model.predict([images[0], images[0][:, :4]])


def test_check_passes_and_can_fail(monkeypatch):
    cpu = torch.device("cpu")
    assert all(check.passed and check.backend.startswith("C++") for check in run_checks(cpu))
    monkeypatch.setattr("s2f_kernels.ops.srm.cpu.forward", lambda x, out: out.fill_(1))
    monkeypatch.setattr("s2f_kernels.ops.norm_conv.cpu.forward", None)
    failed = {check.operator for check in run_checks(cpu) if not check.passed}
    assert failed == {"srm", "norm_conv"}
