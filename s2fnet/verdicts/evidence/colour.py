"""Images without content, and without colour."""

import numpy as np

from s2fnet.verdicts.evidence.picture import Picture, luma_of

# The standard deviation of every channel, in levels of 255. It allows for a covered lens's noise.
BLANK_SPREAD = 3.0
# What a grey or tinted copy keeps of colour that brightness does not explain: JPEG's and WebP's
# errors, as a root mean square in levels. Fog and snow have more.
GREY_RESIDUE = 1.3
# They store colour at half the resolution, so the errors grow with the tint, up to sepia's.
TINT_RESIDUE, MOST_RESIDUE = 0.07, 3.6

_SHADES = 32


def is_blank(picture: Picture) -> bool:
    return bool(picture.points.std(axis=1).max() <= BLANK_SPREAD)


def is_grey(picture: Picture) -> bool:
    """In grey, sepia or any other tint, a pixel's colour follows from its brightness."""
    luma = luma_of(picture.points)
    shade = (luma * (_SHADES / 256)).astype(np.intp)
    counts = np.bincount(shade)
    used = np.flatnonzero(counts)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(shade, values)[used] / counts[used]

    chroma = picture.points[::2] - luma
    explained = np.stack([np.interp(luma, means(luma), means(channel)) for channel in chroma])
    tint, residue = (np.sqrt(np.square(part).mean()) for part in (explained, chroma - explained))
    return bool(residue <= min(GREY_RESIDUE + TINT_RESIDUE * tint, MOST_RESIDUE))
