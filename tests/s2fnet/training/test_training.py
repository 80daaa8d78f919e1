import os
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import torch

from s2fnet import ModelConfig, PatchCraft, S2FNet, evaluate, load, save, train
from s2fnet.training.folder import RunFolder
from s2fnet.training.recipe import Recipe
from s2fnet.training.run import Stopped
from s2fnet.training.trainer import Trainer
from tests.agreement import assert_same_state
from tests.backends import REAL, on
from tests.s2fnet.pictures import After, Recorder, read_csv, write_bad_files, write_set
from tests.s2fnet.processes import TORCHRUN, started


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_bad_files(write_set(root / "train", 7, 7) / "1_fake")
    write_bad_files(write_set(root / "val", 3, 2, seed=1) / "0_real")
    sizes = {"image_size": 32, "batch_size": 4, "epochs": 2, "lr": 1e-3}
    return {"train_root": root, "val_root": root, "device": "cpu", "num_workers": 0, **sizes}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"), **settings)
    return folder


def assert_same_run(first, second):
    names = sorted(path.name for path in first.glob("model_*"))
    assert names == sorted(path.name for path in second.glob("model_*"))
    for name in names:
        weights = (load(folder / name).state_dict() for folder in (first, second))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    untimed = ([row[:4] + row[5:] for row in read_csv(f / "metrics.csv")] for f in (first, second))
    assert next(untimed) == next(untimed)


def command(settings, folder, *flags, launcher=()):
    """`s2fnet train`, with as many threads as this process."""
    words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    threads = 1 if launcher else torch.get_num_threads()
    program = "-m", "s2fnet", "train", f"--output-dir={folder}"
    return started(*launcher, *program, *words, *flags, threads=threads)


def wait_for_a_step(process, folder):
    """Returns the state of the first checkpoint that is seen after a step."""
    while not (state := RunFolder(folder).read_state()) or not state["epoch"]["steps"]:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return state


def test_a_run_writes_its_models_and_metrics(settings, unbroken):
    names = {path.stem for path in unbroken.glob("*.safetensors")}
    assert names == {"model_epoch_1", "model_epoch_2", "model_latest", "model_best"}
    header, *rows = read_csv(unbroken / "metrics.csv")
    rows = [dict(zip(header, map(float, row), strict=True)) for row in rows]
    counts = ("epoch", "train_images", "train_skipped", "val_images", "val_skipped")
    assert [[row[name] for name in counts] for row in rows] == [[1, 14, 4, 5, 4], [2, 14, 4, 5, 4]]
    best = evaluate(load(unbroken / "model_best.safetensors"), settings["val_root"]).mean
    assert best.ap == pytest.approx(max(row["val_ap"] for row in rows), abs=1e-6)


@on(REAL)
def test_training_from_files_learns(settings, tmp_path, device):
    changes = {
        "epochs": 8,
        "image_size": 64,
        "device": device,
        "num_workers": 2 * (device == "cuda"),
    }
    history = train(tmp_path, monitor=(monitor := Recorder()), **settings | changes)
    assert history[-1]["train_loss"] < 0.7 * history[0]["train_loss"]
    assert history[-1]["val_ap"] == 1
    assert len(monitor.skipped) == 8  # each once, and not once an epoch
    again = evaluate(load(tmp_path / "model_latest.safetensors"), settings["val_root"])
    assert again.mean.ap == 1


@pytest.mark.parametrize("batches", [1, 4, 5, 8])  # within an epoch, at its end, in validation
def test_a_stopped_run_resumes_to_the_same_weights(settings, unbroken, tmp_path, batches):
    stop = threading.Event()
    with pytest.raises(Stopped):
        train(tmp_path, stop=stop, monitor=After(batches, stop.set), **settings)
    train(tmp_path, resume=True, device="cpu", num_workers=batches % 2)
    assert_same_run(unbroken, tmp_path)


