"""Flags that several commands share."""

__lazy_modules__ = [
    "s2f_kernels.precision",
    "s2fnet.cli.terminal",
    "s2fnet.checkpoints",
    "s2fnet.models.detector",
    "s2fnet.runtime.devices",
    "torch",
]

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from s2f_kernels.precision import without_tf32
from s2fnet.checkpoints import load
from s2fnet.cli.terminal import leads, say
from s2fnet.models.config import ModelFlags
from s2fnet.models.detector import Detector
from s2fnet.runtime import settings
from s2fnet.runtime.devices import made_current, pick_device

DEVICES = "cpu, cuda or cuda:N."

Device = Annotated[str | None, Option(help=DEVICES, show_default="the GPU, if there is one")]
Seed = Annotated[int, Option(help="Seed of the random choices.", min=0, max=2**32 - 1)]
Workers = Annotated[
    int | None,
    Option(help="Processes that decode images.", min=0, show_default="what cores and memory allow"),
]
Precision = Annotated[
    settings.Precision, Option(help="tf32 is fp32 with TensorFloat-32 in a GPU's convolutions.")
]
Fused = Annotated[bool, Option(help="Run our kernels, or else the same maths in plain PyTorch.")]
Weights = Annotated[
    Path | None,
    Option(help="A .safetensors or .pth checkpoint.", show_default="the built-in detector"),
]
Draws = Annotated[
    int | None,
    Option(
        help="Random sets of patches that a score averages.", min=1, show_default="the checkpoint's"
    ),
]
Threshold = Annotated[
    float | None,
    Option(
        help="Force two answers: fake at or above this probability, and else real.",
        min=0,
        max=1,
        show_default="the checkpoint's thresholds, or 0.5",
    ),
]
BatchSize = Annotated[
    int | None, Option(help="Images per batch.", min=1, show_default="8, on a GPU 32")
]
Resume = Annotated[
    bool, Option("--resume", help="Go on where the same command stopped writing --output.")
]
Real = Annotated[
    Path | None,
    Option(help="One folder of real images for all sets. Unlabelled images are then fake."),
]
DataRoot = Annotated[
    Path, Option(help="A folder or archive with real/ and fake/, or with one such set per child.")
]
Split = Annotated[str | None, Option(help="train, val or test.", show_default="test, or else val")]
ImageSize = Annotated[
    int | None,
    Option(
        help="Side of the two views: the mosaics of patches that the model sees.",
        min=1,
        show_default="the checkpoint's, or 256",
    ),
]
PatchPower = Annotated[
    int | None,
    Option(help="A view is 2^power patches wide.", show_default="the checkpoint's, or 3"),
]
RegionQuantile = Annotated[
    float | None,
    Option(
        help="Share of the drawn patches in each view.", show_default="the checkpoint's, or 1/3"
    ),
]

DEGRADATIONS = (
    "jpeg or webp (quality 95), blur (σ 1) or downsample (to 0.5). Another strength follows a "
    "colon, and commas make a chain, as in downsample:0.75,jpeg:75."
)


def view_flags(
    size: int | None, power: int | None, quantile: float | None, draws: int | None
) -> ModelFlags:
    return ModelFlags(image_size=size, patch_power=power, region_quantile=quantile, draws=draws)


@contextmanager
def process_on(device: str | None, precision: settings.Precision) -> Iterator[torch.device]:
    """A command owns its process, so it sets torch's switches, which is the fastest way."""
    chosen = pick_device(device)
    with made_current(chosen), without_tf32() if precision == "fp32" else nullcontext():
        yield chosen


@contextmanager
def loaded_model(
    weights: Path | None,
    device: str | None,
    flags: ModelFlags = ModelFlags(),  # noqa: B008
    precision: settings.Precision = "fp32",
    fused: bool = True,
) -> Iterator[Detector]:
    model = load(weights, fused)
    was_calibrated = model.calibration is not None
    model.config = flags.applied_to(model.config)
    if was_calibrated and model.calibration is None:
        model.calibration = None  # or it would warn again
        if leads():
            say(
                "warning: the checkpoint was calibrated for other patch settings, so its "
                "calibration and thresholds are not used",
                "yellow",
            )
    with process_on(device, precision) as chosen:
        yield model.to(chosen)
