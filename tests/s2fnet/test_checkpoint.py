import re
import zipfile
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from examples import public_models
from s2fnet import PatchCraft, S2FNet, load, save
from s2fnet.model import Patches
from tests.agreement import assert_same_state, random_views


def refused(path, cause):
    with pytest.raises(ValueError, match=f"(?s)^{re.escape(str(path))}: .*{cause}"):
        load(path)


def with_statistics(model, size):
    with torch.no_grad():
        model(torch.rand(2, 2, 3, size, size))
    return model.eval()


@given(
    variant=st.sampled_from(["paper", "release"]),
    groups=st.sampled_from([1, 4, 32]),
    lfa=st.sampled_from(["both", "high", "low", "none"]),
    patches=st.builds(Patches, st.integers(3, 9), st.integers(1, 3), st.integers(18, 50)),
)
def test_our_format_keeps_weights_and_settings(tmp_path, variant, groups, lfa, patches):
    model = S2FNet(variant, groups, patches.patch * patches.grid, lfa)
    model.patches = patches
    save(model, tmp_path / "m.safetensors")
    loaded = load(tmp_path / "m.safetensors")
    for name in ("variant", "groups", "size", "lfa", "patches"):
        assert getattr(loaded, name) == getattr(model, name)
    assert not loaded.training
    assert_same_state(loaded, model)


def test_the_metadata_of_version_1(tmp_path):
    save(S2FNet(size=64), tmp_path / "m.safetensors")
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as stored:
        assert stored.metadata() == {
            **{"format_version": "1", "variant": "paper", "groups": "8", "lfa": "both"},
            **{"size": "64", "patch": "8", "grid": "8", "count": "192"},
        }


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("make", [PatchCraft, lambda size: S2FNet("release", size=size)])
def test_unusual_patches_survive_either_format(tmp_path, make, suffix):
    model = with_statistics(make(32), 32).to(memory_format=torch.channels_last)
    model.patches = Patches(16, 2, 11)
    save(nn.DataParallel(model), tmp_path / f"m{suffix}")
    loaded = load(tmp_path / f"m{suffix}", fused=False)
    assert (type(loaded), loaded.patches, loaded.fused) == (type(model), model.patches, False)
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


@pytest.mark.parametrize("entry", [None, "model", "state_dict", "netC"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_every_wrapping_of_a_state_dict(tmp_path, entry, prefix):
    theirs = public_models.Release(16)
    state = {prefix + key: value for key, value in theirs.state_dict().items()}
    torch.save({entry: state, "epoch": 3} if entry else state, tmp_path / "m.pth")
    assert torch.equal(load(tmp_path / "m.pth").head.weight, theirs.fc.fc.weight)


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


@pytest.mark.parametrize("name", ["m.safetensors", "m.pth"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    refused(tmp_path / name, "Git LFS pointer")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        load(tmp_path / "absent.pth")


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_pickle_never_runs(tmp_path, zipped):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model": Toucher()}, tmp_path / "m.pth", _use_new_zipfile_serialization=zipped)
    refused(tmp_path / "m.pth", "carries code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (nn.Linear(2, 2).state_dict(), "not the weights of S²F-Net or PatchCraft.*'weight'"),
        ({"epoch": 1}, "no state dict"),
        (torch.zeros(3), "holds a Tensor"),
    ],
)
def test_other_content_is_refused(tmp_path, content, cause):
    torch.save(content, tmp_path / "m.pth")
    refused(tmp_path / "m.pth", cause)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("hpf.hpf.weight", public_models.WEIGHT + 1e-4, "not the standard SRM bank"),
        ("hpf.hpf.weight", public_models.WEIGHT[:29], "not the standard SRM bank"),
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


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": "2"}, "version is '2'.*upgrade"),
        ({"variant": "other"}, "variant must be"),
        ({"groups": "eight"}, "groups must be a whole number"),
        ({"lfa": None}, "lacks 'lfa'"),
        ({"grid": "4"}, "does not make views of size 16"),
        ({"count": "5"}, "count must be at least"),
        ({"size": "8000000", "patch": "1000000"}, "lacks masks"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, changes, cause):
    model, path = S2FNet(size=16), tmp_path / "m.safetensors"
    save(model, path)
    with safetensors.safe_open(path, "pt") as stored:
        metadata = {k: v for k, v in (stored.metadata() | changes).items() if v is not None}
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
    ]:
        with pytest.raises(error, match=cause):
            save(model, tmp_path / name)
    assert not list(tmp_path.iterdir())
