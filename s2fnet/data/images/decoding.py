"""Image files to pixels, as they are stored: no resizing, no rotation, no colour management."""

import io
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError
from torch import Tensor

from s2f_kernels.checks import UnusableImageError
from s2f_kernels.pixels import as_rgb, rgb_tensor
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import PathLike

MAX_PIXELS = 256_000_000
BLOCK = 16  # JPEG and WebP work on squares of this side, counted from the top left corner

# Pillow knows more, but some of those start other programs, and some match almost any file.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM")
_READ_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".heic"),
    *(".heif", ".hif", ".tif", ".tiff", ".bmp", ".gif", ".jp2", ".j2k", ".jpf", ".jpx"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pictures that we cannot read are counted and named all the same.
_RAW_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf"),
    *(".rw2", ".rwl", ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".kdc", ".mrw"),
)
_UNREAD_SUFFIXES = (
    *(".jxl", ".jxr", ".psd", ".psb", ".xcf", ".exr", ".hdr", ".pfm", ".tga", ".qoi", ".dds"),
    *(".pcx", ".sgi", ".dcm", ".bpg"),
)
SUFFIXES = (*_READ_SUFFIXES, *_RAW_SUFFIXES, *_UNREAD_SUFFIXES)

_RAW = "a camera's raw file, not a finished picture; develop it first"
_REFUSED_HEADERS = {
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL, which Pillow does not decode; convert it to PNG",
    # Pillow would take Canon's CR2 for a TIFF, and give its preview.
    rb"II\*\0....CR|....ftypcrx |FUJIFILMCCD|IIR[OS]\x08\0|IIU\0": _RAW,
}

Encoded = bytes | bytearray | memoryview | IO[bytes]
MakeRoom = Callable[[int], object] | None  # waits until there is memory for so many pixels

_RAISING_LIMITS = threading.RLock()
# A child must inherit neither another thread's hold on the lock nor its raised limits.
os.register_at_fork(
    before=_RAISING_LIMITS.acquire,
    after_in_parent=_RAISING_LIMITS.release,
    after_in_child=_RAISING_LIMITS.release,
)


class ImageError(InputError):
    """A file that holds no usable image."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Names the image that a transform refuses. Any other error is not the image's fault."""
    try:
        yield
    except UnusableImageError as error:
        raise ImageError(name, str(error)) from None


def read_image(path: PathLike | Encoded) -> Tensor:
    """uint8 [3,H,W] of the first frame of a file, given by its path, as bytes, or open.

    Its content decides the format, not its name. Raises OSError if the file cannot be opened, and
    ImageError if it cannot be decoded.
    """
    return read_named(path, "the image")


def read_named(source: PathLike | Encoded, nameless: str) -> Tensor:
    """An error calls the source `nameless` if it has no name of its own."""
    if isinstance(source, str | os.PathLike):
        with open_file(name := os.fspath(source)) as file:
            return decode(file, name)[0]
    own = getattr(source, "name", None)
    name = own if isinstance(own, str) else nameless
    return decode(io.BytesIO(_bytes_of(source, name)), name)[0]


