"""What `predict` and `eval` share: every file's result in order, over all processes and runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import astuple, dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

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
from s2fnet.scoring.files import Scorer, Scoring, score, transform_for
from s2fnet.scoring.ledger import Ledger, Result, begun_on
from s2fnet.scoring.sheets import Row, Sheet
from s2fnet.verdicts.judge import Judge, Verdict


class Scored(NamedTuple):
    place: int  # in the job's paths
    format: str | None
    row: Row


def scoring_ranks(scoring: Scoring) -> AbstractContextManager[Ranks]:
    """A program with its own process group often scores in one process, while the others wait."""
    shared = not dist.is_initialized() if scoring.distributed is None else scoring.distributed
    return join_ranks(CPU) if shared else nullcontext(ALONE)  # only results travel


class _OnlyWarnings(Monitor):
    """For the scoring loop. The job itself reports results, once they are in order."""

    def __init__(self, inner: Monitor) -> None:
        self.inner = inner

    def warn(self, message: str) -> None:
        self.inner.warn(message)

    def skip(self, path: str, cause: str) -> None:
        pass


@dataclass
class Job:
    """Every process gets every result, and the first alone writes and reports them."""

    scorer: Scorer
    judge: Judge
    sheet: Sheet | None
    resume: bool
    ranks: Ranks
    monitor: Monitor
    chooses_device: bool = False

    def __post_init__(self) -> None:
        self.model, self.scoring = self.scorer.model, self.scorer.scoring
        if self.resume and (self.sheet is None or is_stream(self.sheet.path)):
            raise InputError("--resume needs an --output that is a file, to go on with")

    def require_one_job(self, *arguments: object) -> None:
        if self.ranks.size > 1:
            batch, output = self.scorer.batch_size, self.sheet and self.sheet.path
            self.ranks.require_agreement(
                (self._settings(), batch, self.chooses_device, repr(arguments), str(output)),
                "torchrun's processes were given different weights, paths or settings. To score "
                "apart in each, pass Scoring(distributed=False)",
            )

    def placed(self, is_brief: bool = False) -> AbstractContextManager[object]:
        """If the job chooses its device, this moves the model there. CUDA starts only if chosen."""
        if not self.chooses_device:
            return nullcontext()

        def choose() -> str:
            earlier = begun_on(self.sheet) if self.resume and self.sheet else None
            stays = is_brief if earlier is None else earlier == CPU.type
            return (CPU if stays else pick_device()).type

        kind = self.ranks.leader(choose)
        device = self.ranks.each(partial(pick_device, kind))[self.ranks.rank]
        self.model.to(device)
        return made_current(device)

    def results(
        self,
        task: str,
        paths: Paths,
        extend: Callable[[int, Row], Row] = lambda _, row: row,
        grouping: str = "",
    ) -> Iterator[Scored]:
        """`extend` completes a file's row. `grouping` is a digest of what it adds."""
        ranks, done, settings = self.ranks, 0, {}
        if self.sheet and ranks.leads:
            settings = {"files": [paths.digest(), grouping], **self._settings()}

        def publish(results: list[Result], is_new: bool) -> list[Scored]:
            scored = [
                Scored(i, None if r.logit is None else r.detail, extend(i, self._row(paths[i], r)))
                for i, r in enumerate(results, done)
            ]
            ranks.leader(partial(self._write, ledger, results if is_new else [], scored))
            return scored

        with Ledger(self.sheet if ranks.leads else None, settings) as ledger:
            ranks.leader(partial(ledger.open, self.resume))
            while results := ranks.leader(ledger.recall):
                yield from publish(results, is_new=False)
                done += len(results)
            if ranks.leads:
                if done:
                    self.monitor.note(f"Resuming after {done:,} of {len(paths):,} files")
                self.monitor.begin(task, len(paths), done)
            order, monitor = range(done, len(paths)), _OnlyWarnings(self.monitor)
            model, doubt = self.model, self.judge.doubt
            batches = score(
                model,
                paths,
                self.scoring,
                monitor,
                order,
                ranks=ranks,
                examine=doubt,
                draws=self.scorer.draws,
            )
            with closing(batches):
                while done < len(paths):
                    mine = islice(batches, 1)
                    results = ranks.gather(r for b in mine for r in _results_of(b, self.judge))
                    yield from publish(results, is_new=True)
                    done += len(results)

    def _write(self, ledger: Ledger, new: list[Result], scored: list[Scored]) -> None:
        if new:
            ledger.add(new)
        if self.sheet:
            ledger.write(self.sheet.lines(row for _, _, row in scored))
        for _, _, row in scored:
            if row["error"] is not None:
                self.monitor.skip(row["image"], row["error"])
        if new:
            self.monitor.advance(len(new))

    def _row(self, image: str, result: Result) -> Row:
        if result.logit is None:
            verdict, error = dict.fromkeys(Verdict._fields), result.detail
        else:
            verdict, error = self.judge.verdict(result.logit, result.doubt)._asdict(), None
        return {"image": image, "logit": result.logit, **verdict, "error": error}

    def _settings(self) -> dict[str, Any]:
        """All that can move a row. On a GPU the batch size can, in the last digits."""
        model, scoring, device = inside_wrappers(self.model), self.scoring, device_of(self.model)
        tensors = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        transform = scoring.transform or transform_for(model, None)
        own_name = getattr(transform, "__qualname__", type(transform).__name__)
        judge = self.judge
        return {
            "fused": getattr(model, "fused", None),
            "weights": digest_of([type(part).__name__ for part in model.modules()], tensors),
            "patches": repr(transform) if isinstance(transform, nn.Module) else own_name,
            "seed": int(scoring.seed),
            "draws": self.scorer.draws,
            "calibration": judge.scale and [astuple(judge.scale), judge.checks],
            "threshold": None if judge.has_thresholds else float(judge.cut),
            "precision": scoring.precision,
            "degrade": scoring.degrade and spelled_out(scoring.degrade),
            "device": device.type,
            "batch_size": None if device.type == "cpu" else self.scorer.batch_size,
        }


def _results_of(batch: Batch, judge: Judge) -> list[Result]:
    """In the order of the files."""
    results = {skipped.place: Result(None, skipped.cause) for skipped in batch.skipped}
    scores = map(Result, map(judge.logit, batch.data.tolist()), batch.formats, batch.doubts)
    results.update(zip(batch.indices, scores, strict=True))
    return [results[index] for index in sorted(results)]
