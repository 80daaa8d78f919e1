import argparse
import datetime
import re
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from examples import public_models
from s2f_kernels.reference import SRM_WEIGHT
from s2fnet import ModelConfig, PatchCraft, S2FNet, load, save
from s2fnet.models.networks import build
from s2fnet.verdicts.calibration import Calibration, Scale
from tests.agreement import assert_same_state, random_views


def refused(path, cause):
    with pytest.raises(ValueError, match=f"(?s)^{re.escape(str(path))}: .*{cause}"):
        load(path)


def with_statistics(model, size):
    with torch.no_grad():
        model(torch.rand(2, 2, 3, size, size))
    return model.eval()


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as stored:
        return stored.metadata()


@given(
    variant=st.sampled_from(["paper", "release", "patchcraft"]),
    groups=st.sampled_from([1, 2, 4]),
    lfa=st.sampled_from(["both", "high", "low", "none"]),
    channels=st.sampled_from([4, 12, 32]),
    patch=st.integers(3, 9),
    grid=st.integers(1, 3),
    count=st.integers(18, 50),
)
def test_our_format_keeps_weights_and_config(
    tmp_path, variant, groups, lfa, channels, patch, grid, count
):
    network = {"lfa": "none"} if variant == "patchcraft" else {"groups": groups, "lfa": lfa}
    shape = {"channels": channels, "size": patch * grid, "grid": grid, "count": count}
    model = build(config := ModelConfig(variant=variant, **network, **shape), seed=count)
    save(model, tmp_path / "m.safetensors")
    loaded = load(tmp_path / "m.safetensors")
    assert (loaded.config, loaded.training) == (config, False)
    assert_same_state(loaded, model)


VERSION_2 = {
    **{"format_version": "2", "variant": "paper", "groups": "8", "lfa": "both"},
    **{"channels": "32", "size": "64", "patch": "8", "grid": "8", "count": "192"},
    "sha256": "98d48a589b933562b41609e47e7abbedee6a65db6e6888f6d61241dc9723f11f",
}


def numbered(model):
    for number, value in enumerate(model.state_dict().values()):
        value.fill_(number)
    return model


def test_the_metadata_of_version_3(tmp_path):
    """The checksum is pinned too: files that users hold must keep matching it."""
    model = numbered(S2FNet(size=64, draws=5))
    model.calibration = Calibration((Scale(1, 2.0, -1.0, 0.25, 0.75),), 0.05, ("jpeg:90",))
    save(model, path := tmp_path / "m.safetensors")
    assert metadata_of(path) == VERSION_2 | {
        "format_version": "3",
        "draws": "5",
        "calibration": '{"scales": [{"draws": 1, "slope": 2.0, "offset": -1.0, "real_below": 0.25, '
        '"fake_above": 0.75}], "max_error": 0.05, "degrade": ["jpeg:90"], "unchecked": []}',
        "sha256": "3392fc797debb5be7327d2d99acd20a30ddfea75e5ecc76a5a072fbdaddf9dfa",
    }
    assert (load(path).config, load(path).calibration) == (model.config, model.calibration)


@pytest.mark.parametrize("foreign", [{}, {"draws": "9", "calibration": "by someone else"}])
def test_version_2_opens_with_one_draw_and_no_calibration(tmp_path, foreign):
    model = numbered(S2FNet(size=64))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model", VERSION_2 | foreign)
    loaded = load(tmp_path / "model")
    assert (loaded.config, loaded.calibration) == (model.config, None)
    assert_same_state(loaded, model)


@pytest.mark.parametrize("draws", [1, 2])
def test_a_pth_never_loses_draws_or_a_calibration(tmp_path, draws):
    model = S2FNet("release", size=16, draws=draws)
    if draws == 1:
        model.calibration = Calibration((Scale(1, 1, 0, 0.5, 0.5),), 0.05)
    with pytest.raises(ValueError, match="no place for draws or a calibration"):
        save(model, tmp_path / "m.pth")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variant", ["paper", "patchcraft"])
