"""The paper's figures. Each `plot_*` returns a Matplotlib figure, and needs no display."""

__lazy_modules__ = ["matplotlib.backends.backend_pgf"]

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_pgf import LatexError
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike
from PIL import ExifTags, Image

from s2fnet.runtime.errors import InputError
from s2fnet.runtime.outputs import Output, atomic_write, check_outputs
from s2fnet.runtime.settings import PathLike
from s2fnet.runtime.text import printable

CLASS_COLOURS = ("#0072b2", "#d55e00")  # real and fake; colour-blind readers can tell them apart

# Matplotlib names itself in most formats, and we do so for it in the rest.
_SIGNATURE, _SIGNED = "Matplotlib version", re.compile(rb"Matplotlib(?: v|, PGF)")
_UNSIGNED_FORMATS = ("jpg", "jpeg", "tif", "tiff", "webp", "avif", "gif")
_WITHOUT_TEX = "Use .pdf or .svg, which need no TeX"


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=130, layout="constrained")


def plain(text: object) -> str:
    """A user's name for something. Matplotlib would read two dollar signs as maths."""
    return printable(text).replace("$", r"\$")


def show(axes: Axes, picture: ArrayLike, title: str, **style: object) -> AxesImage:
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize="medium")
    return axes.imshow(picture, **style)  # type: ignore[arg-type]


def diverging(limit: float) -> dict[str, object]:
    """The style of a difference: white at zero."""
    return {"cmap": "RdBu_r", "vmin": -(limit or 1), "vmax": limit or 1}


def check_figure_path(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """A figure replaces only an earlier figure, which a photograph of the same format is not."""
    check_outputs([Output(path, "a figure", _SIGNED.search)], inputs)
    if (kind := _format_of(path)) not in (known := FigureCanvasBase.get_supported_filetypes()):
        raise InputError(f"{path}: the format {kind!r} is not supported; use {', '.join(known)}")
    if kind == "pgf" and not shutil.which(tex := rcParams["pgf.texsystem"]):
        raise InputError(f"{path}: this format needs {tex}, which is missing. {_WITHOUT_TEX}")


def _format_of(path: PathLike) -> str:
    return Path(path).suffix[1:].lower() or "png"


def save_figure(figure: Figure, path: PathLike) -> None:
    """The extension chooses the format."""
    check_figure_path(path)
    options: dict[str, Any] = {"format": _format_of(path)}
    if options["format"] in _UNSIGNED_FORMATS:
        (exif := Image.Exif())[ExifTags.Base.Software] = _SIGNATURE
        options["pil_kwargs"] = {"exif": exif.tobytes(), "comment": _SIGNATURE}
    try:
        with atomic_write(path) as draft:
            figure.savefig(draft, **options)
    except (LatexError, ValueError) as error:
        if LatexError not in (type(error), type(error.__cause__)):
            raise
        raise InputError(f"{path}: TeX failed on this figure. {_WITHOUT_TEX}") from error
