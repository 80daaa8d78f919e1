"""From a Pillow image to 8-bit RGB. Where the file leaves the picture to a guess, it is refused."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from s2f_kernels.checks import UnusableImageError

# TIFF's tags.
_SUBFILE, _BITS, _PHOTOMETRIC, _MAX_SAMPLE, _PLANAR, _COLOUR_MAP = 254, 258, 262, 281, 284, 320
_INK_SET, _SAMPLE_FORMAT, _SIGNED_MAX_SAMPLE, _SUBSAMPLING, _DNG = 332, 339, 341, 530, 50706
_WHITE_IS_ZERO = 0

_DEEPEST_SENSOR = 14  # bits; cameras and scanners store as many in 16, often unscaled
_OTHER_BYTE = {"16L": "16B", "16B": "16L", "16N": "16B"}
_CONVERT = "convert it to 8 bits"


def from_pillow(image: Image.Image) -> Tensor:
    """uint8 [3,H,W], interleaved in memory, on white where it is transparent.

    Nothing is rotated or profiled. Raises ValueError where the scale of the samples is unknown.
    """
    return rgb_tensor(as_rgb(image))


def as_rgb(image: Image.Image) -> Image.Image:
    """The half of `from_pillow` that decodes, and so can fail for the file's sake."""
    if image.mode == "F":
        raise UnusableImageError(f"floating-point pixels have no defined range; {_CONVERT}")
    tags = getattr(image, "tag_v2", {})
    if tags:
        _check_tiff(image, tags)
    if image.mode.startswith("I"):
        image = _from_deep_grey(image, tags)
    elif _has_sixteen_bits(image, tags):
        image = _from_deep_colour(image, tags)
    image.load()
    if image.has_transparency_data:
        clear = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(clear, mask=clear)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image


def rgb_tensor(image: Image.Image) -> Tensor:
    """Pillow holds four bytes a pixel, and copies whole rows into memory that it shares with us.

    Its public ways to a writable array copy twice, and take more than twice as long.
    """
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    if pixels.size:
        # The corners start wrong, so they come out right only if the rows reached our memory.
        corners = image.getpixel((0, 0)), image.getpixel((image.width - 1, image.height - 1))
        first, last = pixels[0, 0, :3], pixels[-1, -1, :3]
        first[:], last[:] = ~np.array(corners, np.uint8)
        Image.fromarray(pixels).im.paste(image.im, (0, 0, *image.size))
        if (tuple(first.tolist()), tuple(last.tolist())) != corners:
            raise RuntimeError(
                f"Pillow {Image.__version__} does not copy pixels as s2f-kernels expects: "
                "upgrade s2f-kernels, or install Pillow 13"
            )
    return torch.from_numpy(pixels[..., :3].transpose(2, 0, 1))


def _check_tiff(image: Any, tags: Any) -> None:
    """What Pillow would decode without complaint, to other pixels than the picture's."""
    if _DNG in tags:
        raise UnusableImageError(
            "a camera's raw file (DNG), not a finished picture; develop it first"
        )
    if tags.get(_SUBFILE, 0) & 1:
        raise UnusableImageError("its first image is only a thumbnail, as in a camera's raw file")
    if _largest(tags, _SAMPLE_FORMAT) == 2 and not _declared_bits(tags):
        bits = _largest(tags, _BITS)
        raise UnusableImageError(f"signed {bits}-bit integers have no defined range; {_CONVERT}")
    if _PHOTOMETRIC not in tags and len(image.getbands()) == 1:
        raise UnusableImageError("the file does not say whether 0 is black or white")
    if tags.get(_INK_SET, 1) != 1:
        raise UnusableImageError("its inks are not CMYK")
    if image.mode in ("P", "PA") and 0 < _largest(tags, _COLOUR_MAP) < 256:
        raise UnusableImageError(
            "its 16-bit palette holds only 8-bit values, so their scale is unknown"
        )
    if image.mode == "YCbCr" and tuple(tags.get(_SUBSAMPLING, (2, 2))) != (1, 1):
        raise UnusableImageError("Pillow cannot read uncompressed YCbCr that is subsampled")
    deep_planes = tags.get(_PLANAR) == 2 and _largest(tags, _BITS) == 16
    if deep_planes and any(";16" not in tile.args[0] for tile in image.tile):
        raise UnusableImageError("this Pillow cannot read planes of 16 bits; upgrade it")


def _largest(tags: Any, tag: int) -> int:
    return int(np.max(tags.get(tag, 0)))


