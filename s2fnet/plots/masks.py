"""LFA's masks before and after training: the paper's Figures 6 and 8."""

from matplotlib.figure import Figure, SubFigure

from s2f_kernels.nn import FrequencyAttention, initial_mask
from s2fnet.models.detector import Detector
from s2fnet.plots import diverging, new_figure, show
from s2fnet.runtime.errors import InputError

_COLUMNS = 8
_VIEWS = {"high": "rich", "low": "poor"}


def plot_masks(model: Detector) -> Figure:
    """The masks' values before the sigmoid, with zero frequency in the middle."""
    branches = [module for module in model.modules() if isinstance(module, FrequencyAttention)]
    if not branches:
        raise InputError("these weights have no masks: they are PatchCraft's, or LFA is off")
    rows = -(-branches[0].groups // _COLUMNS)
    figure = new_figure(12, len(branches) * (3.5 + 1.7 * rows))
    parts = figure.subfigures(len(branches), squeeze=False)
    for part, branch in zip(parts.flat, branches, strict=True):
        _plot_branch(part, branch, rows)
    return figure


def _plot_branch(part: SubFigure, branch: FrequencyAttention, rows: int) -> None:
    learned = branch.mask.detach().float().cpu().numpy()
    initial = initial_mask(branch.size, branch.band, branch.variant).numpy()
    mean, changes = learned.mean(0), learned - initial
    levels = {"vmin": min(initial.min(), mean.min()), "vmax": max(initial.max(), mean.max())}
    largest = float(abs(changes).max())
    style = diverging(max(largest, 1e-4))  # so that rounding noise does not look like learning

    title = f"The {branch.band} mask, on the texture-{_VIEWS[branch.band]} view"
    part.suptitle(f"{title}. Largest change: {largest:.2g}")
    top, bottom = part.subfigures(2, height_ratios=[3.2, 1.7 * rows], squeeze=False).flat
    first, second, third = top.subplots(1, 3)
    show(first, initial, "initial", **levels)
    top.colorbar(show(second, mean, "learned, mean of the groups", **levels), ax=[first, second])
    top.colorbar(show(third, changes.mean(0), "learned − initial", **style), ax=third)
    columns = min(branch.groups, _COLUMNS)
    for group, change in enumerate(changes, 1):
        show(bottom.add_subplot(rows, columns, group), change, f"change, group {group}", **style)
