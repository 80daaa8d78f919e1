"""`fuse` never changes what a model computes: each edit is refused, by name, with no trace."""

import copy
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from examples.public_models import Attention, Discriminator, PatchCraft, Release, residuals
from s2fnet import FuseError, fuse
from tests.agreement import assert_same_state


def assert_refused(model, part):
    kinds, rng = [type(module) for module in model.modules()], torch.get_rng_state()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(FuseError, match=rf"(?s){part}.*s2f_kernels\.nn"):
        fuse(model)
    assert [type(module) for module in model.modules()] == kinds
    assert torch.equal(torch.get_rng_state(), rng)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def override(module, **methods):
    module.__class__ = type("Edited", (type(module),), methods)


def spectrum(x, **options):
    return torch.fft.fft2(x, **{"norm": "ortho", **options}).abs()


LFA_EDITS = {
    "squared magnitude": {"magnitude": lambda self, x: Attention.magnitude(self, x) ** 2},
    "dropped mask": {"weighting": lambda self, mask: torch.ones_like(mask)},
    "raw mask": {"weighting": lambda self, mask: mask},
    "transposed mask": {"weighting": lambda self, mask: mask.mT.sigmoid()},
    "mask off by one": {"weighting": lambda self, mask: mask.roll(1, -1).sigmoid()},
    "no shift": {"magnitude": lambda self, x: spectrum(x)},
    "no mean": {"magnitude": lambda s, x: Attention.magnitude(s, x - x.mean((2, 3), True))},
    "temperature of 1.01": {"gain": lambda self, e, w: torch.sigmoid(e * w / 1.01)},
    "floor under the gain": {"gain": lambda self, e, w: torch.sigmoid(e * w).clamp_min(0.05)},
    "residual": {"attend": lambda self, x, *rest: x + Attention.attend(self, x, *rest)},
    "swapped bands": {"forward": lambda self, a, b: Attention.forward(self, b, a)[::-1]},
    "off": {"forward": lambda self, rich, poor: (rich, poor)},
}


@pytest.mark.parametrize("edit", LFA_EDITS)
def test_an_edit_to_lfa_whose_gates_are_saturated(edit):
    model = Release(64)
    override(model.freAttent, **LFA_EDITS[edit])
    assert_refused(model, r"LFA \(freAttent\)")


def keep_logits(self, x):
    self.last_logits = Release.forward(self, x)
    return self.last_logits


def flip_now_and_then(self, x):
    return Release.forward(self, x.flip(-1) if self.training and random.random() < 1e-6 else x)


@pytest.mark.parametrize(
    ("forward", "part"),
    [
        (lambda self, x: Release.forward(self, x.flip(1)), "SRM step"),
        (lambda self, x: Release.forward(self, x.clamp(-3, 3)), "SRM step"),
        (lambda self, x: Release.forward(self, x.half().float()), "SRM step"),
        (lambda self, x: Release.forward(self, x).sigmoid(), "what follows fc.fc"),
        (lambda self, x: Release.forward(self, x).relu(), "what follows fc.fc"),
        (lambda self, x: Release.forward(self, x).clamp(-20, 20), "what follows fc.fc"),
        (lambda self, x: Release.forward(self, x)[:, 0], r"what follows fc.fc.*\[2\]"),
        (lambda self, x: (Release.forward(self, x), None), "returns a tuple"),
        (lambda self, x: Release.forward(self, x) * (1 + self.training), "in train mode"),
        (lambda self, x: Release.forward(self, x) * (2 - self.training), "in eval mode"),
        (lambda self, x: [Release.forward(self, x) for _ in "ab"][1], "running_mean differs"),
        (lambda self, x, y: Release.forward(self, x), "raised TypeError"),
        (keep_logits, "stores model.last_logits"),
        (flip_now_and_then, "draws random numbers in train mode"),
    ],
)
def test_an_edit_to_the_forward_pass(forward, part):
    model = Release(32)
    override(model, forward=forward)
    assert_refused(model, part)


def test_an_edit_that_only_gradients_show():
    model = Release(32)
    override(model.freAttent, weighting=lambda self, mask: mask.detach().sigmoid())
    assert_refused(model, "gradient of freAttent.low_freq_mask")
    model = Release(32)
    override(model.fc, forward=lambda s, x: Discriminator.forward(s, x.detach().lerp(x, 0.9)))
    assert_refused(model, "gradient of freAttent")


