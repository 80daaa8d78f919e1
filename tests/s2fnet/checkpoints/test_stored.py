"""Files that earlier releases wrote."""

import json
import shutil

import pytest
import torch

from s2f_kernels.nn import Smash
from s2fnet import ModelConfig, load, read_image, train
from tests.agreement import assert_same_state


@pytest.fixture
def stored(test_data):
    return test_data / "stored"


@pytest.fixture
def logits(stored):
    return json.loads((stored / "logits.json").read_text())


@pytest.fixture
def picture(test_data):
    return read_image(test_data / "odd-images/colour.png")


@pytest.mark.parametrize("name", ["model.safetensors", "run/training_state.pt"])
def test_the_model_and_the_training_state_load(stored, logits, picture, name):
    model = load(stored / name)
    assert model.config == ModelConfig(size=64, grid=2, count=12)
    logit = model(model.transform(25)(picture)[None]).item()
    assert logit == pytest.approx(logits["model.safetensors"], abs=1e-5)


@pytest.mark.filterwarnings("error:running the model's own")
def test_the_pickle_of_a_fused_model_opens(stored, logits, picture):
    model = torch.load(stored / "fused_release.pt", weights_only=False).eval()
    logit = model(Smash(patch=8, seed=25)(picture)[None]).item()
    assert logit == pytest.approx(logits["fused_release.pt"], abs=1e-5)


def test_the_run_resumes_whole(test_data, stored, tmp_path):
    path = shutil.copyfile(stored / "run/training_state.pt", tmp_path / "training_state.pt")
    old = torch.load(path)
    roots = {"train_root": test_data / "images/train", "val_root": test_data / "images/test"}
    options = {"resume": True, "device": "cpu", "num_workers": 0, "patch_power": 1, **roots}
    assert train(tmp_path, **options) == old["history"]
    new = torch.load(path)
    assert new["format_version"] == 3
    torch.testing.assert_close(
        *(state["trainer"]["optimizer"]["state"] for state in (new, old)), rtol=0, atol=0
    )
    assert_same_state(load(path), load(stored / "model.safetensors"))
    first, second = train(tmp_path, epochs=2, **options)
    assert (first, second["train_images"]) == (old["history"][0], 144)


def test_the_second_release_s_run_resumes_with_its_average(test_data, stored, tmp_path):
    path = shutil.copyfile(stored / "second/run/training_state.pt", tmp_path / "training_state.pt")
    old = torch.load(path)
    roots = {"train_root": test_data / "images/train", "val_root": test_data / "images/test"}
    options = {"resume": True, "device": "cpu", "num_workers": 0, **roots}
    assert train(tmp_path, **options) == old["history"]
    for part in ("model", "average"):
        new = torch.load(path)["trainer"][part]
        torch.testing.assert_close(new, old["trainer"][part], rtol=0, atol=0)
    assert train(tmp_path, epochs=2, **options)[:-1] == old["history"]
