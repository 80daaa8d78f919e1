"""Scoring a file or a folder."""

from collections.abc import Iterator
from typing import NamedTuple

from s2fnet.data.batch import Batch
from s2fnet.data.folders import CLASS_NAMES, Paths, find_images
from s2fnet.models.detector import Detector
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.settings import THRESHOLD, PathLike, require
from s2fnet.runtime.text import csv_rows, number_cell, path_cell
from s2fnet.scoring.files import DEFAULT_SCORING, Scoring, score


class Prediction(NamedTuple):
    image: str
    fake_probability: float
    prediction: str


def check_threshold(threshold: float) -> None:
    require(0 <= threshold <= 1, "threshold", "between 0 and 1", threshold)


def predictions_of(batch: Batch, paths: Paths, threshold: float) -> list[Prediction]:
    pairs = zip(batch.indices, batch.data.sigmoid().tolist(), strict=True)
    return [Prediction(paths[index], p, CLASS_NAMES[p >= threshold]) for index, p in pairs]


def predict_files(
    model: Detector,
    *inputs: PathLike,
    output: PathLike | None = None,
    threshold: float = THRESHOLD,
    scoring: Scoring = DEFAULT_SCORING,
    monitor: Monitor = LOG,
) -> Iterator[Prediction]:
    """Yields predictions for files and folders as they come, and writes them to the CSV `output`.

    A file that cannot be scored goes to `monitor.skip`.
    """
    check_threshold(threshold)
    paths = Paths(path for source in inputs for path in find_images(source))
    with csv_rows(output) as write:
        write([Prediction._fields])
        monitor.begin("Scoring", len(paths))
        for batch in score(model, paths, scoring, monitor):
            predictions = predictions_of(batch, paths, threshold)
            write((path_cell(path), number_cell(p), verdict) for path, p, verdict in predictions)
            yield from predictions
