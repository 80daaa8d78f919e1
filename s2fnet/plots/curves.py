"""Training curves, from the metrics that runs have written."""

import csv
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from s2fnet.plots import new_figure, plain
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import PathLike
from s2fnet.training.folder import METRICS_FILE

_PANELS = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    "val_accuracy": "Validation accuracy",
    "val_ap": "Validation AP",
}


def plot_curves(*runs: PathLike) -> Figure:
    """Each run is a training's folder, or its metrics file."""
    tables = [_read(Path(run)) for run in runs]
    columns = [column for column in _PANELS if any(column in table for table in tables)]
    figure = new_figure(max(3.4 * len(columns), 5), 3.4 + 0.22 * len(runs))
    panels = figure.subplots(1, len(columns), squeeze=False)[0]
    for axes, column in zip(panels, columns, strict=True):
        for index, table in enumerate(tables):
            if column in table:
                axes.plot(table["epoch"], table[column], "o-", color=f"C{index}", markersize=4)
        axes.set(title=_PANELS[column], xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    figure.legend(panels[0].lines, map(plain, runs), loc="outside lower center", frameon=False)
    return figure


def _read(run: Path) -> dict[str, list[float]]:
    path = run / METRICS_FILE if run.is_dir() else run
    with path.open(newline="", encoding="utf-8") as file:
        try:
            rows = list(csv.DictReader(file))
            columns = {"epoch", "train_loss"} | (_PANELS.keys() & rows[0])
            return {column: [float(row[column] or "nan") for row in rows] for column in columns}
        except (ValueError, LookupError, csv.Error):
            raise InputError(f"{path}: not the metrics of a training run") from None
