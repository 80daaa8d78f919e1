"""How often the checks for lost evidence fire on images, and on copies as people make them.

python -m bench.evidence FOLDER [--limit 300] [--only "JPEG 50"]
"""

import argparse
import io
import random
import time
from collections import Counter, defaultdict

from PIL import Image, ImageDraw, ImageOps

from s2f_kernels.pixels import from_pillow
from s2fnet import read_image
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.images.degrade import to_pillow
from s2fnet.verdicts.checks import first_failed

PATCH = 32


def saved(image, file_format, quality):
    image.save(file := io.BytesIO(), file_format, quality=quality)
    return Image.open(file).convert("RGB")


def scaled(image, factor, resample=Image.Resampling.BICUBIC):
    return image.resize([max(round(side * factor), 1) for side in image.size], resample)


def thumbnail(image, side):
    return scaled(image, side / max(image.size))


def sepia(image):
    return ImageOps.colorize(image.convert("L"), "#1d1005", "#fff4dc", "#a0784b")


def framed(image, colour, across, down):
    """The borders are shares of the image's sides."""
    margins = round(image.width * across), round(image.height * down)
    return ImageOps.expand(image, margins, colour)


def captioned(image):
    page = ImageOps.expand(image, (0, image.height // 5, 0, 0), "white")
    ImageDraw.Draw(page).text((20, 10), "When you see it", "black", font_size=image.height // 20)
    return page


def screenshot(image, size, box, paper, ink):
    """The picture as large as fits `box`, on a page with a bar and lines of text."""
    page = Image.new("RGB", size, paper)
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, size[0], size[1] // 16), "#8a8f98")
    for top in range(size[1] // 48, size[1], size[1] // 14):
        draw.text((24, top), "Is this picture real? " * 2, ink, font_size=size[1] // 60)
    shown = ImageOps.contain(image, box)
    page.paste(shown, ((size[0] - shown.width) // 2, (size[1] - shown.height) // 2))
    return page


def phone(image):
    return screenshot(image, (750, 1334), (750, 940), "black", "white")


def browser(image):
    return screenshot(image, (1440, 900), (1200, 760), "white", "black")


ORDINARY = {
    "as stored": lambda image: image,
    "JPEG 90": lambda image: saved(image, "JPEG", 90),
    "JPEG 75": lambda image: saved(image, "JPEG", 75),
    "WebP 80": lambda image: saved(image, "WEBP", 80),
    "3/4 size, JPEG 75": lambda image: saved(scaled(image, 0.75), "JPEG", 75),
}
SPOILED = {
    "grey, JPEG 85": lambda image: saved(image.convert("L").convert("RGB"), "JPEG", 85),
    "grey, WebP 80": lambda image: saved(image.convert("L").convert("RGB"), "WEBP", 80),
    "sepia, JPEG 85": lambda image: saved(sepia(image), "JPEG", 85),
    "JPEG 60": lambda image: saved(image, "JPEG", 60),
    "JPEG 50": lambda image: saved(image, "JPEG", 50),
    "JPEG 10": lambda image: saved(image, "JPEG", 10),
    "JPEG 50, cropped": lambda image: ImageOps.crop(saved(image, "JPEG", 50), (3, 5, 0, 0)),
    "JPEG 50, JPEG 90": lambda image: saved(saved(image, "JPEG", 50), "JPEG", 90),
    "JPEG 50, 3/4 size": lambda image: scaled(saved(image, "JPEG", 50), 0.75),
    "WebP 50": lambda image: saved(image, "WEBP", 50),
    "WebP 20": lambda image: saved(image, "WEBP", 20),
    "WebP 50, cropped": lambda image: ImageOps.crop(saved(image, "WEBP", 50), (3, 5, 0, 0)),
    "white border of 3%": lambda image: framed(image, "white", 0.03, 0.03),
    "grey border of 25%": lambda image: framed(image, "#808080", 0.25, 0.25),
    "black bars of 12%": lambda image: framed(image, "black", 0, 0.12),
    "a caption's bar, JPEG 85": lambda image: saved(captioned(image), "JPEG", 85),
    "border of 5%, JPEG 75": lambda image: saved(framed(image, "#e8dcc0", 0.05, 0.05), "JPEG", 75),
    "phone screenshot": phone,
    "browser screenshot": browser,
    "browser screenshot, JPEG 80": lambda image: saved(browser(image), "JPEG", 80),
    "thumbnail of 150": lambda image: thumbnail(image, 150),
    "thumbnail, 4 times enlarged": lambda image: scaled(thumbnail(image, 150), 4),
    "the same, JPEG 85": lambda image: saved(scaled(thumbnail(image, 150), 4), "JPEG", 85),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--only", action="append")
    options = parser.parse_args()
    paths = list(find_images(*options.folders))
    paths = random.Random(0).sample(paths, min(options.limit, len(paths)))
    copies = {n: f for n, f in (ORDINARY | SPOILED).items() if n in (options.only or [n])}
    failed_checks, seconds = defaultdict(Counter), Counter()
    for path in paths:
        start = time.process_time()
        try:
            pixels = read_image(path)
        except ValueError as error:
            print(f"skipped {error}")
            continue
        decoded = time.process_time()
        first_failed(pixels, PATCH)
        seconds.update(decoding=decoded - start, checks=time.process_time() - decoded)
        image = to_pillow(pixels)
        for name, copy in copies.items():
            failed_checks[name][first_failed(from_pillow(copy(image)), PATCH)] += 1
    for name, counts in failed_checks.items():
        total = counts.total()
        fired = 1 - counts.pop(None, 0) / total
        each = ", ".join(f"{check} {n / total:.1%}" for check, n in counts.most_common())
        print(f"{name:28} {fired:6.1%} of {total}  {each}")
    print(*(f"{task}: {1000 * s / total:.1f} ms an image." for task, s in seconds.items()))


if __name__ == "__main__":
    main()