def test_version_1_of_both_formats_opens(tmp_path, variant):
    """At a size that makes no mosaic, which was allowed then."""
    ours = variant != "patchcraft"
    model = S2FNet(groups=4, size=21, lfa="low", grid=1) if ours else PatchCraft(21, grid=1)
    network = {"variant": variant, "groups": 4, "lfa": "low"} if ours else {"variant": variant}
    entries = {"format_version": 1, **network, "size": 21, "patch": 21, "grid": 1, "count": 3}
    safetensors.torch.save_file(
        model.state_dict(), tmp_path / "model", {k: str(v) for k, v in entries.items()}
    )
    architecture = (network if ours else dict.fromkeys(["variant", "groups", "lfa"])) | {
        "patches": [21, 1, 3]
    }
    state = {"recipe": {}, "architecture": architecture, "trainer": {"model": model.state_dict()}}
    torch.save({"format_version": 1, **state}, tmp_path / "state")
    for name in ("model", "state"):
        assert load(tmp_path / name).config == model.config
        assert_same_state(load(tmp_path / name), model)


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("name", ["3f9a0c", "m.bin", "m.pth", "m.safetensors"])
def test_the_content_decides_and_not_the_name(tmp_path, suffix, name):
    save(model := S2FNet("release", size=16), path := tmp_path / f"saved{suffix}")
    assert_same_state(load(path.rename(tmp_path / name)), model)


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("make", [PatchCraft, partial(S2FNet, "release")])
def test_unusual_patches_survive_either_format(tmp_path, make, suffix):
    model = with_statistics(make(size=32, channels=16, grid=2, count=11), 32)
    model.to(memory_format=torch.channels_last)
    save(nn.DataParallel(model), tmp_path / f"m{suffix}")
    loaded = load(tmp_path / f"m{suffix}", fused=False)
    assert (type(loaded), loaded.config, loaded.fused) == (type(model), model.config, False)
    assert_same_state(loaded, model.cpu())


@pytest.mark.parametrize(
    ("make", "entry", "size"),
    [(lambda: public_models.Release(32, 4), "model", 32), (public_models.PatchCraft, "netC", 256)],
)
def test_public_weights_give_the_same_logits_and_go_back(tmp_path, make, entry, size):
    theirs, views = with_statistics(make(), 32), random_views(1, size)
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    ours = load(tmp_path / "theirs.pth")
    torch.testing.assert_close(ours(views), theirs(theirs.prepare(views)), rtol=0, atol=1e-5)
    save(ours, tmp_path / "back.pth")
    content, blank = torch.load(tmp_path / "back.pth", weights_only=True), make()
    assert list(content) == [entry]
    blank.load_state_dict(content[entry])
    assert_same_state(blank, theirs)


@pytest.fixture(scope="module")
def states():
    return [public_models.Release(16).state_dict() for _ in range(2)]


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_loads(path, content, state, **options):
    torch.save(content, path, **options)
    assert torch.equal(load(path).head.weight, state["fc.fc.weight"])


NAMES = st.sampled_from(["model", "state_dict", "netC", "module", "_orig_mod"]) | st.text("ab_.")


@given(entries=st.lists(NAMES | st.integers(0, 2), max_size=3), prefix=st.lists(NAMES, max_size=3))
def test_any_entry_and_any_prefix(tmp_path, states, entries, prefix):
    content = prefixed("".join(f"{name}." for name in prefix), states[0])
    for entry in entries:
        content = {entry: content, "epoch": 3, "loss": torch.ones(())}
    assert_loads(tmp_path / "m.pth", content, states[0])


def test_what_lies_around_and_inside_the_weights(tmp_path, states):
    counters = {
        f"{path}total_{n}": torch.ones(1) for path in ("", "fc.") for n in ("ops", "params")
    }
    for content in (
        states[0] | counters,
        prefixed("net_", states[0] | counters) | {"criterion.pos_weight": torch.ones(1)},
        {key.replace("fc.", "fc._orig_mod.", 1): value for key, value in states[0].items()},
        [states[0], {"lr": 1}],
        {"net": states[0], "ema": {k: v for k, v in states[1].items() if "running" not in k}},
    ):
        assert_loads(tmp_path / "m.pth", content, states[0])


