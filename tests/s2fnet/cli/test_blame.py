"""A file, or the user, is blamed only for a fault of their own."""

import errno
import io
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from s2f_kernels.nn import Smash
from s2f_kernels.pixels import from_pillow
from s2fnet import Scoring, load, predict_files, read_image, save
from s2fnet.cli import app
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.images import augmentation as strong
from s2fnet.data.images import degrade
from s2fnet.data.loading.loader import Batches
from tests.s2fnet.pictures import (
    Recorder,
    lively_model,
    noise,
    photograph,
    png,
    write_image,
    write_set,
)


@pytest.fixture
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(lively_model(16), "w.safetensors")
    write_set(Path("data"))


def invoke(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


PREDICT = "predict data --weights w.safetensors --num-workers"
TRAIN = "train --train-root data --image-size 16 --epochs 1 --num-workers 0"


@pytest.mark.usefixtures("_workplace")
@pytest.mark.parametrize("kind", [ValueError, OSError, ZeroDivisionError])
@pytest.mark.parametrize(
    ("place", "line"),
    [
        ("s2f_kernels.nn.smash", f"{PREDICT} 0"),
        ("s2f_kernels.nn.smash", f"{PREDICT} 1"),
        ("s2f_kernels.nn.smash", "explain data/0_real/00.png --weights w.safetensors"),
        ("s2f_kernels.nn.smash", TRAIN),
        ("s2fnet.data.images.decoding.rgb_tensor", f"{PREDICT} 0"),
        ("s2fnet.checkpoints.formats.build", f"{PREDICT} 0"),
        ("s2fnet.training.unreadable._loss", TRAIN),
        ("PIL.Image.Image.save", "eval --data-root data --degrade webp --num-workers 0"),
    ],
)
def test_an_internal_error_ends_a_command_as_it_is(place, line, kind):
    with mock.patch(place, side_effect=kind("a bug")), pytest.raises(kind) as raised:
        invoke(line)
    assert (raised.type, str(raised.value)) == (kind, "a bug")


@pytest.mark.usefixtures("_workplace")
def test_a_worker_that_finds_the_memory_full_ends_the_command_with_a_line():
    with mock.patch("os.pwritev", side_effect=OSError(errno.ENOMEM, "Cannot allocate memory")):
        result = invoke(f"{PREDICT} 1")
    assert (result.exit_code, result.stderr) == (1, "error: [Errno 12] Cannot allocate memory\n")


@pytest.mark.usefixtures("_workplace")
def test_a_folder_of_two_classes_is_a_usage_error():
    write_set(Path("data/0_real"))
    result = invoke("eval --data-root data --weights w.safetensors")
    assert result.exit_code == 2
    assert "cannot tell whether this is fake" in result.stderr


@pytest.mark.usefixtures("_workplace")
@pytest.mark.parametrize("flags", ["--batch-size 1", "--batch-size 7 --no-fused"])
def test_views_that_shrink_to_a_pixel_train_on_a_batch_of_one(flags):
    assert invoke(f"{TRAIN} --image-size 8 {flags}").exit_code == 0


def test_refusals_that_a_command_can_meet_are_input_errors(pytestconfig):
    """A plain ValueError ends in a traceback, which suits only a wrong call from Python."""
    package = pytestconfig.rootpath / "s2fnet"
    files = (f for f in package.rglob("*.py") if "ValueError(" in f.read_text("utf-8"))
    assert {str(file.relative_to(package).with_suffix("")) for file in files} <= {
        *("data/loading/batch", "data/loading/in_memory", "scoring/scorer", "training/feed"),
        *("models/detector", "models/eval_mode", "models/inference"),
    }


def test_an_internal_error_is_not_put_on_an_image_in_memory():
    model = lively_model(16)
    with (
        mock.patch("s2f_kernels.nn.smash", side_effect=ValueError("a bug")),
        pytest.raises(ValueError, match=r"^a bug$"),
    ):
        model.predict(noise())


@pytest.mark.usefixtures("_workplace")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain tiny.png", "tiny.png: the image is 3×40"),
        ("plot patches --input tiny.png", "tiny.png: the image is 3×40"),
        (
            "train --train-root data --image-size 838 --patch-power 0",
            "at most 837 wide",
        ),
    ],
)
def test_what_the_kernels_would_refuse_is_a_usage_error(line, message):
    write_image(Path("tiny.png"), size=(3, 40))
    result = invoke(line)
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_kernels_take_the_largest_patch_that_the_flags_allow():
    image = torch.zeros(3, 838, 838, dtype=torch.uint8)
    assert Smash(837, 1, 2)(image).shape == (2, 3, 837, 837)
    with pytest.raises(ValueError, match="too large"):
        Smash(838, 1, 2)(image)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_value_error_in_a_user_s_transform_skips_the_file(tmp_path, workers):
    def picky(pixels):
        if pixels.shape[1] == 50:
            raise ValueError("too tall")
        return Smash(2)(pixels)

    odd, monitor = write_image(write_set(tmp_path) / "odd.png", size=(50, 40)), Recorder()
    scoring = Scoring(transform=picky, num_workers=workers)
    found = list(predict_files(lively_model(16), tmp_path, scoring=scoring, monitor=monitor))
    assert (len(found), monitor.skipped) == (8, [(str(odd), "too tall")])