@pytest.mark.parametrize("writes", range(1, 9))
def test_a_crash_between_any_two_files_loses_nothing(
    settings, unbroken, tmp_path, monkeypatch, writes
):
    def crash():
        raise KeyboardInterrupt

    countdown = After(writes, crash)
    monkeypatch.setattr(os, "fsync", countdown.advance)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **settings)
    train(tmp_path, resume=True, **settings)
    assert_same_run(unbroken, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_every_process_loses_nothing(settings, tmp_path, number):
    flags = "--epochs=1000", "--num-workers=1", "--checkpoint-seconds=0"
    with command(settings, tmp_path / "run", *flags) as process:
        wait_for_a_step(process, tmp_path / "run")
        with pytest.raises(FileExistsError, match="another run is training"):
            train(tmp_path / "run", resume=True)
        os.killpg(process.pid, number)
        errors = process.communicate(timeout=60)[1]
    assert "Traceback" not in errors
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    epochs = len(RunFolder(tmp_path / "run").read_state()["history"]) + 1
    for name in ("run", "unbroken"):
        train(tmp_path / name, resume=True, **settings | {"epochs": epochs})
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")


def test_torchrun_counts_each_image_once_and_resumes(settings, tmp_path):
    """With a batch of two, a bad file leaves a process with nothing to learn from."""
    settings = settings | {"batch_size": 2}
    with command(
        settings, tmp_path / "run", "--epochs=1000", "--checkpoint-seconds=0", launcher=TORCHRUN
    ) as process:
        wait_for_a_step(process, tmp_path / "run")
        process.terminate()
        assert "Stopped after step" in process.communicate(timeout=60)[1]
    epochs = len(RunFolder(tmp_path / "run").read_state()["history"]) + 1
    for name in ("run", "unbroken"):
        with command(
            settings, tmp_path / name, f"--epochs={epochs}", "--resume", launcher=TORCHRUN
        ) as process:
            errors = process.communicate(timeout=120)[1]
        assert process.returncode == 0, errors
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")
    row = RunFolder(tmp_path / "run").read_state()["history"][-1]
    assert [row[n] for n in ("train_images", "train_skipped", "val_images", "val_skipped")] == [
        14,
        4,
        5,
        4,
    ]
    alone = evaluate(load(tmp_path / "run/model_latest.safetensors"), settings["val_root"]).mean
    assert (row["val_accuracy"], row["val_ap"]) == (alone.accuracy, alone.ap)


def test_a_finished_run_can_be_extended_with_its_data_moved(settings, unbroken, tmp_path):
    train(tmp_path / "run", **settings | {"epochs": 1})
    moved = shutil.copytree(settings["train_root"], tmp_path / "moved", symlinks=True)
    train(tmp_path / "run", resume=True, epochs=2, train_root=moved, device="cpu", variant="paper")
    assert_same_run(unbroken, tmp_path / "run")
    (moved / "train/0_real/00.png").unlink()
    with pytest.raises(ValueError, match="train_root does not hold the images"):
        train(tmp_path / "run", resume=True, epochs=3)


def test_another_run_is_never_overwritten(settings, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(FileExistsError, match="--resume"):
        train(folder, **settings)
    with pytest.raises(ValueError, match=r"cannot resume with lr 0\.5: the run has 0\.001"):
        train(folder, resume=True, lr=0.5)
    state = folder / "training_state.pt"
    torch.save(torch.load(state) | {"format_version": 4}, state)
    with pytest.raises(ValueError, match="version is 4"):
        train(folder, resume=True)
    state.write_bytes(state.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"training_state\.pt: truncated, damaged"):
        train(folder, resume=True)
    state.unlink()
    with pytest.raises(FileExistsError, match="another run's files"):
        train(folder, resume=True, **settings)
    assert_same_run(unbroken, folder)


@pytest.mark.parametrize(
    ("seconds", "subject", "step"), [(99, "loss is", 3), (0, "weights are", 2)]
)
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(
    settings, unbroken, tmp_path, monkeypatch, seconds, subject, step
):
    def poison():
        monkeypatch.setattr(S2FNet, "mean", (np.nan,) * 3)
        monkeypatch.setattr(S2FNet, "std", (np.nan,) * 3)

    with pytest.raises(FloatingPointError, match=f"{subject} not finite by step {step} of epoch 1"):
        train(tmp_path, monitor=After(2, poison), checkpoint_seconds=seconds, **settings)
    monkeypatch.undo()
    train(tmp_path, resume=True, device="cpu", num_workers=0)
    assert_same_run(unbroken, tmp_path)


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_the_highest_rates_end_in_a_loss_that_is_not_finite(settings, tmp_path, optimizer):
    rates = {"lr": 1e18, "weight_decay": 1e18, "clip": 1e300}
    with pytest.raises(FloatingPointError, match="try a lower --lr"):
        train(tmp_path, optimizer=optimizer, **settings | rates)


@pytest.mark.parametrize(
    "changes",
    [
        {"variant": "release", "groups": 4, "lfa": "low", "channels": 12, "precision": "bf16"},
        {"patch_power": 1, "region_quantile": 0.25, "precision": "fp16", "weight_decay": 0.1},
    ],
)
def test_ablations_reach_the_checkpoint(settings, tmp_path, changes):
    train(tmp_path, **settings | changes | {"epochs": 1})
    expected = ModelConfig(size=32, grid=2, count=16)
    if "lfa" in changes:
        expected = ModelConfig(variant="release", groups=4, lfa="low", channels=12, size=32)
    latest, state = (load(tmp_path / n) for n in ("model_latest.safetensors", "training_state.pt"))
    assert latest.config == state.config == expected
    assert_same_state(state, latest)


def test_pretrained_weights_set_the_model_and_are_needed_only_once(settings, tmp_path):
    save(start := PatchCraft(32), path := tmp_path / "start.pth")
    settings = settings | {"pretrained": path, "val_root": None, "epochs": 1, "lr": 1e-6}
    with pytest.raises(ValueError, match="variant must be left out"):
        train(tmp_path / "run", variant="paper", **settings)
    train(tmp_path / "run", **settings)
    path.unlink()
    assert len(train(tmp_path / "run", resume=True, epochs=2, num_workers=0)) == 2
    tuned = load(tmp_path / "run/model_latest.safetensors")
    assert 0 < (tuned.head.weight - start.head.weight).abs().max() < 1e-4


def test_data_that_cannot_teach_is_refused(settings, tmp_path):
    with pytest.raises(ValueError, match="no fake images"):
        train(tmp_path / "a", **settings | {"train_root": write_set(tmp_path / "reals", 2, 0)})
    for name in ("0_real", "1_fake"):
        write_bad_files(tmp_path / "bad" / name)
    with pytest.raises(ValueError, match="none of the images can be used"):
        train(tmp_path / "b", **settings | {"train_root": tmp_path / "bad"})


@pytest.mark.parametrize("bias", [0, 30, -30])
def test_a_step_is_adam_on_the_mean_cross_entropy(bias):
    ours, plain = S2FNet(size=32), S2FNet(size=32)
    ours.head.bias.data.fill_(bias)
    plain.load_state_dict(ours.state_dict())
    views, labels = torch.randint(256, (3, 2, 3, 32, 32), dtype=torch.uint8), np.array([0, 1, 1])
    loss = Trainer(ours, Recipe("")).step(views, labels, 3)
    expected = torch.nn.BCEWithLogitsLoss()(plain(views)[:, 0], torch.tensor(labels).float())
    expected.backward()
    torch.optim.Adam(plain.parameters(), 1e-4).step()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(ours.head.weight.grad, plain.head.weight.grad)
    torch.testing.assert_close(ours.head.weight, plain.head.weight, rtol=0, atol=1e-7)