def _bytes_of(source: Any, name: str) -> bytes:
    """Of an open file: from where it stands if an image starts there, and else from its start."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        kind = type(source).__name__
        raise TypeError(f"{name} must be a path, bytes or a file opened with 'rb', got {kind}")
    if not (hasattr(source, "seekable") and source.seekable()):
        return source.read()
    position, data = source.tell(), source.read()
    if position and not has_image_header(io.BytesIO(data)):
        source.seek(0)
        data = source.read()
    source.seek(position)
    return data


def open_file(path: str) -> IO[bytes]:
    if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116 (opening a pipe would wait for ever)
        raise ImageError(path, "not a regular file")
    return open(path, "rb")  # noqa: PTH123


@contextmanager
def raised_limits() -> Iterator[None]:
    """Pillow's limits refuse a 200 MP photo and a generator's workflow text, and are global."""
    with _RAISING_LIMITS:
        pixels, text = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS = pixels and max(pixels, 2 * MAX_PIXELS)  # AVIF gets half of it
        PngImagePlugin.MAX_TEXT_CHUNK = max(text, PngImagePlugin.MAX_TEXT_MEMORY)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = pixels, text


def read_header(file: IO[bytes]) -> Image.Image:
    with suppress(UnidentifiedImageError), raised_limits():
        return Image.open(file, formats=FORMATS)
    # Loaded at first need, so that `make gpu-report` runs in an environment without it.
    from pillow_heif import HeifImageFile, is_supported

    file.seek(0)
    if is_supported(file):
        with suppress(SyntaxError):
            return HeifImageFile(file)
    raise UnidentifiedImageError


def format_of(image: Image.Image) -> str:
    return "JPEG" if image.format == "MPO" else str(image.format)


def orientation_of(file: IO[bytes]) -> int:
    """EXIF's number for the turn that a viewer gives the pixels of `decode`. 1 is none."""
    with suppress(Exception):  # damaged metadata must not stand in the way of a picture
        header = read_header(file)
        if header.format != "TIFF":  # Pillow turns those as it decodes
            return int(header.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def decode(file: IO[bytes], name: str, make_room: MakeRoom = None) -> tuple[Tensor, str]:
    """A file's pixels, and the name of its format."""
    with _decoding(name, b""):
        start = file.read(16)
    if cause := _refusal(start) if start else "the file is empty":
        raise ImageError(name, cause)
    with _decoding(name, start), _RAISING_LIMITS:
        header, usual_limit = read_header(file), Image.MAX_IMAGE_PIXELS or MAX_PIXELS
        if (pixels := header.width * header.height) > MAX_PIXELS:
            raise Image.DecompressionBombError
    if make_room:
        make_room(pixels)
    with _decoding(name, start):
        image = _loaded(header, file, is_large=pixels > usual_limit)
    return rgb_tensor(image), format_of(header)


@contextmanager
def _decoding(name: str, start: bytes) -> Iterator[None]:
    """Only for the work on a file's own bytes, since any error inside is blamed on the file."""
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(name, f"larger than the limit of {MAX_PIXELS // 10**6} MP") from None
    except UnidentifiedImageError:
        raise ImageError(name, _why_unidentified(start, name)) from None
    except Exception as error:  # the decoders share no error class
        cause = str(error).strip() or type(error).__name__
        raise ImageError(name, f"cannot be decoded: {cause}") from error


def _loaded(image: Image.Image, file: IO[bytes], is_large: bool) -> Image.Image:
    """Decodes outside the lock, unless Pillow's decoder looks at a limit again."""
    if image.format != "TIFF" or not is_large:  # or it would warn
        try:
            return as_rgb(image)
        except Exception:  # perhaps a large AVIF, or a PNG with long text after its pixels
            image = read_header(file)
    with raised_limits():
        return as_rgb(image)


def _refusal(start: bytes) -> str | None:
    causes = (c for header, c in _REFUSED_HEADERS.items() if re.match(header, start, re.DOTALL))
    return next(causes, None)


def _why_unidentified(start: bytes, name: str) -> str:
    suffix = Path(name).suffix.lower()
    if suffix in _RAW_SUFFIXES:
        return _RAW
    if suffix in _UNREAD_SUFFIXES:
        return f"the format {suffix[1:].upper()} is not supported; convert it to PNG"
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "a TIFF that is damaged, or of a depth, sign or layout that Pillow does not read"
    return "not an image, or its header is damaged"


def has_image_header(file: IO[bytes]) -> bool:
    try:
        return bool(_refusal(file.read(16)) or read_header(file))
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


def is_image(path: str) -> bool:
    """Whether a file in a folder is meant as an image: by its extension, or else its header."""
    if path.lower().endswith(SUFFIXES):
        return True
    try:
        with open_file(path) as file:
            return has_image_header(file)
    except (OSError, ImageError):
        return False


def cause_of(error: Exception) -> str:
    """What went wrong with a file, without its name."""
    if isinstance(error, ImageError):
        return error.cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
