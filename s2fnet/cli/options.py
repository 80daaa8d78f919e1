"""Flags that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from s2fnet.cli.terminal import fail
from s2fnet.models.config import ModelFlags
from s2fnet.runtime import settings

if TYPE_CHECKING:
    import torch

    from s2fnet.models.detector import Detector

Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one")
]
Seed = Annotated[int, Option(help="Seed of the random choices.", min=0, max=2**32 - 1)]
Workers = Annotated[
    int | None,
    Option(help="Processes that decode images.", min=0, show_default="what cores and memory allow"),
]
Precision = Annotated[
    settings.Precision, Option(help="tf32 is fp32 with TensorFloat-32 in a GPU's convolutions.")
]
Fused = Annotated[
    bool, Option(help="Run the fused kernels, or else the slower reference operators.")
]
Weights = Annotated[Path | None, Option(help="A .safetensors or .pth checkpoint.")]
DataRoot = Annotated[
    Path, Option(help="One set, or a set per generator, in a folder or an archive.")
]
Split = Annotated[str | None, Option(help="train, val or test.", show_default="test, or else val")]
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


@contextmanager
def process_on(device: str | None, precision: settings.Precision) -> Iterator["torch.device"]:
    """A command owns its process, so it sets torch's switches, which is the fastest way."""
    from s2f_kernels.precision import without_tf32
    from s2fnet.runtime.devices import made_current, pick_device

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
) -> Iterator["Detector"]:
    if weights is None:
        fail(*_NO_WEIGHTS.splitlines())
    from s2fnet.models.checkpoint import load

    model = load(weights, fused)
    model.config = flags.applied_to(model.config)
    with process_on(device, precision) as chosen:
        yield model.to(chosen)
