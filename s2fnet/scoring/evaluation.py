"""The paper's table: a detector's accuracy and AP on each set of a benchmark."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

from s2fnet.data.datasets.bias import format_bias
from s2fnet.data.datasets.classes import CLASS_NAMES, FAKE, REAL
from s2fnet.data.datasets.labelled import SHARED, Labelled, find_labelled
from s2fnet.data.datasets.splits import asked_for
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.outputs import Output, atomic_write, check_outputs
from s2fnet.runtime.settings import PathLike
from s2fnet.runtime.text import csv_bytes, name_cell, number_cell
from s2fnet.scoring.job import Job, scoring_ranks
from s2fnet.scoring.metrics import NO_ANSWER, Metrics, answer_of, average, measure
from s2fnet.scoring.output import ImageRow, Table, check_table_name
from s2fnet.scoring.scorer import DEFAULT_SCORING, Scorer, Scoring

_IMAGE_COLUMNS = ("testset", "image", "label", "fake_probability", "prediction", "correct")
_SUMMARY_COLUMNS = ("testset", "accuracy", "avg precision", "r_acc", "f_acc")
_SUMMARY_START = re.compile(rb' model testing on\.\.\."?\s+testset,accuracy,')

Formats = dict[tuple[int, int], Counter[str]]  # by set and label


class Evaluation(NamedTuple):
    """`missing` has the sets, folders and archives that could not be read, each with the cause.

    `pooled` takes all images as one set. `reasons` counts the unsure ones, and is None where only
    two answers were possible.
    """

    sets: dict[str, Metrics]
    mean: Metrics
    missing: dict[str, str]
    pooled: Metrics
    reasons: dict[str, int] | None

    def rows(self) -> list[tuple[str, Metrics]]:
        return [*self.sets.items(), ("avg", self.mean)]


def evaluate(
    model: nn.Module,
    data_root: PathLike,
    *,
    split: str | None = None,
    real: PathLike | None = None,
    output: PathLike | None = None,
    summary: PathLike | None = None,
    resume: bool = False,
    name: str = "S2F-Net",
    threshold: float | None = None,
    draws: int | None = None,
    scoring: Scoring = DEFAULT_SCORING,
    monitor: Monitor = LOG,
    choose_device: bool = False,
) -> Evaluation:
    """Measures every set below `data_root`. `output` has a row per image, `summary` per set.

    `split` is by default `test`, or else `val`. The images in `real` count with every set. A
    `threshold` forces the answer to be real or fake. `draws` overrides the model's number for this
    call. `choose_device` moves the model to where the command would run it without `--device`.
    """
    table = None if output is None else Table(output, _IMAGE_COLUMNS, "eval")
    wanted = asked_for(split)

    def find() -> Labelled:
        outputs = [table.as_output()] if table else []
        if summary is not None:
            check_table_name(summary)
            outputs.append(Output(summary, "a summary of `eval`", _SUMMARY_START.search))
        check_outputs(outputs, [data_root, real])
        images = find_labelled(data_root, wanted, monitor, real)
        monitor.note(images.describe(data_root))
        return images

    scorer = Scorer(model, scoring, draws)
    judge = scorer.judge(threshold).for_benchmark()
    with scoring_ranks(scoring) as ranks:
        job = Job(scorer, judge, table, resume, ranks, monitor, choose_device)
        images = job.find(find, data_root, real, wanted)
        result, formats = _evaluate(job, images, Path(real or "").name or "real")
        if summary is not None:
            ranks.leader(partial(_write_summary, result, name, summary))
        if ranks.leads:
            _warn(result, formats, monitor)
    return result


def _evaluate(job: Job, images: Labelled, shared_name: str) -> tuple[Evaluation, Formats]:
    names, judge = dict(enumerate(images.sets)) | {SHARED: shared_name}, job.judge

    def extend(index: int, row: ImageRow) -> ImageRow:
        label, probability = CLASS_NAMES[images.labels[index]], row["fake_probability"]
        correct = None if probability is None else int(judge.side(probability) == label)
        return {"testset": names[images.set_of[index]], **row, "label": label, "correct": correct}

    grouping = hashlib.sha256(json.dumps(names).encode())
    for column in (images.labels, images.set_of):
        grouping.update(column.tobytes())
    logits = np.full(len(images.paths), np.nan)
    answers, reasons = np.full(len(logits), NO_ANSWER, np.int8), Counter[str]()
    formats: Formats = defaultdict(Counter)
    rows = job.rows("Evaluating", images.paths, extend, grouping.hexdigest())
    for index, (score, row) in enumerate(rows):
        if score.logit is not None:
            logits[index], answers[index] = score.logit, answer_of(row["prediction"])
            if row["reason"]:
                reasons[row["reason"]] += 1
            formats[images.set_of[index], images.labels[index]][score.detail] += 1

    def of(own: np.ndarray | slice) -> Metrics:
        return measure(images.labels[own], logits[own], judge.cut, answers[own])

    sets, pooled = {name: of(images.members(name)) for name in images.sets}, of(slice(None))
    unsure = dict(reasons.most_common()) if judge.has_thresholds else None
    return Evaluation(sets, average(sets.values(), pooled), images.missing, pooled, unsure), formats


def _warn(result: Evaluation, formats: Formats, monitor: Monitor) -> None:
    for index, (name, metrics) in enumerate(result.sets.items()):
        if not metrics.has_both_classes and result.mean.ap is not None:
            monitor.warn(f"{name} lacks a class, and is left out of the mean")
        if bias := format_bias(formats[index, REAL] + formats[SHARED, REAL], formats[index, FAKE]):
            monitor.warn(f"{name}: {bias}. A detector can learn that instead of the generator")


def _write_summary(result: Evaluation, name: str, path: PathLike) -> None:
    head = [name_cell(f"{name} model testing on...")], _SUMMARY_COLUMNS
    rows = ((name_cell(row), *map(number_cell, m.fractions)) for row, m in result.rows())
    with atomic_write(path) as draft:
        draft.write_bytes(csv_bytes([*head, *rows]))
