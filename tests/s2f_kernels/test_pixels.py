"""Depths, signs, photometric conventions and transparency: the picture, or a refusal."""

import io
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from s2f_kernels.pixels import from_pillow
from s2fnet import Scoring, predict_files, read_image
from tests.s2fnet.pictures import Recorder, lively_model, noise, png

COLOUR = noise(height=8, width=8)
GREY = COLOUR[..., :1]
PHOTOMETRIC, MAX_SAMPLE, SIGNED_MAX_SAMPLE = 262, 281, 341


def tiff(samples, tags=(), deflated=False):
    """Of [H,W,C] samples in one strip, in their byte order. A tag of None is left out."""
    order, (height, width, bands) = samples.dtype.str[0].replace("|", "<"), samples.shape
    data = zlib.compress(samples.tobytes()) if deflated else samples.tobytes()
    entries = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if deflated else 1}
    entries |= {PHOTOMETRIC: 1 + (bands > 1), 273: 8, 277: bands, 279: len(data)}
    entries |= {339: 1 + (samples.dtype.kind == "i"), **dict(tags)}
    fields = [
        struct.pack(f"{order}HHIH2x", t, 3, 1, v)
        for t, v in sorted(entries.items())
        if v is not None
    ]
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return head + data + struct.pack(f"{order}H", len(fields)) + b"".join(fields) + bytes(4)


def deep_png(samples, clear=None):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, bands = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    key = b"" if clear is None else chunk(b"tRNS", clear.astype(">u2").tobytes())
    body = chunk(b"IHDR", header) + key + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


