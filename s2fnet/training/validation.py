"""Scoring the validation images after an epoch, and judging epochs by them."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import takewhile

import numpy as np
from torch import nn

from s2fnet.data.datasets.labelled import Labelled
from s2fnet.runtime.ranks import RankMonitor
from s2fnet.scoring.metrics import measure
from s2fnet.scoring.scorer import Scorer
from s2fnet.training.folder import MetricsRow
from s2fnet.training.unreadable import require_usable


def validate(
    scorer: Scorer,
    images: Labelled,
    root: str,
    monitor: RankMonitor,
    stop: threading.Event,
    verify: bool,
) -> MetricsRow | None:
    """None if it was asked to stop. Each image is scored once, by one of the processes."""
    paths, labels, ranks = images.paths, images.labels, monitor.ranks
    mine = np.arange(len(paths))[ranks.share]
    monitor.begin("Validating", len(mine))

    def my_scores() -> Iterator[tuple[list[int], np.ndarray, list[str]]]:
        batches = scorer.score(paths, monitor, mine, verify=verify)
        with closing(batches), _evaluating(scorer.model):
            for batch in takewhile(lambda _: not stop.is_set(), batches):
                yield batch.indices, batch.data.numpy(), [*map(str, batch.skipped)]

    logits, skipped = np.full(len(paths), np.nan), []
    for indices, values, faults in ranks.gather(my_scores()):
        logits[indices] = values
        skipped += faults
    unscored = np.isnan(logits)
    if unscored.sum() > len(skipped):
        return None
    files, lost = (np.bincount(part, minlength=2) for part in (labels, labels[unscored]))
    require_usable(root, files, lost, "".join(skipped[-1:]))
    metrics = measure(labels, logits)
    losses = np.logaddexp(0, np.where(labels, -logits, logits)[~unscored])
    names = ("val_accuracy", "val_ap", "val_r_acc", "val_f_acc")
    return {
        "val_loss": float(losses.mean()),
        **dict(zip(names, metrics.fractions, strict=True)),
        "val_images": len(losses),
        "val_skipped": metrics.skipped,
    }


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train()  # which a module may have given effects of its own
        for part, training in modes.items():
            part.training = training


def is_best(row: MetricsRow, earlier: list[MetricsRow]) -> bool:
    return row.get("val_ap") is not None and all(_merit(row) > _merit(r) for r in earlier)


def _merit(row: MetricsRow) -> tuple[float, float]:
    """AP reaches 1 early on the training generator; the lower loss then decides."""
    return row["val_ap"] or 0.0, -(row["val_loss"] or 0.0)
