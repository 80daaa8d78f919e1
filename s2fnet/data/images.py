"""Image files to pixels, as they are stored: no resizing, no rotation, no colour management."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from PIL import Image, PngImagePlugin, UnidentifiedImageError
from torch import Tensor

from s2f_kernels.pixels import from_pillow

MAX_PIXELS = 256_000_000

# Pillow knows more, but some of those start other programs, and some match almost any file.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM")
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".jp2", ".ppm", ".pgm"),
)

_RAISING_LIMITS = threading.RLock()
# A child must inherit neither another thread's hold on the lock nor its raised limits.
os.register_at_fork(
    before=_RAISING_LIMITS.acquire,
    after_in_parent=_RAISING_LIMITS.release,
    after_in_child=_RAISING_LIMITS.release,
)


class ImageError(ValueError):
    """A file that holds no usable image."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


def read_image(path: str | os.PathLike[str]) -> Tensor:
    """uint8 [3,H,W] of a file's first frame. Its content decides the format, not its name.

    Raises OSError if the file cannot be opened, and ImageError if it cannot be decoded.
    """
    return decode(os.fspath(path))[0]


@contextmanager
def _raised_limits() -> Iterator[None]:
    """Pillow's limits refuse a 200 MP photo and a generator's workflow text, and are global."""
    with _RAISING_LIMITS:
        pixels, text = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS = pixels and max(pixels, 2 * MAX_PIXELS)  # AVIF gets half of it
        PngImagePlugin.MAX_TEXT_CHUNK = max(text, PngImagePlugin.MAX_TEXT_MEMORY)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = pixels, text


def _open(file: str | BinaryIO) -> Image.Image:
    """Reads the header alone."""
    with suppress(UnidentifiedImageError), _raised_limits():
        return Image.open(file, formats=FORMATS)
    # Loaded at first need, so that `make gpu-report` runs in an environment without it.
    import pillow_heif

    pillow_heif.register_heif_opener()
    with _raised_limits():
        return Image.open(file, formats=["HEIF"])


def decoded_image(file: BinaryIO) -> Image.Image:
    """Decodes outside the lock, unless Pillow's decoder looks at a limit again."""
    with _RAISING_LIMITS:
        image, usual_limit = _open(file), Image.MAX_IMAGE_PIXELS or MAX_PIXELS
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.format != "TIFF" or image.width * image.height <= usual_limit:  # or it would warn
        try:
            image.load()
            return image
        except Exception:  # perhaps a large AVIF, or a PNG with long text after its pixels
            image = _open(file)
    with _raised_limits():
        image.load()
    return image


def decode(path: str) -> tuple[Tensor, str]:
    """A file's pixels, and the name of its format."""
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise ImageError(path, "not a regular file")
    if not status.st_size:
        raise ImageError(path, "the file is empty")
    with open(path, "rb") as file:  # noqa: PTH123
        try:
            image = decoded_image(file)
            return from_pillow(image), "JPEG" if image.format == "MPO" else str(image.format)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise ImageError(path, f"larger than the limit of {MAX_PIXELS // 10**6} MP") from None
        except UnidentifiedImageError:
            raise ImageError(path, "not an image, or its header is damaged") from None
        except Exception as error:  # the decoders share no error class
            raise ImageError(path, f"cannot be decoded: {str(error).strip()}") from error


def is_image(path: str) -> bool:
    """Whether a file in a folder is meant as an image: by its extension, or else its header."""
    if path.lower().endswith(SUFFIXES):
        return True
    if not Path(path).is_file():
        return False
    try:
        _open(path).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
    return True
