"""An image as it comes back from JPEG or WebP, whatever its size."""

import io
from typing import Any

from PIL import Image

from s2fnet.data.images.decoding import raised_limits

BLOCK = 16  # JPEG and WebP work on squares of this side, counted from the top left corner
_LONGEST_SIDE = {"JPEG": 65_500, "WEBP": 16_383}
_SURE_PIXELS = 2**24  # of more, the blocks' headers may overflow the 512 KB that WebP gives them


def compressed(
    image: Image.Image, file_format: str, unit: int = BLOCK, **options: Any
) -> Image.Image:
    """One too large for the format goes through in parts, which are cut at multiples of `unit`."""
    (width, height), longest = image.size, max(image.size)
    if longest <= _LONGEST_SIDE[file_format]:
        try:
            image.save(file := io.BytesIO(), file_format, **options)
        except ValueError:
            if width * height <= _SURE_PIXELS:
                raise
        else:
            with raised_limits():
                (result := Image.open(file, formats=[file_format])).load()
            return result
    cut = longest // 2 // unit * unit
    if width == longest:
        boxes = (0, 0, cut, height), (cut, 0, width, height)
    else:
        boxes = (0, 0, width, cut), (0, cut, width, height)
    whole = Image.new("RGB", image.size)
    for box in boxes:
        with raised_limits():
            part = image.crop(box)
        whole.paste(compressed(part, file_format, unit, **options), box)
    return whole