@pytest.mark.parametrize("allowed", [[], [argparse.Namespace]])
def test_a_training_script_s_own_notes_are_passed_over(tmp_path, states, allowed):
    notes = {
        "args": argparse.Namespace(lr=np.float32(1), root=Path("data"), steps=range(3)),
        "best": np.float64(0.9),
        "epoch": np.int64(3),
        "curve": np.arange(3.0),
        "at": datetime.datetime.now(datetime.UTC),
    }
    with torch.serialization.safe_globals(allowed):
        before = set(torch.serialization.get_safe_globals())
        content = {"net": states[0], **notes}
        assert_loads(tmp_path / "m.pth", content, states[0])
        assert set(torch.serialization.get_safe_globals()) == before


def test_of_several_models_the_usual_entry_wins_or_none(tmp_path, states):
    path, (first, second) = tmp_path / "m.pth", states
    for usual in ("model", "state_dict", "netC"):
        assert_loads(path, {"ema": second, usual: first}, first)
    assert_loads(path, {"netC": second, "model": first}, first)
    assert_loads(path, {"model": prefixed("ema.", second) | prefixed("module.", first)}, first)
    for content, cause in (
        ({"net": first, "ema": second}, r"2 models: \['net'\]; \['ema'\]"),
        (prefixed("a.", first) | prefixed("b.", second), "2 models: .*prefix 'a.'.*prefix 'b.'"),
        (prefixed("module.", first) | second, "2 models"),
        ({"model": first | {"gamma": torch.ones(1)}, "ema": second}, "extra 'gamma'"),
    ):
        torch.save(content, path)
        refused(path, cause)


def test_public_weights_of_a_size_without_a_mosaic_still_load(tmp_path):
    torch.save(public_models.Release(21).state_dict(), tmp_path / "m.pth")
    assert load(tmp_path / "m.pth").config == ModelConfig(
        variant="release", size=21, grid=1, count=3
    )


def test_a_file_saved_from_a_gpu(tmp_path, monkeypatch):
    theirs = public_models.Release(16)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(theirs.state_dict(), tmp_path / "m.pth")
    assert b"cuda:3" in zipfile.ZipFile(tmp_path / "m.pth").read("m/data.pkl")
    assert torch.equal(load(tmp_path / "m.pth").head.weight, theirs.fc.fc.weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_precision_loads_as_float32(tmp_path, dtype):
    theirs = public_models.Release(16).to(dtype)
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "m.safetensors")
    weight = load(tmp_path / "m.safetensors").head.weight
    torch.testing.assert_close(weight, theirs.fc.fc.weight.float(), rtol=0, atol=0)


def test_the_random_state_is_left_alone(tmp_path):
    model, before = S2FNet(size=16), torch.get_rng_state()
    save(model, tmp_path / "m.safetensors")
    load(tmp_path / "m.safetensors")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@given(kept=st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix, kept):
    whole, cut = tmp_path / f"whole{suffix}", tmp_path / f"cut{suffix}"
    if not whole.exists():
        save(S2FNet("release", size=16), whole)
    cut.write_bytes(whole.read_bytes()[: int(kept * whole.stat().st_size)])
    refused(cut, "truncated")


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@given(place=st.floats(0.05, 0.95))
def test_zeroed_bytes_are_named_by_a_checksum(tmp_path, suffix, place):
    whole, damaged = tmp_path / f"whole{suffix}", tmp_path / f"damaged{suffix}"
    if not whole.exists():
        save(S2FNet("release", size=16), whole)
    data = whole.read_bytes()
    for start in (int(place * len(data)), *[len(data) - 9000] * (suffix != ".pth")):
        damaged.write_bytes(data[:start] + bytes(9000) + data[start + 9000 :])
        refused(damaged, "damaged.*checksum")


