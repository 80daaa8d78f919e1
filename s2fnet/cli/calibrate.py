"""`s2fnet calibrate`."""

__lazy_modules__ = [
    "s2fnet.cli.terminal",
    "s2fnet.cli.verdicts",
    "s2fnet.checkpoints",
    "s2fnet.scoring",
    "s2fnet.scoring.files",
]

from pathlib import Path
from typing import Annotated, get_args

from typer import Option

from s2fnet.checkpoints import BUILTIN
from s2fnet.cli import options
from s2fnet.cli.terminal import leads, out, say, terminal
from s2fnet.cli.verdicts import show_decided
from s2fnet.models.config import ModelFlags
from s2fnet.runtime.settings import MAX_ERROR, SEED, Check
from s2fnet.scoring import calibrating
from s2fnet.scoring.files import Scoring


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
            f"images: {', '.join(get_args(Check))}."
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
    flags = ModelFlags(
        image_size=image_size, patch_power=patch_power, region_quantile=region_quantile, draws=draws
    )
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
        show_decided("condition", result.conditions.items())
        say(f"Wrote {output}. These figures are from the fitted images: test it on others")
        # Under torchrun, another process may have met them.
        monitor.skipped = max(metrics.skipped for metrics in result.conditions.values())
        monitor.fail_if_skipped()
