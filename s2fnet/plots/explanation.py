"""A picture, a heat map of its evidence, and the verdict."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from PIL import ExifTags, Image, ImageOps

from s2fnet.data.images.degrade import to_pillow
from s2fnet.plots import CLASS_COLOURS, new_figure, plain, show
from s2fnet.scoring.explaining import Explanation
from s2fnet.verdicts.judge import UNSURE

_REAL, _FAKE = CLASS_COLOURS
_COLOURS = {"real": _REAL, "fake": _FAKE, UNSURE: "#555555"}
_HEAT = LinearSegmentedColormap.from_list("evidence", [_REAL, "white", _FAKE])
_PREVIEW = (1200, 1200)
_OPACITY, _FAINT_OPACITY = 0.6, 0.3
_LINE = 38  # characters
_CAVEAT = (
    "The map scores each part on its own, which is less reliable than the whole. It does not show "
    "where a picture was edited. A verdict is no proof about anyone's work."
)
_UNTRUSTED = "For that reason, neither the number nor the map can be trusted."


def plot_explanation(explanation: Explanation) -> Figure:
    preview = to_pillow(explanation.pixels)
    preview.thumbnail(_PREVIEW)
    preview = _upright(preview, explanation.orientation)
    cells = Image.fromarray(np.nan_to_num(explanation.heat, nan=0.5).astype(np.float32))
    heat = np.asarray(_upright(cells, explanation.orientation))

    aspect = min(max(preview.width / preview.height, 0.6), 1.8)
    figure = new_figure(8.4 * aspect + 4.4, 4.8)
    left, middle, right = figure.subplots(1, 3, width_ratios=[4.2 * aspect, 4.2 * aspect, 3.4])
    extent = (0, preview.width, preview.height, 0)
    name, room = Path(explanation.image).name, int(45 * aspect)
    name = plain(name if len(name) <= room else f"…{name[-room:]}")
    show(left, np.asarray(preview), name, extent=extent)
    grey = np.asarray(preview.convert("L"))
    show(middle, grey, "evidence, part by part", cmap="gray", vmin=0, vmax=255, extent=extent)
    opacity = _FAINT_OPACITY if explanation.verdict.failed_a_check else _OPACITY
    colours = middle.imshow(
        heat, _HEAT, vmin=0, vmax=1, alpha=opacity, extent=extent, interpolation="bilinear"
    )
    bar = figure.colorbar(colours, ax=middle, ticks=[0, 0.5, 1], shrink=0.7)
    bar.set_ticklabels(["looks\nreal", "no\nsign", "looks\nfake"])
    _write_verdict(right, explanation)
    return figure


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def _write_verdict(axes: Axes, explanation: Explanation) -> None:
    (probability, prediction, reason), judge = explanation.verdict, explanation.judge
    paragraphs = [f"{reason[0].upper()}{reason[1:]}."] if reason else []
    paragraphs += [_UNTRUSTED] if explanation.verdict.failed_a_check else []
    rule = f"Fake from {judge.cut:.3g}."
    if judge.scale and judge.has_thresholds:
        rule = f"Real below {judge.scale.real_below:.3f}, fake above {judge.scale.fake_above:.3f}."
    kind = "Probability" if judge.scale else "Uncalibrated probability"
    paragraphs += [f"{kind} that it is generated: {probability:.3f}", rule]
    axes.set_axis_off()
    axes.text(0.03, 0.97, prediction, size=30, weight="bold", color=_COLOURS[prediction], va="top")
    axes.text(0.03, 0.82, "\n\n".join(textwrap.fill(p, _LINE) for p in paragraphs), va="top")
    axes.text(0.03, 0.02, textwrap.fill(_CAVEAT, _LINE + 8), size="small", color=_COLOURS[UNSURE])
