"""`s2fnet eval` and `s2fnet calibrate`: the commands for images whose class is known."""

__lazy_modules__ = [
    "s2fnet.checkpoints",
    "s2fnet.cli.terminal",
    "s2fnet.scoring",
    "s2fnet.scoring.metrics",
    "s2fnet.scoring.scorer",
]

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, get_args

from typer import Option

from s2fnet.checkpoints import BUILTIN
from s2fnet.cli import options
from s2fnet.cli.terminal import leads, lines_of_table, out, say, terminal
from s2fnet.runtime.settings import MAX_ERROR, SEED
from s2fnet.runtime.text import number_cell, printable
from s2fnet.scoring import calibrating, evaluation
from s2fnet.scoring.metrics import Metrics
from s2fnet.scoring.scorer import Scoring
from s2fnet.verdicts.calibration import CheckName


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
    resume: options.Resume = False,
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
    flags = options.view_flags(image_size, patch_power, region_quantile, draws)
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


def calibrate(
    data_root: options.DataRoot,
    weights: options.Weights = None,
    output: Annotated[Path, Option(help="The new checkpoint.")] = Path(
        "outputs/calibrated.safetensors"
    ),
    draws: options.Draws = None,
    max_error: Annotated[
        float, Option(help="The share of each class that may get the wrong verdict.")
    ] = MAX_ERROR,
    degrade: Annotated[
        list[str] | None,
        Option(help=f"Keep to --max-error after this too. Repeatable: {options.DEGRADATIONS}"),
    ] = None,
    unchecked: Annotated[
        list[str] | None,
        Option(
            help="Turn off this check for lost evidence, for a model that was trained on such "
            f"images: {', '.join(get_args(CheckName))}."
        ),
    ] = None,
    split: options.Split = None,
    real: options.Real = None,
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
    """Fit a detector's verdicts to your own images.

    This writes a checkpoint with the same weights, and with new probabilities and thresholds for
    unsure. Use images that training never saw, in folders named real and fake.
    """
    flags = options.view_flags(image_size, patch_power, region_quantile, draws)
    with (
        terminal() as monitor,
        options.loaded_model(weights, device, flags, precision, fused) as model,
    ):
        calibrating.check_output(output, weights or BUILTIN)
        result = calibrating.calibrate(
            model,
            data_root,
            output=output,
            max_error=max_error,
            degrade=degrade or (),
            unchecked=unchecked or (),
            split=split,
            real=real,
            scoring=Scoring(seed, precision, None, batch_size, num_workers),
            monitor=monitor,
        )
    if leads():
        scale = result.calibration.scales[-1]
        limits = f"real below {scale.real_below:.4f}, fake above {scale.fake_above:.4f}"
        say(f"With {scale.draws} draw(s): {limits}, and else unsure", console=out)
        _show_decided("condition", result.conditions.items())
        say(f"Wrote {output}. These figures are from the fitted images: test it on others")
        # Under torchrun, another process may have met them.
        monitor.skipped = max(metrics.skipped for metrics in result.conditions.values())
        monitor.fail_if_skipped()


def _show(result: evaluation.Evaluation) -> None:
    rows = [["testset", "real", "fake", "skip", "acc", "AP", "r_acc", "f_acc", "AUC"]]
    rows[0] += ["TPR@1%", "TPR@5%"]
    for name, m in result.rows():
        counts = map(str, (m.real, m.fake, m.skipped))
        shares = _cells_of(*m.fractions, m.auc, m.tpr_at_1, m.tpr_at_5)
        rows.append([printable(name), *counts, *shares])
    for line in lines_of_table(rows):
        say(line, console=out)
    if result.reasons is not None:
        out.print()
        _show_decided("testset", [*result.sets.items(), ("all", result.pooled)])
        for reason, count in result.reasons.items():
            say(f"{count:,} unsure: {reason}", console=out)


def _show_decided(heading: str, named: Iterable[tuple[str, Metrics]]) -> None:
    rows = [[heading, "decided", "wrong/decided", "real as fake", "fake as real"]]
    rows += ([printable(n), *_cells_of(m.decided, m.wrong, m.r_wrong, m.f_wrong)] for n, m in named)
    for line in lines_of_table(rows):
        say(line, console=out)


def _cells_of(*shares: float | None) -> list[str]:
    return [number_cell(share, 4) or "-" for share in shares]
