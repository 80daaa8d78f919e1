"""What a run makes of its data: splits, leaks, lost files, and BatchNorm's statistics."""

import os
import shutil
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from s2fnet import S2FNet, Stopped, load, train
from s2fnet.checkpoints.migrations import find_as_first_release
from s2fnet.data.datasets.bias import size_bias
from s2fnet.training.medians import set_median_statistics
from tests.s2fnet.pictures import After, Recorder, noise, write_image, write_set

SMALL = {"image_size": 16, "batch_size": 4, "epochs": 1, "device": "cpu", "num_workers": 0}


def run(folder, root, **changes):
    history = train(folder, **SMALL | {"train_root": root} | changes, monitor=(said := Recorder()))
    return history[-1], said


def saved(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_part_of_a_run_reads_its_split_and_says_so(tmp_path):
    root = write_set(tmp_path / "data/Train", 3, 3).parent
    write_set(root / "TEST", 2, 2, seed=1)
    row, said = run(tmp_path / "a", root, val_root=root)
    assert (row["train_images"], row["val_images"]) == (6, 4)
    assert [note.split(", ")[1][:10] for note in said.notes[:2]] == ["split trai", "split test"]
    assert ["validation reads test" in warning for warning in said.warnings] == [True]
    write_set(root / "valid", 1, 1, seed=2)
    row, said = run(tmp_path / "b", root, val_root=root)
    assert (row["val_images"], said.warnings) == (2, [])


def test_a_run_of_the_first_release_keeps_its_old_files(tmp_path):
    root = write_set(tmp_path / "data/train", 3, 3).parent
    write_set(root / "test", 2, 2, seed=1)
    run(tmp_path / "run", root)
    state = torch.load(path := tmp_path / "run/training_state.pt")
    del state["reading"], state["layers"]
    torch.save(state | {"data": [find_as_first_release(str(root), "train")[1], None]}, path)
    write_image(root / "train/real/new.png")
    (root / "train/0_real/new.jxl").touch()
    for epochs in (2, 3):
        row, said = run(tmp_path / "run", root, resume=True, epochs=epochs)
        assert (row["train_images"], row["train_skipped"]) == (10, 0)
        assert "They include 4 test or validation image(s)" in said.warnings[0]


@pytest.mark.parametrize("place", [os.symlink, os.link, shutil.copy])
def test_training_files_in_validation_are_pointed_out(tmp_path, place):
    write_set(tmp_path / "a", 5, 5)
    name = "04.png" if place is shutil.copy else "other.png"
    place(tmp_path / "a/1_fake/04.png", write_set(tmp_path / "b", 2, 2, seed=1) / "1_fake" / name)
    (warning,) = run(tmp_path / "run", tmp_path / "a", val_root=tmp_path / "b")[1].warnings
    assert warning.startswith("1 of 5 validation images are training images too")


@pytest.mark.parametrize(
    ("fake", "word"), [({"file_format": "JPEG"}, "file format"), ({"size": (48, 40)}, "size")]
)
def test_a_label_that_shows_without_the_pixels_is_pointed_out(tmp_path, fake, word):
    for number in range(4):
        write_image(write_set(tmp_path / "in", 4, 0) / f"1_fake/{number}.png", number, **fake)
    (warning,) = run(tmp_path / "run", tmp_path / "in")[1].warnings
    assert f"the classes differ in {word}" in warning


def test_sizes_that_all_differ_are_judged_by_their_area():
    first, second = np.random.RandomState(0).randint(200, 900, (2, 60, 2))
    assert size_bias([*map(tuple, first)], [*map(tuple, second)]) is None
    assert "differ in size" in size_bias([*map(tuple, first)], [*map(tuple, second + 500)])


@pytest.mark.parametrize("content", [b"", b"<html>"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_class_without_a_usable_file_ends_the_run(tmp_path, content, split):
    for seed, name in enumerate(("train", "val")):
        root = write_set(tmp_path / "in" / name, seed=seed).parent
    for path in root.glob(f"{split}/1_fake/*"):
        path.write_bytes(content)
    with pytest.raises(ValueError, match=r"none of the fake images can be used, for example .*png"):
        run(tmp_path / "run", root, val_root=root, epochs=5)
    assert not list(tmp_path.glob("run/model_[eb]*" if content else "run/model_*"))


@pytest.mark.parametrize("lost", ["*/0*.png", "1_fake/*"])
def test_files_that_vanish_end_the_run_and_cost_no_checkpoint(tmp_path, lost):
    root, folder, before = write_set(tmp_path / "in", 12, 12), tmp_path / "run", {}
    run(tmp_path / "whole", root, epochs=3)

    def vanish():
        before.update(saved(folder))
        del before[".lock"]  # it goes when the run ends
        shutil.copytree(root, tmp_path / "copy")
        for path in list(root.glob(lost)):
            path.unlink()

    with pytest.raises(ValueError, match=r"images can(not)? be used.*No such file"):
        train(folder, train_root=root, **SMALL | {"epochs": 3}, monitor=After(8, vanish))
    assert saved(folder) == before
    run(folder, tmp_path / "copy", resume=True, epochs=3)
    last = "model_latest.safetensors"
    torch.testing.assert_close(*(load(f / last).state_dict() for f in (folder, tmp_path / "whole")))


def test_one_odd_batch_does_not_move_the_statistics():
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=None), nn.BatchNorm1d(2).eval())
    batches = [scale * torch.tensor([[0.0, 1], [2, 1]]) for scale in (1, 2, 3, 4, 1000)]
    set_median_statistics(model, batches, model)
    assert (model[0].running_mean.tolist(), model[0].running_var.tolist()) == ([3, 3], [18, 0])
    assert (model[0].momentum, model[0].num_batches_tracked) == (None, 0)
    assert model[1].running_var.tolist() == [1, 1]


def test_every_saved_model_has_the_statistics_of_usual_images(tmp_path):
    """Faint texture, and one image of loud noise."""
    for number in range(48):
        pixels = noise(number, 32, 32) if number == 0 else 120 + noise(number, 32, 32) % 3
        (folder := tmp_path / "in" / ("real", "fake")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(folder / f"{number}.png")
    stop, options = threading.Event(), SMALL | {"image_size": 32, "batch_size": 8, "epochs": 2}
    with pytest.raises(Stopped):
        train(
            tmp_path, train_root=tmp_path / "in", **options, stop=stop, monitor=After(9, stop.set)
        )
    pixels = torch.from_numpy(120 + noise(99, 32 * 16, 32) % 3).permute(2, 0, 1)
    views = torch.stack([*map(S2FNet(size=32).transform(1), pixels.split(32, 1))])
    for name in ("model_epoch_1.safetensors", "model_latest.safetensors", "training_state.pt"):
        model = load(tmp_path / name)
        norm = model.rich_stem[1]
        kept, norm.momentum = norm.running_var.clone(), 1.0
        model.train()(views)
        torch.testing.assert_close(kept, norm.running_var, rtol=0.3, atol=0)


def test_tensorboard_gets_the_curves(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    root = write_set(tmp_path / "in")
    rows = [
        run(tmp_path / "run", root, val_root=root, tensorboard=True, resume=True, epochs=epochs)[0]
        for epochs in (1, 2)
    ]
    logged = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [point.step for point in logged.Scalars("step_loss")] == [1, 2, 3, 4]
    for name in ("train_loss", "val_ap"):
        values = [point.value for point in logged.Scalars(name)]
        assert values == pytest.approx([row[name] for row in rows])