def test_an_added_parameter_that_starts_as_the_identity():
    model = Release(32)
    model.offset = nn.Parameter(torch.zeros(1))
    override(model, forward=lambda self, x: Release.forward(self, x) + self.offset)
    assert_refused(model, "what follows fc.fc")


def test_a_closure_over_the_original_leaves_its_statistics_alone():
    model = Release(32)
    override(model, forward=lambda self, x: Release.forward(model, x))
    assert_refused(model, "calls rich_fexture less often")


@pytest.mark.parametrize(
    ("path", "module", "part"),
    [
        ("fc.conv_blocks0.2", nn.LeakyReLU(1e-6), None),
        ("fc.conv_blocks1.1", nn.GroupNorm(4, 32), None),
        ("fc.conv_blocks1.3", nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect"), None),
        ("fc.conv_blocks1.3", parametrizations.weight_norm(nn.Conv2d(32, 32, 3, padding=1)), None),
        ("poor_fexture.0", nn.Conv2d(90, 32, 5, padding=2), None),
        ("poor_fexture.2", nn.ReLU6(), None),
        ("fc.conv_blocks3", nn.Identity(), None),
        ("hpf.hpf", nn.Conv2d(1, 30, 5, padding=2), None),
        ("freAttent", nn.Identity(), "freAttent.high_freq_mask is missing"),
        ("fc.pool", nn.MaxPool2d(3, 2, 1), "the pooling"),
        ("fc.pool", nn.AvgPool2d(3, 2, 1, count_include_pad=False), "the pooling"),
        ("fc.mean", nn.AdaptiveMaxPool2d(1), "the global mean"),
        ("fc.mean", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Dropout(1e-4)), "random numbers"),
    ],
)
def test_a_replaced_layer(path, module, part):
    model = Release(32)
    model.set_submodule(path, module)
    assert_refused(model, part or path)


def test_an_edited_bank():
    model = Release(32)
    model.hpf.hpf.weight[29, 0, 0, 0] += 1e-4
    assert_refused(model, "not the standard SRM bank")
    assert_refused(Release(32).requires_grad_(True), "hpf.hpf.weight is trainable")


@pytest.mark.parametrize(
    "path", ["hpf", "hpf.hpf", "rich_fexture", "freAttent", "fc", "fc.pool", "fc.conv_blocks2.4"]
)
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_that_would_stop_firing(path, kind):
    model, calls = Release(16), []
    getattr(model.get_submodule(path), f"register_{kind}_hook")(lambda *_: calls.append(path))
    assert_refused(model, f"{path} has a hook")
    assert not calls


def test_pruning_and_forwards_set_on_instances():
    model = Release(16)
    prune.l1_unstructured(model.rich_fexture[0], "weight", 0.5)
    assert_refused(model, "rich_fexture.0 has a hook")
    for path, part in [
        ("", "forward is set on the instance"),
        ("fc", "fc has a hook, or a forward"),
    ]:
        model = Release(16)
        module = model.get_submodule(path)
        module.forward = module.forward
        assert_refused(model, part)


def test_patchcraft_with_its_views_in_the_other_order():
    """The logits are the same, but the shared BatchNorm would track other statistics."""

    def forward(self, x):
        rich, poor = (self.group1_b(residuals(self.group1, x[:, view])) for view in (1, 0))
        x = self.group5(self.group4(self.group3(self.group2(poor - rich))))
        return self.fc2(F.adaptive_avg_pool2d(x, 1).flatten(1))

    model = PatchCraft()
    override(model, forward=forward)
    assert_refused(model, "before group1_b")


def test_patchcraft_with_other_layers():
    model = PatchCraft()
    model.group3[-1] = nn.MaxPool2d(2)
    assert_refused(model, "group3 must end in an AvgPool2d")
    model.group1_b[2] = nn.Tanh()
    assert_refused(model, "group1_b.2")


def test_one_edited_model_in_a_wrapper_stops_all():
    wrapper = nn.ModuleList([Release(16), Release(16)])
    wrapper[1].fc.pool = nn.MaxPool2d(3, 2, 1)
    before = copy.deepcopy(wrapper)
    assert_refused(wrapper, "the pooling")
    assert_same_state(wrapper, before)


def test_what_cannot_be_probed():
    assert_refused(nn.Linear(2, 2), "no module in it has a child rich_fexture")
    model = Release(16)
    model.lock = threading.Lock()
    assert_refused(model, "raised TypeError")
    with pytest.raises(FuseError, match="meta device"):
        fuse(Release(16).to("meta"))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
        fuse(model.state_dict())
