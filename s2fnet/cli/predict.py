"""`s2fnet predict` and `s2fnet explain`: the commands that give verdicts."""

__lazy_modules__ = [
    "s2fnet.cli.terminal",
    "s2fnet.plots",
    "s2fnet.plots.explanation",
    "s2fnet.scoring",
    "s2fnet.scoring.prediction",
    "s2fnet.scoring.scorer",
]

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo, style

from s2fnet.cli import options
from s2fnet.cli.terminal import fail, leads, out, say, terminal
from s2fnet.plots import check_figure_path, save_figure
from s2fnet.plots.explanation import plot_explanation
from s2fnet.runtime.settings import FEW_FILES, SEED
from s2fnet.runtime.text import number_cell, printable
from s2fnet.scoring import explaining
from s2fnet.scoring.prediction import predict_files
from s2fnet.scoring.scorer import Scoring

_COLOURS = {"real": "blue", "fake": "red", "unsure": "yellow"}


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
    resume: options.Resume = False,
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
    flags = options.view_flags(image_size, patch_power, region_quantile, draws)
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
                _show_verdict(*result, result.reason, judge.has_thresholds)
    if not leads():
        return
    written = f". Wrote {output}" if output else ""
    counts = ", ".join(f"{count} {name}" for name, count in verdicts.items())
    say(f"{counts}, {monitor.skipped} skipped{written}")
    if printing and judge.has_thresholds and verdicts.total():
        _say_how_to_read()
    monitor.fail_if_skipped()


def explain(
    image: Annotated[Path, Argument(help="An image.")],
    weights: options.Weights = None,
    output: Annotated[Path, Option(help="The picture: .png, .pdf, .svg and so on.")] = Path(
        "outputs/explain.png"
    ),
    threshold: options.Threshold = None,
    draws: options.Draws = None,
    seed: options.Seed = SEED,
    image_size: options.ImageSize = None,
    patch_power: options.PatchPower = None,
    region_quantile: options.RegionQuantile = None,
    device: Annotated[str, Option(help=options.DEVICES)] = "cpu",
    fused: options.Fused = True,
) -> None:
    """Show which parts of an image look generated."""
    flags = options.view_flags(image_size, patch_power, region_quantile, draws)
    with terminal(), options.loaded_model(weights, device, flags, fused=fused) as model:
        check_figure_path(output, [image, weights])
        explanation = explaining.explain(model, image, threshold=threshold, seed=seed)
        is_calibrated = explanation.judge.has_thresholds
        _show_verdict(str(image), *explanation.verdict, is_calibrated)
        save_figure(plot_explanation(explanation), output)
    say(f"Wrote {output}")
    if is_calibrated:
        _say_how_to_read()


def _show_verdict(
    image: str, probability: float, prediction: str, reason: str | None, may_be_unsure: bool
) -> None:
    word = prediction.ljust(max(map(len, _COLOURS)) if may_be_unsure else 0)
    answer = style(word, _COLOURS[prediction], bold=True)  # plain in a pipe
    why = f"  ({reason})" if reason else ""
    echo(f"{number_cell(probability)}  {answer}  {printable(image)}{why}")


def _say_how_to_read() -> None:
    say("The number is the probability that the image is generated, from 0 to 1.", "dim")
    say("A verdict can be wrong, and is no proof about anyone's work.", "dim")