def test_a_pth_written_without_checksums_loads(tmp_path, states):
    torch.serialization.set_crc32_options(False)
    try:
        assert_loads(tmp_path / "m.pth", states[0], states[0])
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("name", ["m.safetensors", "m.pth"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    refused(tmp_path / name, "Git LFS pointer")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        load(tmp_path / "absent.pth")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    ("zipped", "protocol", "cause"),
    [*((False, n, "torch's old format") for n in (1, 2, 5)), (True, 5, "another pickle_protocol")],
)
def test_a_file_that_torch_cannot_read_safely_is_named_with_a_way_out(
    tmp_path, states, zipped, protocol, cause
):
    path, new_path = tmp_path / "old.pth", tmp_path / "new.pth"
    torch.save(states[0], path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=cause) as refusal:
        load(path)
    exec(str(refusal.value).partition("convert it: ")[2], {"torch": torch} | locals())
    torch.save(states[0], path)
    assert_same_state(load(new_path), load(path))


def test_a_whole_program_is_named(tmp_path):
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), tmp_path / "m.pt2")
    refused(tmp_path / "m.pt2", "an exported program.*state dict")
    torch.save({}, tmp_path / "m.pt")
    with zipfile.ZipFile(tmp_path / "m.pt", "a") as archive:
        archive.writestr("m/constants.pkl", b"")  # by which torch knows one too
    refused(tmp_path / "m.pt", "a TorchScript archive.*state dict")


@pytest.mark.parametrize(("zipped", "cause"), [(True, "carries code"), (False, "old format")])
def test_code_in_a_pickle_never_runs(tmp_path, states, zipped, cause):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    content = {"model": states[0], "args": argparse.Namespace(inside=Toucher())}
    torch.save(content, tmp_path / "m.pth", _use_new_zipfile_serialization=zipped)
    refused(tmp_path / "m.pth", cause)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (nn.Linear(2, 2).state_dict(), "not the weights of S²F-Net or PatchCraft.*'weight'"),
        ({"epoch": 1}, "no state dict"),
        ({"format_version": 1, "trainer": {}}, "no state dict"),
        (PatchCraft(16).state_dict(), "bare state dict of one of our models"),
        (torch.zeros(3), "holds a Tensor"),
    ],
)
def test_other_content_is_refused(tmp_path, content, cause):
    torch.save(content, tmp_path / "m.pth")
    refused(tmp_path / "m.pth", cause)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("hpf.hpf.weight", SRM_WEIGHT + 1e-4, "not the standard SRM bank"),
        ("hpf.hpf.weight", SRM_WEIGHT[:29], "not the standard SRM bank"),
        ("hpf.hpf.weight", None, "lacks hpf.hpf.weight"),
        ("freAttent.high_freq_mask", None, "lacks freAttent.high_freq_mask"),
        ("fc.fc.bias", None, "lacks fc.fc.bias"),
        ("fc.fc.bias", torch.zeros(2), r"fc.fc.bias has shape \[2\], not \[1\]"),
        ("fc.fc.bias", torch.tensor([torch.nan]), "NaN"),
        ("temperature", torch.ones(1), "extra 'temperature'"),
    ],
)
def test_edited_weights_are_refused(tmp_path, key, value, cause):
    state = public_models.Release(16).state_dict() | {key: value}
    torch.save({k: v for k, v in state.items() if v is not None}, tmp_path / "m.pth")
    refused(tmp_path / "m.pth", cause)


UNCHECKED = {"format_version": "1", "sha256": None}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": "4"}, "version is '4'.*upgrade"),
        ({"format_version": "2"}, "checksum"),
        ({"draws": "2"}, "checksum"),
        ({"calibration": "{}"}, "checksum"),
        ({"draws": "99999"}, "draws must be at most"),
        ({"count": "193"}, "checksum"),
        ({"count": "193", "format_version": "1"}, "checksum"),
        ({"sha256": None}, "checksum"),
        ({"channels": "8000000", **UNCHECKED}, "lacks the weights of convs"),
        ({"variant": "other"}, "variant must be"),
        ({"groups": "eight"}, "groups must be a whole number"),
        ({"lfa": None}, "lacks 'lfa'"),
        ({"grid": "4"}, "does not make views of size 16"),
        ({"count": "5"}, "count must be at least"),
        ({"size": "8000000", "patch": "1000000", **UNCHECKED}, "lacks masks"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, changes, cause):
    model, path = S2FNet(size=16), tmp_path / "m.safetensors"
    save(model, path)
    metadata = {k: v for k, v in (metadata_of(path) | changes).items() if v is not None}
    safetensors.torch.save_file(model.state_dict(), path, metadata)
    refused(path, cause)


