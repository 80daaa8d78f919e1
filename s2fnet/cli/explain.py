"""`s2fnet explain`."""

__lazy_modules__ = [
    "s2fnet.cli.terminal",
    "s2fnet.cli.verdicts",
    "s2fnet.plots",
    "s2fnet.plots.explanation",
    "s2fnet.scoring",
]

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from s2fnet.cli import options
from s2fnet.cli.terminal import say, terminal
from s2fnet.cli.verdicts import say_how_to_read, show_verdict
from s2fnet.models.config import ModelFlags
from s2fnet.plots import check_figure_path, save_figure
from s2fnet.plots.explanation import plot_explanation
from s2fnet.runtime.settings import SEED
from s2fnet.scoring import explaining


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
    flags = ModelFlags(
        image_size=image_size, patch_power=patch_power, region_quantile=region_quantile, draws=draws
    )
    with terminal(), options.loaded_model(weights, device, flags, fused=fused) as model:
        check_figure_path(output, [image, weights])
        explanation = explaining.explain(model, image, threshold=threshold, seed=seed)
        is_calibrated = model.judge(threshold).has_thresholds
        show_verdict(str(image), *explanation.verdict, is_calibrated)
        save_figure(plot_explanation(explanation), output)
    say(f"Wrote {output}")
    if is_calibrated:
        say_how_to_read()
