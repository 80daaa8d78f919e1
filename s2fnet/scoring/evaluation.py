"""The paper's table: a detector's accuracy and AP on each set of a benchmark."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from s2fnet.data.folders import CLASS_NAMES, find_labelled
from s2fnet.models.detector import Detector
from s2fnet.runtime.files import atomic_write
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.settings import THRESHOLD, PathLike
from s2fnet.runtime.text import csv_rows, name_cell, number_cell, path_cell
from s2fnet.scoring.files import DEFAULT_SCORING, Scoring, score
from s2fnet.scoring.metrics import Metrics, average, measure
from s2fnet.scoring.prediction import check_threshold, predictions_of

_IMAGE_COLUMNS = ("testset", "image", "label", "fake_probability", "prediction", "correct")
_SUMMARY_COLUMNS = ("testset", "accuracy", "avg precision", "r_acc", "f_acc")


class Evaluation(NamedTuple):
    sets: dict[str, Metrics]
    mean: Metrics

    def rows(self) -> list[tuple[str, Metrics]]:
        return [*self.sets.items(), ("avg", self.mean)]


def evaluate(
    model: Detector,
    data_root: PathLike,
    *,
    output: PathLike | None = None,
    summary: PathLike | None = None,
    name: str = "S2F-Net",
    threshold: float = THRESHOLD,
    scoring: Scoring = DEFAULT_SCORING,
    monitor: Monitor = LOG,
) -> Evaluation:
    """Measures every set below `data_root`. `output` has a row per image, `summary` per set."""
    check_threshold(threshold)
    images = find_labelled(data_root, "val", monitor)
    names = list(images.sets)
    set_of = np.repeat(np.arange(len(names)), [len(span) for span in images.sets.values()])
    logits = np.full(len(images.paths), np.nan)
    formats = {set_name: (Counter[str](), Counter[str]()) for set_name in names}
    # The summary's place is claimed first, so that a wrong path fails before the work does.
    with atomic_write(summary) if summary else nullcontext() as draft, csv_rows(output) as write:
        write([_IMAGE_COLUMNS])
        monitor.begin("Evaluating", len(images.paths))
        for batch in score(model, images.paths, scoring, monitor):
            logits[batch.indices] = batch.data.numpy()
            found, rows = predictions_of(batch, images.paths, threshold), []
            for i, kind, (path, p, said) in zip(batch.indices, batch.formats, found, strict=True):
                set_name, label = names[set_of[i]], images.labels[i]
                formats[set_name][label][kind] += 1
                cells = name_cell(set_name), path_cell(path), CLASS_NAMES[label], number_cell(p)
                rows.append((*cells, said, int(said == CLASS_NAMES[label])))
            write(rows)
        sets = {
            set_name: measure(images.labels[span], logits[span], threshold)
            for set_name, span in images.sets.items()
        }
        result = Evaluation(sets, average(sets.values()))
        _write_summary(result, name, draft)
    for set_name, metrics in sets.items():
        if not metrics.has_both_classes and result.mean.ap is not None:
            monitor.warn(f"{set_name} lacks a class, and is left out of the mean")
        if bias := format_bias(formats[set_name]):
            monitor.warn(f"{set_name}: {bias}. A detector can learn that instead of the generator")
    return result


def format_bias(classes: Sequence[Counter[str]]) -> str | None:
    """Describes the classes' file formats, if these alone give a balanced accuracy of 75%."""
    real, fake = classes
    if not (real and fake):
        return None
    overlap = sum(min(real[kind] / real.total(), fake[kind] / fake.total()) for kind in real)
    if overlap > 0.5:
        return None
    shares = [
        ", ".join(f"{n / counts.total():.0%} {kind}" for kind, n in counts.most_common())
        for counts in classes
    ]
    return f"the classes differ in file format (real: {shares[0]}; fake: {shares[1]})"


def _write_summary(result: Evaluation, name: str, path: Path | None) -> None:
    with csv_rows(path) as write:
        write([[name_cell(f"{name} model testing on...")], _SUMMARY_COLUMNS])
        write((name_cell(row), *map(number_cell, m.fractions)) for row, m in result.rows())
