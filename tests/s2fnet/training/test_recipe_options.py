"""What `train` can do beyond the paper's recipe."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from s2f_kernels.nn import Smash
from s2fnet import S2FNet, load, read_image, train
from s2fnet.data.datasets.labelled import find_labelled
from s2fnet.data.datasets.splits import TRAINING
from s2fnet.data.images.augmentation import StrongViews
from s2fnet.data.loading import loader
from s2fnet.runtime.devices import seeded
from s2fnet.runtime.monitor import LOG
from s2fnet.training.feed import Feed, balanced_shares, evened
from s2fnet.training.recipe import Recipe
from s2fnet.training.run import Stopped
from s2fnet.training.soap import Soap
from s2fnet.training.trainer import Trainer
from tests.agreement import assert_same_state
from tests.s2fnet.pictures import After, Recorder, write_bad_files, write_set

EVERYTHING = {
    "optimizer": "soap",
    "schedule": "trapezoid",
    "clip": 1.0,
    "average": 50,
    "balance": True,
    "epoch_size": 48,
    "strong_augment": True,
    "decode_once": 64,
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_bad_files(write_set(root, 9, 5) / "1_fake")
    sizes = {"image_size": 16, "patch_power": 0, "channels": 8, "batch_size": 4, "epochs": 2}
    return {"train_root": root, "device": "cpu", "num_workers": 0, "lr": 3e-3, **sizes}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"), **settings, **EVERYTHING)
    return load(folder / "model_latest.safetensors")


@pytest.mark.parametrize("advances", [3, 25, 33])  # while decoding, and in either epoch
def test_a_stopped_run_with_every_option_resumes_exactly(settings, unbroken, tmp_path, advances):
    stop = threading.Event()
    with pytest.raises(Stopped):
        train(tmp_path, stop=stop, monitor=After(advances, stop.set), **settings, **EVERYTHING)
    saved = (load(tmp_path / name) for name in ("training_state.pt", "model_latest.safetensors"))
    assert_same_state(*saved)
    history = train(tmp_path, resume=True, device="cpu", num_workers=advances == 25)
    assert [row["train_images"] + row["train_skipped"] for row in history] == [48, 48]
    assert_same_state(unbroken, load(tmp_path / "model_latest.safetensors"))


def test_a_good_file_is_decoded_once_and_a_bad_one_named_once(settings, tmp_path, monkeypatch):
    decoded, decode = [], loader.decode

    def counting(file, name, make_room):
        result = decode(file, name, make_room)
        decoded.append(name)
        return result

    monkeypatch.setattr(loader, "decode", counting)
    train(tmp_path, monitor=(monitor := Recorder()), decode_once=64, **settings)
    assert len(decoded) == len(set(decoded)) >= 14
    assert len(monitor.skipped) == 4


def test_a_window_that_holds_the_whole_image_changes_no_weight(settings, tmp_path):
    train(tmp_path / "files", **settings)
    train(tmp_path / "kept", decode_once=1000, **settings)
    assert_same_state(*(load(tmp_path / n / "model_latest.safetensors") for n in ("files", "kept")))


def test_a_window_is_a_part_of_its_image_that_starts_on_a_block(tmp_path):
    rows, columns = np.mgrid[:200, :90]
    for name in ("real", "fake"):
        (tmp_path / name).mkdir()
        Image.fromarray(np.uint8(np.dstack([rows, columns, rows]))).save(tmp_path / name / "a.png")
    feed = Feed(find_labelled(tmp_path, TRAINING), Smash(), Recipe("", decode_once=100))
    feed.decode(100, 0, LOG, threading.Event())
    for index in (0, 1):
        top = int((kept := feed.decoded.get(index))[0, 0, 0])
        assert top % 16 == 0
        assert torch.equal(kept, read_image(feed.paths[index])[:, top : top + 100])


def test_averaging_leaves_the_course_of_training_and_shows_the_average():
    torch.manual_seed(0)
    views, labels = torch.randint(256, (4, 2, 3, 8, 8), dtype=torch.uint8), np.array([0, 1, 0, 1])
    plain = Trainer(S2FNet(size=8, channels=8), Recipe("", lr=0.01))
    averaging = Trainer(S2FNet(size=8, channels=8), Recipe("", lr=0.01, average=2))
    averaging.model.load_state_dict(plain.model.state_dict())
    for step in range(1, 31):
        assert plain.step(views, labels, 4) == averaging.step(views, labels, 4)
        weight = plain.model.head.weight.detach().clone()
        if step <= 10:
            expected = weight
        expected = expected.lerp(weight, 1 / min(2, max(step / 10, 1)))
        if step % 7 == 0:
            averaging.settle([views])
            torch.testing.assert_close(averaging.model.head.weight, expected)
            assert torch.equal(expected, weight) == (step < 10)


def test_a_gradient_is_clipped():
    trainer = Trainer(S2FNet(size=8, channels=8), Recipe("", clip=1e-3))
    trainer.step(torch.randint(256, (2, 2, 3, 8, 8), dtype=torch.uint8), np.array([0, 1]), 2)
    norm = torch.cat([p.grad.flatten() for p in trainer.parameters]).norm()
    assert norm.item() == pytest.approx(1e-3, rel=1e-3)


def test_soap_finds_a_faint_difference_between_inputs_where_adam_does_not():
    def final_loss(make):
        torch.manual_seed(0)
        conv = nn.Conv2d(6, 2, 1, bias=False)
        optimizer = make(conv.parameters(), lr=0.1, weight_decay=0)
        for step in range(400):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 400)
            x = 10 * torch.randn(8, 1, 4, 4) + 0.1 * torch.randn(8, 6, 4, 4)
            loss = (conv(x) - 5 * (x[:, :2] - x[:, 2:4])).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    assert final_loss(Soap) < 0.05 * final_loss(torch.optim.Adam)


def test_soap_is_adam_outside_convolutions():
    weights = [nn.Parameter(torch.ones(3, 5)) for _ in range(2)]
    optimizers = Soap(weights[:1], 0.1, 0.5), torch.optim.Adam(weights[1:], 0.1, (0.95, 0.99))
    for gradient in torch.randn(5, 3, 5, generator=torch.Generator().manual_seed(0)):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = gradient
            optimizer.step()
    torch.testing.assert_close(*weights)


@given(st.integers(1, 20), st.integers(1, 400))
def test_the_trapezoid_rises_holds_and_falls_without_reaching_zero(epochs, steps):
    recipe = Recipe("", epochs=epochs, schedule="trapezoid")
    paces = np.array([recipe.pace(step, steps) for step in range(epochs * steps)])
    top = paces.argmax()
    assert paces.min() > 0
    assert paces[top] == 1
    assert (np.diff(paces[: top + 1]) > 0).all()
    assert (np.diff(paces[top:]) <= 0).all()
    assert paces[-1] <= 2.5001 / len(paces)


@given(st.integers(0, 2**31))
def test_no_kind_tells_the_class_once_evened(seed):
    numbers = np.random.RandomState(seed)
    labels = (numbers.rand(3000) < 0.2).astype(np.int8)
    lossy = (numbers.rand(3000) < np.where(labels, 0.2, 0.7)).astype(int)
    size = numbers.binomial(2, np.where(labels, 0.65, 0.4))
    shares = evened(numbers.rand(3000) + 0.1, labels, [lossy, size])
    for kind in (np.zeros_like(size), lossy, size):
        real, fake = (np.bincount(kind, shares * (labels == label)) for label in (0, 1))
        np.testing.assert_allclose(real, fake, atol=0.01)
    assert shares.sum() == pytest.approx(1)


def test_a_kind_that_one_class_lacks_is_still_drawn():
    labels = np.array([0, 0, 0, 1], np.int8)
    np.testing.assert_allclose(evened(np.ones(4), labels, [labels]), [1 / 6] * 3 + [1 / 2])


def test_a_source_counts_as_the_root_of_its_size(tmp_path):
    for folder, count in {"a/real": 16, "b/real": 64, "c/fake": 2}.items():
        (tmp_path / folder).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (8, 8)).save(tmp_path / folder / f"{number}.png")
    shares = balanced_shares(find_labelled(tmp_path, TRAINING))
    np.testing.assert_allclose(np.add.reduceat(shares, [0, 16, 80]), [1 / 6, 1 / 3, 1 / 2])


@given(st.sampled_from([(8, 2), (20, 1), (32, 2)]), st.integers(32, 150), st.integers(32, 150))
def test_strong_views_have_the_plain_shape_and_keep_a_flat_colour(patches, height, width):
    pixels = torch.tensor([200, 90, 30], dtype=torch.uint8).view(3, 1, 1).repeat(1, height, width)
    plain = Smash(*patches, count=9)
    with seeded(height, width):
        views = StrongViews(plain)(pixels)
    torch.testing.assert_close(views, plain(pixels), atol=3, rtol=0)


def test_strong_views_are_often_altered_and_often_not():
    pixels = torch.randint(2, (3, 200, 200), generator=torch.Generator().manual_seed(0)) * 99 + 50
    views = StrongViews(Smash(16, 1, 3))
    with seeded(0):
        untouched = [len(views(pixels.byte()).unique()) == 2 for _ in range(200)]
    assert 0.25 < np.mean(untouched) < 0.45


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "sgd"}, "optimizer must be one of adam, soap"),
        ({"clip": 0.0}, "clip must be positive"),
        ({"epoch_size": 2.5}, "epoch_size must be a positive whole number"),
        ({"decode_once": 8}, "decode_once must be at least the patch, 16"),
        ({"strong_augment": True, "augment": False}, "strong_augment must be off"),
    ],
)
def test_a_wrong_option_is_named(settings, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, **settings | changes)
