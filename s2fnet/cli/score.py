"""`s2fnet eval` and `s2fnet predict`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from s2fnet.cli import options
from s2fnet.cli.terminal import fail, out, say, table, terminal
from s2fnet.models.config import ModelFlags
from s2fnet.runtime.settings import SEED, THRESHOLD, Degradation
from s2fnet.runtime.text import number_cell, printable

Threshold = Annotated[
    float, Option(help="An image is fake at or above this probability.", min=0, max=1)
]
BatchSize = Annotated[
    int | None, Option(help="Images per batch.", min=1, show_default="8, on a GPU 32")
]


def evaluate(
    data_root: options.DataRoot,
    weights: options.Weights = None,
    name: Annotated[str, Option(help="The model's name in the summary's title.")] = "S2F-Net",
    output: Annotated[Path, Option(help="CSV with a row per image.")] = Path(
        "outputs/eval_predictions.csv"
    ),
    summary: Annotated[Path, Option(help="CSV with a row per set.")] = Path(
        "outputs/eval_summary.csv"
    ),
    degrade: Annotated[
        Degradation | None, Option(help="First apply JPEG 95, blur with σ 1, or halve the size.")
    ] = None,
    threshold: Threshold = THRESHOLD,
    seed: options.Seed = SEED,
    image_size: options.ImageSize = None,
    patch_power: options.PatchPower = None,
    region_quantile: options.RegionQuantile = None,
    precision: options.Precision = "fp32",
    batch_size: BatchSize = None,
    device: options.Device = None,
    fused: options.Fused = True,
    num_workers: options.Workers = None,
) -> None:
    """Measure accuracy and average precision on each generator's images."""
    flags = ModelFlags(
        image_size=image_size, patch_power=patch_power, region_quantile=region_quantile
    )
    with (
        terminal() as monitor,
        options.loaded_model(weights, device, flags, precision, fused) as model,
    ):
        _protect(weights, output, summary)
        from s2fnet.scoring import evaluation
        from s2fnet.scoring.files import Scoring

        result = evaluation.evaluate(
            model,
            data_root,
            output=output,
            summary=summary,
            name=name,
            threshold=threshold,
            scoring=Scoring(seed, precision, degrade, batch_size, num_workers),
            monitor=monitor,
        )
    shown = table("testset", "real", "fake", "skipped", "accuracy", "AP", "r_acc", "f_acc")
    for index, (testset, metrics) in enumerate(result.rows(), 1):
        counts = map(str, (metrics.real, metrics.fake, metrics.skipped))
        fractions = (number_cell(value, 4) for value in metrics.fractions)
        shown.add_row(
            printable(testset), *counts, *fractions, end_section=index == len(result.sets)
        )
    out.print(shown)
    say(f"Wrote {output} and {summary}")
    monitor.fail_if_skipped()


def predict(
    paths: Annotated[list[Path] | None, Argument(help="The same as --input.")] = None,
    inputs: Annotated[
        list[Path] | None, Option("--input", help="A file, or a folder to search recursively.")
    ] = None,
    weights: options.Weights = None,
    output: Annotated[Path | None, Option(help="Write a CSV, instead of printing.")] = None,
    print_each: Annotated[
        bool, Option("--print-each", help="Print each result with --output too.")
    ] = False,
    threshold: Threshold = THRESHOLD,
    seed: options.Seed = SEED,
    image_size: options.ImageSize = None,
    patch_power: options.PatchPower = None,
    region_quantile: options.RegionQuantile = None,
    precision: options.Precision = "fp32",
    batch_size: BatchSize = None,
    device: options.Device = None,
    fused: options.Fused = True,
    num_workers: options.Workers = None,
) -> None:
    """Give each image in files or folders its probability of being generated."""
    sources = [*(inputs or ()), *(paths or ())]
    if not sources:
        fail("name a file or a folder to score, with --input")
    printing = print_each or output is None
    flags = ModelFlags(
        image_size=image_size, patch_power=patch_power, region_quantile=region_quantile
    )
    with (
        terminal(bar=not (printing and out.is_terminal)) as monitor,
        options.loaded_model(weights, device, flags, precision, fused) as model,
    ):
        _protect(weights, output)
        from s2fnet.scoring.files import Scoring
        from s2fnet.scoring.prediction import predict_files

        scoring = Scoring(seed, precision, None, batch_size, num_workers)
        verdicts = {"real": 0, "fake": 0}
        for image, probability, verdict in predict_files(
            model, *sources, output=output, threshold=threshold, scoring=scoring, monitor=monitor
        ):
            verdicts[verdict] += 1
            if printing:
                typer.echo(f"{number_cell(probability)}  {verdict}  {printable(image)}")
    written = f". Wrote {output}" if output else ""
    say(f"{verdicts['real']} real, {verdicts['fake']} fake, {monitor.skipped} skipped{written}")
    monitor.fail_if_skipped()


def _protect(weights: Path | None, *outputs: Path | None) -> None:
    """A slip such as `--output *.png` must not cost an image or the weights."""
    from s2fnet.data.images import is_image

    taken = {weights and weights.resolve()}
    for path in filter(None, outputs):
        if path.resolve() in taken or (path.exists() and is_image(str(path))):
            fail(f"{path}: a CSV there would overwrite an image, the weights or the other CSV")
        taken.add(path.resolve())
