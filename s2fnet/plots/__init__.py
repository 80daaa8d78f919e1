"""The paper's figures. Each `plot_*` returns a Matplotlib figure, and needs no display."""

import os

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike

from s2fnet.runtime.files import atomic_write
from s2fnet.runtime.text import printable

CLASS_COLOURS = ("#0072b2", "#d55e00")  # real and fake; colour-blind readers can tell them apart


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


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """The extension chooses the format."""
    with atomic_write(path) as draft:
        figure.savefig(draft, format=draft.suffix[1:] if draft.suffix != ".partial" else "png")
