"""Flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from s2fnet import settings
from s2fnet.cli.terminal import fail

if TYPE_CHECKING:
    from s2fnet.model import Detector

Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one")
]
Seed = Annotated[int, Option(help="Seed of the random choices.", min=0, max=2**32 - 1)]
Workers = Annotated[
    int | None, Option(help="Processes that decode images.", min=0, show_default="all cores")
]
Precision = Annotated[
    settings.Precision, Option(help="tf32 is fp32 with TensorFloat-32 in a GPU's convolutions.")
]
Weights = Annotated[Path | None, Option(help="A .safetensors or .pth checkpoint.")]
DataRoot = Annotated[Path, Option(help="One set, or a folder with a set per generator.")]
ImageSize = Annotated[
    int | None,
    Option(help="Side of the two views.", min=1, show_default="the checkpoint's, or 256"),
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

_NO_WEIGHTS = """--weights is needed: there are no built-in weights.
Train some:  s2fnet train --train-root DIR --val-root DIR --output-dir RUN
and pass RUN/model_best.safetensors. Or use those that the paper's authors publish:
weights/AiDet_FFT_8.pth in the GitHub repository lonely-boat11/S2F-Net."""


def load_model(
    weights: Path | None,
    device: str | None,
    image_size: int | None = None,
    patch_power: int | None = None,
    region_quantile: float | None = None,
) -> "Detector":
    if weights is None:
        fail(*_NO_WEIGHTS.splitlines())
    from s2fnet.checkpoint import load
    from s2fnet.devices import pick_device
    from s2fnet.patches import set_patches

    model = load(weights).to(pick_device(device))
    set_patches(model, image_size, patch_power, region_quantile)
    return model
