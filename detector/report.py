"""The model card's tables: checkpoints on the test repositories, in all and by source."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import logit

import s2fnet
from s2fnet.data.datasets.classes import CLASS_NAMES
from s2fnet.scoring.metrics import Metrics, answer_of, measure

CONDITIONS = {
    "as stored": None,
    "JPEG 90": "jpeg:90",
    "¾ size, then JPEG 75": "downsample:0.75,jpeg:75",
}
_FEWEST = 10  # images of a source, for a row of its own


class Scores(NamedTuple):
    """Of one checkpoint under one condition."""

    sources: np.ndarray
    labels: np.ndarray
    logits: np.ndarray
    answers: np.ndarray

    def measured(self, chosen: np.ndarray | slice = slice(None)) -> Metrics:
        return measure(self.labels[chosen], self.logits[chosen], answers=self.answers[chosen])


def score(root: Path, weights: Path, degrade: str | None) -> Scores:
    """`root` holds <repository>/<source>/<class>/<image>."""
    scoring, rows = s2fnet.Scoring(degrade=degrade), []
    for image, probability, answer in s2fnet.predict_files(
        s2fnet.load(weights), root, scoring=scoring
    ):
        *_, source, label, _ = Path(image).parts
        finite = logit(np.clip(probability, 1e-300, np.nextafter(1, 0)))
        rows.append((source, CLASS_NAMES.index(label), finite, answer_of(answer)))
    return Scores(*map(np.array, zip(*rows, strict=True)))


def report(root: Path, checkpoints: Sequence[Path]) -> str:
    return tables(
        {path.stem: [score(root, path, c) for c in CONDITIONS.values()] for path in checkpoints}
    )


def tables(scores: dict[str, list[Scores]]) -> str:
    """Verdicts by source are those of the first checkpoint, as stored."""
    figures = {"AUC": "{0.auc:.3f}", "images with a verdict": "{0.decided:.1%}"}
    figures |= {"real called fake": "{0.r_wrong:.1%}", "fake called real": "{0.f_wrong:.1%}"}
    overall = [
        [f"{name}: {figure}", *(form.format(each.measured()) for each in conditions)]
        for name, conditions in scores.items()
        for figure, form in figures.items()
    ]
    parts = [_table(["", *CONDITIONS], overall)]
    first = next(iter(scores.values()))[0]
    for label, kind in ((1, "generator"), (0, "real source")):
        names, counts = np.unique(first.sources[first.labels == label], return_counts=True)
        rows = [_row(source, label, scores) for source in names[counts >= _FEWEST]]
        parts.append(
            _table([kind, "images", "right", "wrong", *(f"AUC, {n}" for n in scores)], rows)
        )
    return "\n\n".join(parts)


def _row(source: str, label: int, scores: dict[str, list[Scores]]) -> list[str]:
    """Its AUC is against all images of the other class, under each condition in turn."""
    first = next(iter(scores.values()))[0]
    answers = first.answers[(first.sources == source) & (first.labels == label)]
    shares = (f"{np.mean(answers == answer):.0%}" for answer in (label, 1 - label))
    areas = (
        " / ".join(
            f"{s.measured((s.sources == source) | (s.labels != label)).auc:.2f}" for s in each
        )
        for each in scores.values()
    )
    return [source, str(len(answers)), *shares, *areas]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
