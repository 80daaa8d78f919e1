"""The checks for lost evidence."""

import multiprocessing
import os
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from bench import evidence as copies
from s2f_kernels.pixels import from_pillow
from s2fnet.verdicts.calibration import CheckName
from s2fnet.verdicts.checks import CHECKS, first_failed
from s2fnet.verdicts.judge import REASONS
from tests.s2fnet.pictures import noise, photograph

EXPECTED = {
    "grey": ["grey, JPEG 85", "grey, WebP 80", "sepia, JPEG 85"],
    "compressed": [
        *("JPEG 60", "JPEG 50", "JPEG 10", "JPEG 50, cropped", "JPEG 50, JPEG 90"),
        *("WebP 50", "WebP 20", "WebP 50, cropped"),
    ],
    "border": [
        *("white border of 3%", "grey border of 25%", "black bars of 12%"),
        "border of 5%, JPEG 75",
    ],
    "graphics": [
        *("phone screenshot", "browser screenshot", "browser screenshot, JPEG 80"),
        "a caption's bar, JPEG 85",
    ],
    "small": ["thumbnail of 150"],
    "enlarged": ["thumbnail, 4 times enlarged", "the same, JPEG 85"],
}
both_photographs = pytest.mark.parametrize("name", ["china", "flower"])


def failed_check(image, patch=32):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    return first_failed(from_pillow(image), patch)


def test_every_check_has_a_name_and_a_reason():
    assert tuple(CHECKS) == get_args(CheckName) == tuple(REASONS)[:-1]


@both_photographs
def test_ordinary_copies_pass(name):
    found = {kind: failed_check(copy(photograph(name))) for kind, copy in copies.ORDINARY.items()}
    assert found == dict.fromkeys(copies.ORDINARY)


@both_photographs
@pytest.mark.parametrize("check", EXPECTED)
def test_a_spoiled_copy_fails_its_own_check(name, check):
    found = {kind: failed_check(copies.SPOILED[kind](photograph(name))) for kind in EXPECTED[check]}
    assert found == dict.fromkeys(EXPECTED[check], check)


@pytest.mark.parametrize("quality", [75, 100])
def test_a_clear_sky_is_neither_a_border_nor_graphics(quality):
    pixels = np.array(photograph())
    shading = np.linspace([70, 130, 220], [150, 190, 240], 200)[:, None]
    skyline = np.arange(200)[:, None] < 175 + 25 * np.sin(np.arange(480) / 40)
    pixels[:200] = np.where(skyline[..., None], shading, pixels[:200])
    assert failed_check(copies.saved(Image.fromarray(pixels), "JPEG", quality)) is None


def test_heavy_jpeg_ends_at_quality_65():
    found = [failed_check(copies.saved(photograph(), "JPEG", quality)) for quality in (65, 70)]
    assert found == ["compressed", None]


def test_a_thin_frame_does_no_harm():
    assert failed_check(ImageOps.expand(photograph(), 2, "black")) is None


@given(
    st.lists(st.integers(30, 90), min_size=4, max_size=4),
    st.integers(1, 15),
    st.binary(min_size=3, max_size=3),
)
def test_a_border_of_any_colour_on_any_sides_is_found(widths, sides, colour):
    margins = tuple(2 * width * (sides >> side & 1) for side, width in enumerate(widths))
    assert failed_check(ImageOps.expand(photograph("flower"), margins, tuple(colour))) == "border"


@given(
    st.integers(0, 15),
    st.integers(0, 15),
    st.integers(5, 65),
    st.sampled_from([None, *Image.Transpose]),
)
def test_heavy_jpeg_shows_through_any_crop_and_turn(left, top, quality, turn):
    image = ImageOps.crop(copies.saved(photograph(), "JPEG", quality), (left, top, 0, 0))
    turned = image if turn is None else image.transpose(turn)
    assert first_failed(from_pillow(turned), 32, ["compressed"])


@given(st.binary(min_size=3, max_size=3), st.integers(0, 4), st.integers(1, 300))
def test_one_colour_with_a_little_noise_is_blank(colour, amplitude, side):
    grain = noise(side, side, 64).astype(int) % (2 * amplitude + 1) - amplitude
    assert failed_check((grain + list(colour)).clip(0, 255).astype(np.uint8)) == "blank"


@pytest.mark.parametrize("across", [0, 1])
@pytest.mark.parametrize("down", [0, 1])
def test_fine_stripes_are_not_blank(across, down):
    pattern = (down * np.arange(256)[:, None] + across * np.arange(256)) % 2 * 255
    assert (failed_check(pattern.astype(np.uint8)) == "blank") == (not across and not down)


def test_too_small_follows_the_patch():
    assert [failed_check(noise(0, 200, 300), patch) for patch in (32, 100, 101)] == [
        None,
        None,
        "small",
    ]
    assert [failed_check(noise(0, side, 192)) for side in (191, 192)] == ["small", None]
    assert failed_check(noise(0, 60, 2000)) == "small"


@pytest.mark.filterwarnings("error")
@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([1, 2, 256]))
def test_each_check_takes_any_size_and_strides(height, width, levels):
    pixels = torch.from_numpy((noise(0, height, width) % np.int16(levels)).astype(np.uint8))
    interleaved = pixels.permute(2, 0, 1)
    for check in CHECKS:
        found = {first_failed(form, 8, [check]) for form in (interleaved, interleaved.contiguous())}
        assert found in ({None}, {check})


def test_the_checks_start_no_threads():
    """NumPy's would spin beside the model's. A forked child has none until they are needed."""
    pixels = from_pillow(photograph())

    def threads():
        return {*Path("/proc/self/task").iterdir()}

    def check():
        before = threads()  # a library that another test loaded may start its own after a fork
        failed_check = first_failed(pixels, 32)
        os._exit((failed_check is not None) + 2 * (threads() != before))

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start(), child.join()
    assert child.exitcode == 0
