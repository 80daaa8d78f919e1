"""Scoring files, folders, archives and lists of paths."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from s2fnet.data.datasets.folders import find_images
from s2fnet.data.datasets.paths import Paths
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.outputs import check_outputs
from s2fnet.runtime.settings import FEW_FILES, PathLike
from s2fnet.scoring.job import Job, scoring_ranks
from s2fnet.scoring.output import Table
from s2fnet.scoring.scorer import DEFAULT_SCORING, Scorer, Scoring


class _Columns(NamedTuple):
    image: str
    fake_probability: float
    prediction: str


class Prediction(_Columns):
    """Unpacks into its three columns. `reason` says why it is unsure."""

    reason: str | None = None


def predict_files(
    model: nn.Module,
    *inputs: PathLike,
    files_from: PathLike | None = None,
    output: PathLike | None = None,
    resume: bool = False,
    threshold: float | None = None,
    draws: int | None = None,
    scoring: Scoring = DEFAULT_SCORING,
    monitor: Monitor = LOG,
    choose_device: bool = False,
) -> Iterator[Prediction]:
    """Yields predictions as they come, and writes them to `output`, a CSV or a `.jsonl`.

    `files_from` is a text file of paths, or "-" for standard input. A file that cannot be scored
    goes to `monitor.skip`. With `resume`, what an earlier run scored is yielded first. A
    `threshold` forces the answer to be real or fake. `draws` overrides the model's number for this
    call. `choose_device` moves the model to where the command would run it without `--device`.
    """
    table = None if output is None else Table(output, Prediction._fields, "predict")

    def find() -> Paths:
        check_outputs([table.as_output()] if table else [], [*inputs, files_from])
        return find_images(*inputs, files_from=files_from)

    with scoring_ranks(scoring) as ranks:
        scorer = Scorer(model, scoring, draws)
        job = Job(scorer, scorer.judge(threshold), table, resume, ranks, monitor, choose_device)
        paths = job.find(find, *inputs, files_from)
        for _, row in job.rows("Scoring", paths, is_brief=len(paths) <= FEW_FILES):
            if row["error"] is None:
                prediction = Prediction(*(row[column] for column in Prediction._fields))
                prediction.reason = row["reason"]
                yield prediction