def saved(image, file_format="PNG", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def assert_shows(data, picture):
    np.testing.assert_array_equal(
        read_image(data).permute(1, 2, 0), np.broadcast_to(picture, (*picture.shape[:2], 3))
    )


def in_bits(picture, bits, dtype="<u2"):
    return (picture.astype(int) << (bits - 8)).astype(dtype)


ODD_PICTURES = {
    "colour_planar_16_bits.tif": "colour.png",
    "grey_12_bits_declared.tif": "grey.png",
    "half_transparent_over_noise.png": "half_transparent_over_black.png",
}
ODD_REFUSALS = {
    "colour.jxl": "JPEG XL",
    "colour_12_bits_in_16.tif": "declares no depth",
    "grey_8_bits_in_int32.tif": "signed 32-bit",
    "raw_with_thumbnail.dng": "raw file",
}


def test_each_odd_image_gives_its_picture_or_its_cause(test_data, tmp_path):
    folder, monitor = test_data / "odd-images", Recorder()
    for name, plain in ODD_PICTURES.items():
        assert torch.equal(read_image(folder / name), read_image(folder / plain))
    for name in (*ODD_PICTURES, *ODD_REFUSALS):  # under no extension too
        shutil.copyfile(folder / name, tmp_path / name)
        shutil.copyfile(folder / name, tmp_path / name.replace(".", "-"))
    scored = predict_files(
        lively_model(16), tmp_path, scoring=Scoring(num_workers=0), monitor=monitor
    )
    assert (len(list(scored)), len(monitor.skipped)) == (6, 8)
    for name, cause in ODD_REFUSALS.items():
        assert cause in dict(monitor.skipped)[str(tmp_path / name)]


@given(st.sampled_from([GREY, COLOUR]), st.integers(8, 16), st.sampled_from("<>"), st.booleans())
def test_a_declared_depth_is_used(picture, bits, order, deflated):
    samples = in_bits(picture, bits, f"{order}u2")
    assert_shows(tiff(samples, {MAX_SAMPLE: 2**bits - 1}, deflated), picture)


@given(st.sampled_from([GREY, COLOUR]), st.integers(8, 14), st.sampled_from(["tiff", "png", "ppm"]))
def test_an_undeclared_depth_is_not_guessed(picture, bits, kind):
    samples, magic = in_bits(picture, bits, ">u2"), b"P5" if picture is GREY else b"P6"
    writers = {
        "tiff": tiff,
        "png": deep_png,
        "ppm": lambda s: magic + b" 8 8 65535\n" + s.tobytes(),
    }
    with pytest.raises(ValueError, match="declares no depth"):
        read_image(writers[kind](samples))
    assert_shows(writers[kind]((picture.astype(int) * 257).astype(">u2")), picture)


def test_other_conventions_give_the_picture():
    assert_shows(tiff(255 - GREY, {PHOTOMETRIC: 0}), GREY)
    assert_shows(tiff(65535 - in_bits(GREY, 16), {PHOTOMETRIC: 0}), GREY)
    assert_shows(tiff(GREY.astype("<i4"), {SIGNED_MAX_SAMPLE: 255}), GREY)
    assert_shows(deep_png((GREY // 8).astype(int) * 257), GREY // 8)  # dark, and plainly so
    assert_shows(b"P5 8 8 1020\n" + in_bits(GREY, 10, ">u2").tobytes(), GREY)
    assert_shows(saved(Image.fromarray(in_bits(GREY, 16)[..., 0]), "JPEG2000"), GREY)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(GREY.astype("i1")), "signed 8-bit"),
        (tiff(in_bits(GREY, 15, "<i2")), "signed 16-bit"),
        (tiff(GREY.astype("<u4")), "32-bit integers"),
        (tiff(COLOUR.astype("<u4")), "depth, sign or layout"),
        (tiff(in_bits(GREY, 16), {MAX_SAMPLE: 4095}), "exceed the 12 bits"),
        (tiff(GREY, {PHOTOMETRIC: None}), "black or white"),
        (tiff(COLOUR, {254: 1}), "thumbnail"),
        (tiff(COLOUR, {PHOTOMETRIC: 6}), "subsampled"),
        (tiff(noise(channels=4), {PHOTOMETRIC: 5, 332: 2}), "inks"),
        (b"II*\0\x10\0\0\0CR\2\0" + bytes(40), "raw file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scale_that_would_be_a_guess_is_refused(data, cause):
    with pytest.raises(ValueError, match=cause):
        read_image(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP"])
def test_transparency_is_laid_on_white(file_format):
    pixels = noise(channels=4)
    pixels[:9, :, 3], pixels[-9:, :, 3] = 0, 255
    alpha = pixels[..., 3:] / 255
    data = saved(Image.fromarray(pixels), file_format, lossless=True, exact=True)
    assert_shows(data, np.rint(pixels[..., :3] * alpha + 255 * (1 - alpha)))


@pytest.mark.parametrize("picture", [GREY, COLOUR], ids=["grey", "colour"])
def test_a_clear_colour_is_white(picture):
    expected = np.where((picture == picture[0, 0]).all(2, keepdims=True), 255, picture)
    deep, image = picture.astype(int) * 256 + 7, Image.fromarray(picture.squeeze())
    assert_shows(deep_png(deep, clear=deep[0, 0]), expected)
    assert_shows(saved(image, transparency=image.getpixel((0, 0))), expected)
    palette = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    palette.putpalette(np.broadcast_to(expected, (8, 8, 3)).astype(np.uint8).tobytes())
    palette.putpalette([0, 0, 0, *palette.getpalette()[3:]])
    assert_shows(saved(palette, "GIF", transparency=0), expected)


def test_sixteen_bit_grey_with_alpha():
    alpha = np.where(GREY > 99, 65535, 0)
    assert_shows(deep_png(np.dstack([in_bits(GREY, 16), alpha])), np.where(alpha, GREY, 255))


def test_a_pillow_image_follows_the_same_rules():
    with pytest.raises(ValueError, match="32-bit"):
        from_pillow(Image.fromarray(GREY[..., 0].astype(np.int32)))
    assert from_pillow(Image.new("LA", (4, 4), (9, 0))).min() == 255


def test_bytes_files_and_arrays_score_as_the_path_does(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := png())
    (written := io.BytesIO()).write(data)
    (second := io.BytesIO(png(1) + data)).seek(len(png(1)))
    (frozen := noise()).flags.writeable = False
    model = lively_model(16)
    with path.open("rb") as file:
        kinds = data, bytearray(data), memoryview(data), file, written, second, frozen
        for image in (*kinds, noise()[..., ::-1].copy()[..., ::-1], noise()[None]):
            assert model.predict(image).tolist() == model.predict(path).tolist()
        assert model.predict(kinds).tolist() == model.predict([path] * 7).tolist()
        assert file.tell() == 0
    for wrong in (noise() / 255, noise(channels=4), noise()[..., 0], noise().transpose(2, 0, 1)):
        with pytest.raises(ValueError, match=r"images\[0\] must be a uint8 array"):
            model.predict(wrong)
    with pytest.raises(ValueError, match=r"images\[1\]: not an image"):
        model.predict([data, b"<html>"])
    with path.open() as text, pytest.raises(TypeError, match="'rb'"):
        read_image(text)
