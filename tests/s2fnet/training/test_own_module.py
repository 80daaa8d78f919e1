"""`train(model=...)`."""

import random
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from examples.public_models import Release
from s2f_kernels.nn import Smash
from s2fnet import S2FNet, Scoring, Stopped, evaluate, load, predict_files, train
from s2fnet.models import inference
from tests.s2fnet.own_module import SETTINGS, crop, network
from tests.s2fnet.pictures import After, write_set
from tests.s2fnet.processes import TORCHRUN, started

LATEST = "model_latest.safetensors"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    root = write_set(tmp_path_factory.mktemp("data"), 4, 3)  # the last batch holds one image
    return {"train_root": root, "val_root": root, **SETTINGS}


def assert_same_weights(first, second):
    torch.testing.assert_close(
        load_file(first / LATEST), load_file(second / LATEST), rtol=0, atol=0
    )


def test_a_module_trains_in_place_and_resumes_exactly(options, tmp_path):
    options, model, seen = options | {"transform": crop}, network(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    history = train(tmp_path / "whole", model=model, **options)
    assert before == (
        torch.get_rng_state().tolist(),
        random.getstate(),
        [*np.random.get_state()[1]],
    )
    assert seen[0].shape == (3, 3, 16, 16)
    assert seen[0].min() < -1
    torch.testing.assert_close(load_file(tmp_path / "whole" / LATEST), dict(model.state_dict()))
    assert not torch.equal(model[0].weight, network()[0].weight)
    result = evaluate(model, options["val_root"], scoring=Scoring(transform=crop))
    assert result.mean.ap == history[-1]["val_ap"]

    stop = threading.Event()
    with pytest.raises(Stopped):
        train(tmp_path / "run", model=network(), stop=stop, monitor=After(2, stop.set), **options)
    with pytest.raises(ValueError, match="with the same model="):
        train(tmp_path / "run", resume=True)
    with pytest.raises(ValueError, match="cannot resume with this model="):
        train(tmp_path / "run", resume=True, model=network(nn.SiLU), transform=crop)
    train(tmp_path / "run", resume=True, model=network(), **options | {"num_workers": 1})
    assert_same_weights(tmp_path / "whole", tmp_path / "run")


def edited():
    model = S2FNet(size=16)
    model.stages[0][2] = nn.SiLU()
    return {"model": model}


@pytest.mark.parametrize(
    "make",
    [
        edited,
        lambda: {"model": S2FNet(size=16), "transform": Smash(8, 2, 12)},
        lambda: {"model": Release(16), "transform": lambda pixels: Smash(2)(pixels) / 255},
    ],
    ids=["edited", "other patches", "a public layout"],
)
def test_load_takes_no_undescribed_model_for_a_stock_one(options, tmp_path, make):
    train(tmp_path, **make(), **options | {"epochs": 1})
    for path in (*tmp_path.glob("model_*"), tmp_path / "training_state.pt"):
        with pytest.raises(ValueError, match="call its load_state_dict"):
            load(path)
    make()["model"].load_state_dict(load_file(tmp_path / LATEST))


def test_a_stock_model_keeps_our_format_and_its_frozen_parts(options, tmp_path):
    model = S2FNet(size=16, channels=8)
    stem = {
        k: v.clone() for k, v in model.rich_stem.eval().requires_grad_(False).state_dict().items()
    }
    train(tmp_path, model=model, weight_decay=0.1, **options)
    loaded = load(tmp_path / LATEST)
    assert loaded.config == model.config
    torch.testing.assert_close(dict(loaded.rich_stem.state_dict()), stem, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": network()}, "Sequential needs transform="),
        ({"transform": crop}, "transform must be given with model="),
        ({"model": S2FNet(size=16), "image_size": 32}, "image_size must be left out"),
        (
            {"model": network()[:-1], "transform": crop},
            r"a logit per image, \[3, 1\], got \[3, 4\]",
        ),
    ],
)
def test_a_wrong_call_is_named(options, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, **options, **changes)


def test_each_job_checks_its_first_batch_on_a_gpu(options, tmp_path, monkeypatch):
    train(tmp_path / "plain", model=network(), transform=crop, **options)
    checks, model = [], network()
    monkeypatch.setattr(inference, "runs_gpu_kernels", lambda _: checks.append(1) or True)
    train(tmp_path / "checked", model=model, transform=crop, **options)
    assert len(checks) == 2  # a training batch, and one of validation
    assert_same_weights(tmp_path / "plain", tmp_path / "checked")
    scoring = Scoring(batch_size=2, transform=crop)
    evaluate(model, options["val_root"], scoring=scoring)
    list(predict_files(model, options["val_root"], scoring=scoring))
    assert len(checks) == 4


def test_under_torchrun_it_trains_resumes_and_scores(options, tmp_path):
    with started(
        *TORCHRUN, "-m", "tests.s2fnet.own_module", options["train_root"], tmp_path
    ) as job:
        errors = job.communicate(timeout=180)[1]
    assert job.returncode == 0, errors
    for name in ("own", "sync"):
        assert_same_weights(tmp_path / name, tmp_path / f"{name}_whole")
    assert (tmp_path / "shared.csv").read_bytes() == (tmp_path / "alone.csv").read_bytes()
