import importlib
import io
import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from s2f_kernels.pixels import from_pillow
from s2fnet import read_image
from s2fnet.data.images.decoding import ImageError, decode, is_image
from s2fnet.data.images.degrade import jpeg
from tests.s2fnet.pictures import noise, write_image

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
RAMP = np.stack([*np.mgrid[40:200:4, 30:222:4], np.full((40, 48), 90)], 2).astype(np.uint8)


def hwc(pixels):
    assert pixels.dtype == torch.uint8
    return pixels.permute(1, 2, 0).numpy()


def encoded(pixels, file_format, **options):
    if file_format == "HEIF":
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.fromarray(pixels).save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of_zeros(width, height, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    data = chunk(b"IDAT", zlib.compress(bytes((1 + width // 8) * rows), 1))
    return b"\x89PNG\r\n\x1a\n" + header + data + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("file_format", "options"),
    [
        *((name, {}) for name in FORMATS),
        ("JPEG", {"progressive": True}),
        *(
            (name, {"save_all": True, "append_images": [Image.new("RGB", (48, 40))]})
            for name in ("MPO", "GIF", "TIFF", "WEBP")
        ),
    ],
)
def test_the_first_frame_of_each_format_is_read_whatever_its_name(tmp_path, file_format, options):
    (path := tmp_path / "picture.PNG").write_bytes(encoded(RAMP, file_format, **options))
    pixels, found = decode(io.BytesIO(path.read_bytes()), path.name)
    assert found == {"MPO": "JPEG"}.get(file_format, file_format)
    limit = 0 if file_format in ("PNG", "TIFF", "BMP") else 4
    assert np.abs(hwc(pixels).astype(int) - RAMP).mean() <= limit


@given(
    st.sampled_from(["1", "L", "LA", "P", "RGB", "RGBA", "RGBX", "CMYK", "YCbCr"]),
    st.integers(1, 70),
    st.integers(1, 70),
)
def test_every_mode_gives_pillows_rgb(mode, height, width):
    image = Image.fromarray(noise(0, height, width)).convert(mode)
    np.testing.assert_array_equal(hwc(from_pillow(image)), image.convert("RGB"))


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.fromarray(RAMP).convert("CMYK").save(tmp_path / "a.jpg", quality=95)
    assert np.abs(hwc(read_image(tmp_path / "a.jpg")).astype(int) - RAMP).mean() < 2


@pytest.mark.parametrize(("suffix", "dtype"), [("png", "<u2"), ("tif", ">u2"), ("pgm", "<u2")])
def test_sixteen_bit_grey_is_scaled(tmp_path, suffix, dtype):
    grey = noise(channels=1)
    Image.fromarray((grey[..., 0].astype(int) * 257).astype(dtype)).save(
        path := tmp_path / f"a.{suffix}"
    )
    np.testing.assert_array_equal(hwc(read_image(path)), grey.repeat(3, 2))


def test_orientation_profile_and_long_text_change_nothing(tmp_path):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    text.add_text("workflow", "node " * 1_000_000, zip=True)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    for file_format in ("PNG", "JPEG", "WEBP"):
        data = encoded(RAMP, file_format, exif=exif, pnginfo=text, icc_profile=profile)
        (path := tmp_path / "a").write_bytes(data)
        plain = Image.open(io.BytesIO(encoded(RAMP, file_format)))
        np.testing.assert_array_equal(hwc(read_image(path)), plain)


def test_long_text_after_the_pixels_is_read_too(tmp_path):
    data, text = encoded(RAMP, "PNG"), chunk(b"zTXt", b"flow\0\0" + zlib.compress(b"n" * 2**22))
    (path := tmp_path / "a.png").write_bytes(data[:-12] + text + data[-12:])
    np.testing.assert_array_equal(hwc(read_image(path)), RAMP)
    with pytest.raises(ValueError, match="too large"):  # for everybody else, as before
        Image.open(path).load()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file_format", FORMATS)
def test_pillows_limit_on_pixels_is_raised_for_us_alone(tmp_path, monkeypatch, file_format):
    (path := tmp_path / "a").write_bytes(encoded(RAMP, file_format))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda _: jpeg(read_image(path), 95), range(12)))
    assert {image.shape for image in images} == {(3, 40, 48)}
    assert is_image(str(path))
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.filterwarnings("error")
def test_a_photo_of_200_megapixels_is_read(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png_of_zeros(16320, 12240, rows=12240))
    assert read_image(path).shape == (3, 12240, 16320)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16008, 80000])
def test_more_than_256_megapixels_are_refused_from_the_header(tmp_path, side):
    (path := tmp_path / "a.png").write_bytes(png_of_zeros(side, side, rows=1))
    with pytest.raises(ImageError, match=r"a\.png: larger than the limit of 256 MP"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("file_format", FORMATS)
def test_a_truncated_file_never_gives_pixels(tmp_path, file_format):
    data = encoded(noise(), file_format)
    for length in range(0, len(data) * 9 // 10, len(data) // 23):
        (path := tmp_path / "cut.img").write_bytes(data[:length])
        with pytest.raises(ImageError, match=r"cut\.img: "):
            read_image(path)


def test_what_is_no_picture_is_named_with_its_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    Image.new("F", (40, 40), 0.5).save(tmp_path / "depth.tif")
    causes = {
        "pipe.png": "not a regular",
        "page.jpg": "not an image",
        "depth.tif": "floating-point",
    }
    for name, cause in causes.items():
        with pytest.raises(ImageError, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="missing"):
        read_image(tmp_path / "missing.png")


def test_an_unknown_extension_is_judged_by_the_header(tmp_path):
    (tmp_path / "labels.txt").write_text("BMW, 1\nP1 is a name\n")
    os.mkfifo(tmp_path / "pipe")
    assert is_image(str(write_image(tmp_path / "download.tmp", file_format="JPEG")))
    assert not is_image(str(tmp_path / "labels.txt"))
    assert not is_image(str(tmp_path / "pipe"))


def test_heic_is_read_in_a_fresh_process(tmp_path):
    (path := tmp_path / "photo.heic").write_bytes(encoded(RAMP, "HEIF"))
    program = "import s2fnet, sys; print(*s2fnet.read_image(sys.argv[1]).shape)"
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "3 40 48\n"
