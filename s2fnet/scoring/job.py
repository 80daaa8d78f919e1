"""What `predict` and `eval` share: every file's row in order, over all processes and runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from s2fnet.checkpoints.formats import digest_of
from s2fnet.data.datasets.paths import Paths
from s2fnet.data.loading.batch import Batch
from s2fnet.models.detector import inside_wrappers
from s2fnet.models.inference import device_of
from s2fnet.runtime.devices import CPU, made_current, pick_device
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.monitor import Monitor
from s2fnet.runtime.outputs import is_stream
from s2fnet.runtime.ranks import ALONE, Ranks, join_ranks
from s2fnet.runtime.settings import spelled_out
from s2fnet.scoring.output import FileScore, ImageRow, Table, Writer
from s2fnet.scoring.scorer import Scorer, Scoring, transform_for
from s2fnet.verdicts.judge import Judge, Verdict


def scoring_ranks(scoring: Scoring) -> AbstractContextManager[Ranks]:
    """A program with its own process group often scores in one process, while the others wait."""
    shared = not dist.is_initialized() if scoring.distributed is None else scoring.distributed
    return join_ranks(CPU) if shared else nullcontext(ALONE)  # only results travel


@dataclass
class Job:
    """Every process gets every row, and the first alone writes and reports them."""

    scorer: Scorer
    judge: Judge
    table: Table | None
    resume: bool
    ranks: Ranks
    monitor: Monitor
    chooses_device: bool

    def find[Found](self, search: Callable[[], Found], *arguments: object) -> Found:
        """The first process searches for all, once they agree on the job and these `arguments`."""
        output = self.table and self.table.path
        if self.resume and (output is None or is_stream(output)):
            raise InputError("--resume needs an --output that is a file, to go on with")
        if self.ranks.size > 1:
            texts = [*map(str, (output, *arguments))]
            self.ranks.require_agreement(
                (self._settings(), self.scorer.batch_size, self.chooses_device, texts),
                "torchrun's processes were given different weights, paths or settings. To score "
                "apart in each, pass Scoring(distributed=False)",
            )
        return self.ranks.leader(search)

    def rows(
        self,
        task: str,
        paths: Paths,
        extend: Callable[[int, ImageRow], ImageRow] = lambda _, row: row,
        grouping: str = "",
        is_brief: bool = False,
    ) -> Iterator[tuple[FileScore, ImageRow]]:
        """`extend` completes a file's row. `grouping` is a digest of what it adds."""
        ranks, done = self.ranks, 0

        def begin() -> None:
            if self.table:
                settings = {"files": [paths.digest(), grouping], **self._settings()}
                writer.open(self.table, settings, self.resume)

        def publish(scores: list[FileScore], is_new: bool) -> Iterator[tuple[FileScore, ImageRow]]:
            rows = [extend(i, self._row(paths[i], score)) for i, score in enumerate(scores, done)]
            ranks.leader(partial(self._write, writer, rows, scores if is_new else []))
            return zip(scores, rows, strict=True)

        with self._placed(is_brief), Writer() as writer:
            ranks.leader(begin)
            while scores := ranks.leader(writer.recall):
                yield from publish(scores, is_new=False)
                done += len(scores)
            if ranks.leads:
                if done:
                    self.monitor.note(f"Resuming after {done:,} of {len(paths):,} files")
                self.monitor.begin(task, len(paths), done)
            rest, check = range(done, len(paths)), self.judge.failed_check
            mine = self.scorer.score(
                paths, self.monitor, rest, ranks=ranks, check=check, report=False
            )
            with closing(mine):
                while done < len(paths):
                    scores = ranks.gather(self._next_scores(mine))
                    yield from publish(scores, is_new=True)
                    done += len(scores)

    def _placed(self, is_brief: bool) -> AbstractContextManager[object]:
        """If the job chooses its device, this moves the model there. CUDA starts only if chosen."""
        if not self.chooses_device:
            return nullcontext()

        def choose() -> str:
            earlier = self.table.begun_on() if self.resume and self.table else None
            stays = is_brief if earlier is None else earlier == CPU.type
            return (CPU if stays else pick_device()).type

        kind = self.ranks.leader(choose)
        device = self.ranks.each(partial(pick_device, kind))[self.ranks.rank]
        self.scorer.model.to(device)
        return made_current(device)

    def _next_scores(self, batches: Iterator[Batch]) -> Iterator[FileScore]:
        """Of one batch, if any is left, in the order of its files."""
        if batch := next(batches, None):
            scores = {skipped.place: FileScore(None, skipped.cause) for skipped in batch.skipped}
            logits = map(self.judge.logit, batch.data.tolist())
            scored = map(FileScore, logits, batch.formats, batch.failed_checks)
            scores.update(zip(batch.indices, scored, strict=True))
            yield from (scores[index] for index in sorted(scores))

    def _row(self, image: str, score: FileScore) -> ImageRow:
        if score.logit is None:
            verdict, error = dict.fromkeys(Verdict._fields), score.detail
        else:
            verdict, error = self.judge.verdict(score.logit, score.failed_check)._asdict(), None
        return {"image": image, "logit": score.logit, **verdict, "error": error}

    def _write(self, writer: Writer, rows: list[ImageRow], new: list[FileScore]) -> None:
        writer.write(rows, new)
        for row in rows:
            if row["error"] is not None:
                self.monitor.skip(row["image"], row["error"])
        if new:
            self.monitor.advance(len(new))

    def _settings(self) -> dict[str, Any]:
        """All that can move a row. On a GPU the batch size can, in the last digits."""
        scorer, scoring, judge = self.scorer, self.scorer.scoring, self.judge
        model, device = inside_wrappers(scorer.model), device_of(scorer.model)
        tensors = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        transform = scoring.transform or transform_for(model, None)
        own_name = getattr(transform, "__qualname__", type(transform).__name__)
        return {
            "fused": getattr(model, "fused", None),
            "weights": digest_of([type(part).__name__ for part in model.modules()], tensors),
            "patches": repr(transform) if isinstance(transform, nn.Module) else own_name,
            "seed": int(scoring.seed),
            "draws": scorer.draws,
            "calibration": judge.scale and [astuple(judge.scale), judge.checks],
            "threshold": None if judge.has_thresholds else float(judge.cut),
            "precision": scoring.precision,
            "degrade": scoring.degrade and spelled_out(scoring.degrade),
            "device": device.type,
            "batch_size": None if device.type == "cpu" else scorer.batch_size,
        }
