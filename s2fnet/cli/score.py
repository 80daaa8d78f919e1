"""`s2fnet eval` and `s2fnet predict`."""

__lazy_modules__ = [
    "s2fnet.cli.terminal",
    "s2fnet.cli.verdicts",
    "s2fnet.scoring",
    "s2fnet.scoring.files",
    "s2fnet.scoring.prediction",
]

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from s2fnet.cli import options
from s2fnet.cli.terminal import fail, leads, lines_of_table, out, say, terminal
from s2fnet.cli.verdicts import cells_of, say_how_to_read, show_decided, show_verdict
from s2fnet.models.config import ModelFlags
from s2fnet.runtime.settings import FEW_FILES, SEED
from s2fnet.runtime.text import printable
from s2fnet.scoring import evaluation
from s2fnet.scoring.files import Scoring
from s2fnet.scoring.prediction import predict_files

Resume = Annotated[
    bool, Option("--resume", help="Go on where the same command stopped writing --output.")
]


def evaluate(
    data_root: options.DataRoot,
    weights: options.Weights = None,
    split: options.Split = None,
    real: options.Real = None,
    name: Annotated[str, Option(help="The model's name in the summary's title.")] = "S2F-Net",
    output: Annotated[Path, Option(help="CSV or .jsonl with a row per image.")] = Path(
        "outputs/eval_predictions.csv"
    ),
    summary: Annotated[Path, Option(help="CSV with a row per set.")] = Path(
        "outputs/eval_summary.csv"
    ),
    degrade: Annotated[str | None, Option(help=f"First apply {options.DEGRADATIONS}")] = None,
    resume: Resume = False,
    threshold: options.Threshold = None,
    draws: options.Draws = None,
    seed: options.Seed = SEED,
    image_size: options.ImageSize = None,
    patch_power: options.PatchPower = None,
    region_quantile: options.RegionQuantile = None,
    precision: options.Precision = "fp32",
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    fused: options.Fused = True,
    num_workers: options.Workers = None,
) -> None:
    """Measure the detector on images whose class you know.

    Put them in folders named real and fake. A row shows a set's accuracy (acc; r_acc on real and
    f_acc on fake images), average precision (AP), area under the ROC curve (AUC), and the share of
    fakes that are found at 1% and 5% false alarms (TPR).
    """
    flags = ModelFlags(
        image_size=image_size, patch_power=patch_power, region_quantile=region_quantile, draws=draws
    )
    with (
        terminal() as monitor,
        options.loaded_model(weights, device or "cpu", flags, precision, fused) as model,
    ):
        result = evaluation.evaluate(
            model,
            data_root,
            split=split,
            real=real,
            output=output,
            summary=summary,
            resume=resume,
            name=name,
            threshold=threshold,
            scoring=Scoring(seed, precision, degrade, batch_size, num_workers),
            monitor=monitor,
            choose_device=not device,
        )
    if leads():
        _show(result)
        say(f"Wrote {output} and {summary}")
        monitor.fail_if_skipped()


def _show(result: evaluation.Evaluation) -> None:
    rows = [["testset", "real", "fake", "skip", "acc", "AP", "r_acc", "f_acc", "AUC"]]
    rows[0] += ["TPR@1%", "TPR@5%"]
    for name, m in result.rows():
        counts = map(str, (m.real, m.fake, m.skipped))
        shares = cells_of(*m.fractions, m.auc, m.tpr_at_1, m.tpr_at_5)
        rows.append([printable(name), *counts, *shares])
    for line in lines_of_table(rows):
        say(line, console=out)
    if result.reasons is not None:
        out.print()
        show_decided("testset", [*result.sets.items(), ("all", result.pooled)])
        for reason, count in result.reasons.items():
            say(f"{count:,} unsure: {reason}", console=out)


def predict(
    paths: Annotated[list[Path] | None, Argument(help="Images, folders or archives.")] = None,
    inputs: Annotated[
        list[Path] | None, Option("--input", help="Another way to name a path.")
    ] = None,
    files_from: Annotated[
        str | None, Option(metavar="FILE", help="A list with a path on each line; - is stdin.")
    ] = None,
    weights: options.Weights = None,
    output: Annotated[
        Path | None, Option(help="Write a CSV or a .jsonl, instead of printing.")
    ] = None,
    resume: Resume = False,
    print_each: Annotated[
        bool, Option("--print-each", help="Print each result with --output too.")
    ] = False,
    threshold: options.Threshold = None,
    draws: options.Draws = None,
    seed: options.Seed = SEED,
    image_size: options.ImageSize = None,
    patch_power: options.PatchPower = None,
    region_quantile: options.RegionQuantile = None,
    precision: options.Precision = "fp32",
    batch_size: options.BatchSize = None,
    device: Annotated[
        str | None,
        Option(help=options.DEVICES, show_default=f"a GPU, for more than {FEW_FILES} files"),
    ] = None,
    fused: options.Fused = True,
    num_workers: options.Workers = None,
) -> None:
    """Say whether each image is real or generated.

    A line has the probability that the image is generated, the verdict and the file. Where the
    verdict is unsure, the reason follows.
    """
    sources = [*(inputs or ()), *(paths or ())]
    if not sources and files_from is None:
        fail("name a file or a folder to score, as in: s2fnet predict photo.jpg")
    printing = leads() and (print_each or output is None)
    flags = ModelFlags(
        image_size=image_size, patch_power=patch_power, region_quantile=region_quantile, draws=draws
    )
    with (
        terminal(bar=not (printing and out.is_terminal)) as monitor,
        options.loaded_model(weights, device or "cpu", flags, precision, fused) as model,
    ):
        scoring = Scoring(seed, precision, None, batch_size, num_workers)
        verdicts, judge = Counter(real=0, fake=0), model.judge(threshold)
        for result in predict_files(
            model,
            *sources,
            files_from=files_from,
            output=output,
            resume=resume,
            threshold=threshold,
            scoring=scoring,
            monitor=monitor,
            choose_device=not device,
        ):
            verdicts[result.prediction] += 1
            if printing:
                show_verdict(*result, result.reason, judge.has_thresholds)
    if not leads():
        return
    written = f". Wrote {output}" if output else ""
    counts = ", ".join(f"{count} {name}" for name, count in verdicts.items())
    say(f"{counts}, {monitor.skipped} skipped{written}")
    if printing and judge.has_thresholds and verdicts.total():
        say_how_to_read()
    monitor.fail_if_skipped()