def _declared_bits(tags: Any) -> int | None:
    """The depth that a TIFF's largest sample value stands for, as 4095 does for 12 bits."""
    largest = _largest(tags, _MAX_SAMPLE) or _largest(tags, _SIGNED_MAX_SAMPLE)
    is_depth = largest >= 255 and not largest & (largest + 1)
    return largest.bit_length() if is_depth and _largest(tags, _BITS) > 8 else None


def _stated_bits(image: Any, tags: Any) -> int | None:
    """The bits of a sample by the header. Outside TIFF, Pillow forgets them once it has decoded."""
    if tags:
        return _largest(tags, _BITS)
    if not getattr(image, "tile", None):
        return None
    arguments = image.tile[0].args
    if image.format == "PNG":
        return 16 if ";16" in arguments else None
    if image.format == "PPM" and isinstance(arguments, tuple):
        return int(arguments[-1]).bit_length()
    if image.format == "JPEG2000":
        image.fp.seek(0)
        sizes = image.fp.read(2**20).partition(b"\xff\x4f\xff\x51")[2]
        return (sizes[38] & 127) + 1 if sizes else None
    return None


def _has_sixteen_bits(image: Image.Image, tags: Any) -> bool:
    return _stated_bits(image, tags) == 16


def _from_deep_grey(image: Image.Image, tags: Any) -> Image.Image:
    """Pillow's own conversion would clip these samples to white."""
    stated, declared = _stated_bits(image, tags) or 16, _declared_bits(tags)
    if image.mode == "I" and image.format != "PPM" and not declared:
        raise UnusableImageError(f"32-bit integers have no defined range; {_CONVERT}")
    samples = np.asarray(image)
    if samples.dtype == np.int32 and _largest(tags, _SAMPLE_FORMAT) != 2:
        samples = samples.view(np.uint32)
    if stated == 16 and not declared and (samples % 257).any():  # or they are 8 bits, stretched
        _check_not_dim(int(samples.max()) >> 8)
    bits = declared or (stated if tags else 16)  # the other decoders stretch to 16 bits
    grey = _high_bytes(samples, bits)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    grey[samples == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _from_deep_colour(image: Any, tags: Any) -> Image.Image:
    """Pillow keeps each sample's high byte, which is right where all 16 bits are in use."""
    bits, key = _declared_bits(tags) or 16, image.info.get("transparency")
    low = _low_bytes(image) if bits < 16 or key else None
    high = np.asarray(image)
    colours = [band != "A" for band in image.getbands()]
    if not _declared_bits(tags):
        _check_not_dim(int(high.max((0, 1))[colours].max()))
    if low is None:
        return image
    samples = high.astype(np.uint16) << 8 | low
    pixels = _high_bytes(samples, bits)
    if key:
        pixels[(samples == key).all(2)] = 255
    return Image.frombytes(image.mode, image.size, pixels.tobytes())


def _low_bytes(image: Any) -> np.ndarray:
    """Has Pillow decode the file once more, as if its bytes were in the other order."""

    def swapped(arguments: Any) -> Any:
        if isinstance(arguments, tuple):
            return (swapped(arguments[0]), *arguments[1:])
        return arguments[:-3] + _OTHER_BYTE[arguments[-3:]]

    planes = getattr(image, "tag_v2", {}).get(_PLANAR) == 2
    if not image.tile or (planes and image.tile[0].codec_name == "libtiff"):
        raise UnusableImageError(
            f"Pillow drops the low bits that this 16-bit picture needs; {_CONVERT}"
        )
    image.fp.seek(0)
    again = type(image)(image.fp)
    again.seek(image.tell())
    again.tile = [tile._replace(args=swapped(tile.args)) for tile in again.tile]
    return np.asarray(again)


def _high_bytes(samples: np.ndarray, bits: int) -> np.ndarray:
    if samples.min() < 0 or int(samples.max()) >> bits:
        raise UnusableImageError(f"its samples exceed the {bits} bits that it declares; {_CONVERT}")
    return (samples >> (bits - 8)).astype(np.uint8)


def _check_not_dim(highest_byte: int) -> None:
    if highest_byte < 2 ** (_DEEPEST_SENSOR - 8):
        raise UnusableImageError(
            f"its 16-bit samples use at most {_DEEPEST_SENSOR} bits, and it declares no depth: it "
            f"may be very dark, or unscaled 8- to {_DEEPEST_SENSOR}-bit data; {_CONVERT}"
        )