@given(
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.sampled_from([None, "jpeg", "webp", "blur"]),
)
@example((1, 1), "webp")
@example((1, 70_000), "jpeg")
@example((32, 70_000), "jpeg")
@example((17_000, 32), "webp")
def test_a_sound_image_is_skipped_only_if_no_patch_fits(tmp_path, size, degradation):
    path, monitor = write_image(tmp_path / "a.bmp", size=size), Recorder()
    scoring = Scoring(degrade=degradation)
    found = list(predict_files(load(), path, scoring=scoring, monitor=monitor))
    assert len(found) == (min(size) >= 32)
    assert all("smaller than a 32×32 patch" in cause for _, cause in monitor.skipped)


@pytest.mark.parametrize(
    ("webp", "views"), [(1, Smash(64)), (0, Smash(64, count=700))], ids=["WebP", "JPEG"]
)
def test_strong_augmentation_takes_more_tiles_than_a_format(tmp_path, monkeypatch, webp, views):
    monkeypatch.setattr(strong, "_COMPRESSED", 1)
    monkeypatch.setattr(strong, "_WEBP", webp)
    Image.new("RGB", (200, 150), (200, 30, 90)).save(tmp_path / "a.png")
    batches = Batches(find_images(tmp_path), [0], 1, [strong.StrongViews(views)], (1,))
    (batch,) = batches.load(0)
    assert (batch.skipped, batch.data.shape) == ([], (1, 2, 3, 512, 512))
    assert (batch.data.movedim(2, -1) - torch.tensor([200, 30, 90])).abs().max() < 8


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([16, 48]))
def test_the_parts_of_a_large_image_keep_the_grid_of_blocks(width, height, unit):
    """Without subsampling, a JPEG's blocks know nothing of each other."""
    image = photograph().crop((0, 0, width, height))
    image.save(file := io.BytesIO(), "JPEG", subsampling="4:4:4")
    with mock.patch.dict(degrade._LONGEST_SIDE, JPEG=100):
        parts = degrade.compressed(image, "JPEG", unit, subsampling="4:4:4")
    np.testing.assert_array_equal(parts, Image.open(file))


def test_an_image_with_too_many_blocks_for_webp_goes_through_in_parts(monkeypatch):
    def save(image, *arguments, real=Image.Image.save, **options):
        if image.width * image.height > 100_000:
            raise ValueError("encoding error 6")
        real(image, *arguments, **options)

    pixels = from_pillow(photograph())
    monkeypatch.setattr(degrade, "_SURE_PIXELS", 100_000)
    monkeypatch.setattr(Image.Image, "save", save)
    assert (degrade.webp(pixels, 95).float() - pixels).abs().mean() < 3


def test_a_pillow_that_copies_our_memory_raises(monkeypatch):
    data = png()
    monkeypatch.setattr(Image, "fromarray", lambda array, real=Image.fromarray: real(array.copy()))
    with pytest.raises(RuntimeError, match="does not copy pixels"):
        read_image(data)
