"""`s2fnet check`, and `s2fnet demo`, which starts with it."""

__lazy_modules__ = [
    "torch",
    "s2f_kernels",
    "s2fnet.cli.terminal",
    "s2fnet.demo",
    "s2fnet.plots",
    "s2fnet.scoring.trial",
]

from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from s2f_kernels import choices, selftest
from s2fnet.cli import options
from s2fnet.cli.terminal import FAILURE, fail, out, say, table, terminal
from s2fnet.demo import demonstrate
from s2fnet.plots import check_figure_path
from s2fnet.scoring.trial import check_workers


def check(device: options.Device = None) -> None:
    """Check the install, and print versions for a bug report.

    Each operator is compared with the same maths in plain PyTorch, in float64. Two files are then
    scored through worker processes. On a GPU it also lists the kernels that were timed there.
    """
    with terminal(), options.process_on(device, "fp32") as chosen:
        for name, version in selftest.versions().items():
            say(f"{name}: {version}", console=out)
        try:
            _show_checks(chosen)
        finally:
            if selftest.runs_gpu_kernels(chosen):
                _show_choices(chosen)


def _show_choices(device: torch.device) -> None:
    for work, choice in choices.stored(device).items():
        say(work, "bold", out)
        for line in choice.lines():
            say(f"  {line}", console=out)


def _show_checks(device: torch.device) -> None:
    checks = [*selftest.run_checks(device), check_workers(device)]
    shown = table(f"operator on {device}", "back end", "error", "limit", "", names=2)
    for result in checks:
        numbers = f"{result.error:.1e}", f"{result.tolerance:.0e}"
        shown.add_row(
            result.operator, result.backend, *numbers, "ok" if result.passed else "FAILED"
        )
    out.print(shown)
    if failed := [result for result in checks if not result.passed]:
        causes = (f"{result.operator}: {result.failure}" for result in failed if result.failure)
        lines = "\n".join(causes).splitlines()
        fail(f"{len(failed)} of {len(checks)} checks failed", *lines, code=FAILURE)


def demo(
    data: Annotated[
        Path | None, Option(help="Use these 0_real and 1_fake folders, and not the toy task.")
    ] = None,
    output: Annotated[Path, Option(help="Picture of an image and its mosaics.")] = Path(
        "outputs/demo.png"
    ),
    image_size: Annotated[int, Option(help="Side of the two views.", min=16, max=256)] = 256,
    device: options.Device = None,
) -> None:
    """Train briefly, and time a step against plain PyTorch.

    It first checks the kernels, and saves no weights.
    """
    with terminal() as monitor, options.process_on(device, "tf32") as chosen:
        check_figure_path(output)
        _show_checks(chosen)
        result = demonstrate(data, output, chosen, image_size, monitor)
    held_out, fused, reference = result.held_out, result.fused_seconds, result.reference_seconds
    meaning = "too brief to judge a detector" if data else "a toy task: this is not a detector"
    for line in (
        f"Held-out accuracy: {held_out.accuracy:.1%} of {held_out.real + held_out.fake} images "
        f"({meaning})",
        f"Training step of {result.batch_size} images: {1000 * fused:.1f} ms fused, "
        f"{1000 * reference:.1f} ms reference, {reference / fused:.1f}× as fast",
        f"An image and its two mosaics: {output}",
    ):
        say(line, "bold", out)