def test_save_writes_nothing_that_could_not_be_loaded(tmp_path):
    two_classes = S2FNet(size=16)
    two_classes.head = nn.Linear(32, 2)
    for model, name, error, cause in [
        (S2FNet(size=16), "m.pth", ValueError, "variant='paper'"),
        (S2FNet("release", size=16, lfa="high"), "m.pth", ValueError, "lfa='high'"),
        (S2FNet(size=16), "m.onnx", ValueError, "must end in"),
        (two_classes, "m.safetensors", ValueError, "head.weight has shape"),
        (nn.Linear(2, 2), "m.pth", TypeError, "got Linear"),
        (nn.Sequential(PatchCraft(16), nn.Sigmoid()), "m.pth", TypeError, "got Sequential"),
    ]:
        with pytest.raises(error, match=cause):
            save(model, tmp_path / name)
    assert not list(tmp_path.iterdir())


def assert_save_refuses(model, path, cause):
    save(S2FNet("release", size=16), path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"(?s)^{re.escape(str(path))}: .*{cause}"):
        save(model, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e300])
def test_weights_that_are_not_finite_leave_the_old_file(tmp_path, suffix, value):
    model = S2FNet("release", size=16).double()
    model.low.mask.data[3, 4, 5] = value
    assert_save_refuses(model, tmp_path / f"m{suffix}", "low.mask holds NaN or infinite")


class Doubled(S2FNet):
    def forward(self, views):
        return 2 * super().forward(views)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m.set_submodule("stages.1.2", nn.SiLU()), "stages.1.2 is a SiLU, not a ReLU"),
        (lambda m: m.set_submodule("rich_stem.0", nn.Conv2d(3, 32, 3, 1, 1)), "has shape"),
        (lambda m: m.stages[3].append(nn.Dropout()), "stages.3 has 7 layers"),
        (lambda m: m.stages.append(nn.MaxPool2d(2)), "stages has 5 layers"),
        (lambda m: setattr(m.stages[0][0], "padding_mode", "reflect"), "padding_mode is 'reflect'"),
        (lambda m: setattr(m.poor_stem[1], "eps", 0.1), "poor_stem.1.eps is 0.1"),
        (lambda m: setattr(m, "high", None), "lacks high.mask"),
        (lambda m: setattr(m, "mean", (0.5,) * 3), "mean was changed"),
        (lambda m: setattr(m, "__class__", Doubled), "another forward"),
        (lambda m: setattr(m, "transform", lambda seed: None), "transform was replaced"),
        (lambda m: setattr(m.stages[0][2], "forward", torch.tanh), "changes its result"),
        (lambda m: m.high.register_forward_hook(lambda *a: 2 * a[2]), "changes its result"),
        (lambda m: m.register_forward_pre_hook(lambda _, a: a[0].flip(1)), "changes its result"),
    ],
)
def test_an_edit_that_load_would_drop_is_refused(tmp_path, edit, cause):
    edit(model := S2FNet(size=16))
    assert_save_refuses(model, tmp_path / "m.safetensors", f"{cause}.*state_dict")


def test_a_gate_that_is_off_cannot_be_filled_unnoticed(tmp_path):
    model = S2FNet(size=16, lfa="low")
    model.high = nn.Tanh()
    assert_save_refuses(model, tmp_path / "m.safetensors", "high is a Tanh")


class WithExtras(S2FNet):
    def __init__(self):
        super().__init__(size=16, fused=False)
        self.criterion = nn.BCEWithLogitsLoss()
        self.stages[0][2] = nn.ReLU(inplace=False)
        self.stages[1][0] = nn.Conv2d(32, 32, 3, padding="same")
        self.stages[1][1].momentum = None
        self.poor_stem = self.rich_stem
        self.low.register_forward_hook(lambda *_: None)


def test_changes_that_leave_the_scores_alone_are_saved(tmp_path):
    model, views = nn.SyncBatchNorm.convert_sync_batchnorm(WithExtras()), random_views(2, 16)
    save(torch.compile(nn.DataParallel(model), backend="eager"), tmp_path / "m.safetensors")
    assert model.training
    torch.testing.assert_close(load(tmp_path / "m.safetensors")(views), model.cpu().eval()(views))
