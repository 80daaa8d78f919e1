"""`s2fnet train`."""

__lazy_modules__ = ["s2fnet.cli.terminal", "s2fnet.training.run", "s2fnet.training.train"]

import dataclasses
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from s2fnet.cli import options
from s2fnet.cli.terminal import say, terminal
from s2fnet.models.config import Lfa, Variant
from s2fnet.runtime.settings import CHECKPOINT_SECONDS
from s2fnet.training.recipe import Optimizer, Recipe, Schedule
from s2fnet.training.run import Stopped
from s2fnet.training.train import train as train_model


def train(
    context: typer.Context,
    train_root: Annotated[
        Path | None, Option(help="Training images, in class folders such as real and fake.")
    ] = None,
    val_root: Annotated[
        Path | None, Option(help="Validation images. Average precision on them picks model_best.")
    ] = None,
    output_dir: Annotated[Path, Option(help="The run's folder.")] = Path("outputs/train"),
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --output-dir, with its settings.")
    ] = False,
    pretrained: Annotated[
        Path | None, Option(help="Start from this checkpoint. It sets the variant.")
    ] = None,
    variant: Annotated[
        Variant | None,
        Option(
            help="LFA as in the paper, or (release) as in its authors' code.", show_default="paper"
        ),
    ] = None,
    groups: Annotated[int | None, Option(help="LFA's channel groups.", show_default="8")] = None,
    lfa: Annotated[
        Lfa | None, Option(help="The LFA branches that are on.", show_default="both")
    ] = None,
    channels: Annotated[
        int | None, Option(help="Channels of every convolution.", min=1, show_default="32")
    ] = None,
    epochs: Annotated[int, Option(help="Passes over the images.", min=1)] = Recipe.epochs,
    batch_size: Annotated[
        int, Option(help="Images per step, over all processes.", min=1)
    ] = Recipe.batch_size,
    lr: Annotated[float, Option(help="The learning rate.")] = Recipe.lr,
    weight_decay: Annotated[
        float, Option(help="Adam's L2 penalty, or SOAP's decay of the convs' weights.")
    ] = Recipe.weight_decay,
    optimizer: Annotated[
        Optimizer, Option(help="soap (arXiv 2409.11321) is slower per step, and needs fewer.")
    ] = Recipe.optimizer,
    schedule: Annotated[
        Schedule, Option(help="trapezoid raises the learning rate, holds it, and lowers it to 0.")
    ] = Recipe.schedule,
    clip: Annotated[float | None, Option(help="Shorten gradients to this norm.")] = None,
    average: Annotated[
        int | None, Option(help="Save the weights' average over about so many steps.", min=1)
    ] = None,
    balance: Annotated[
        bool, Option("--balance", help="Draw both classes alike in every format and size.")
    ] = False,
    epoch_size: Annotated[
        int | None, Option(help="Images drawn per epoch.", min=1, show_default="all")
    ] = None,
    decode_once: Annotated[
        int | None,
        Option(help="Decode each image once, and keep a window of this side on disk.", min=1),
    ] = None,
    augment: Annotated[bool, Option(help="Random JPEG and blur.")] = Recipe.augment,
    strong_augment: Annotated[
        bool,
        Option("--strong-augment", help="Frequent resizing, JPEG and WebP, in place of --augment."),
    ] = False,
    precision: options.Precision = Recipe.precision,
    seed: options.Seed = Recipe.seed,
    image_size: options.ImageSize = None,
    patch_power: options.PatchPower = None,
    region_quantile: options.RegionQuantile = None,
    draws: options.Draws = None,
    checkpoint_seconds: Annotated[
        float, Option(help="Time between checkpoints within an epoch.", min=0)
    ] = CHECKPOINT_SECONDS,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Log curves to the folder tensorboard of the run.")
    ] = False,
    device: options.Device = None,
    fused: options.Fused = True,
    num_workers: options.Workers = None,
) -> None:
    """Train a detector on your own images.

    The defaults are the recipe of the S²F-Net paper. It runs under torchrun too. LFA is the
    model's learnable frequency attention, which weighs its channels by their spectra.
    """
    # A default must not be taken for a wish to change a resumed run.
    sources = {f.name: context.get_parameter_source(f.name) for f in dataclasses.fields(Recipe)}
    given = {n: context.params[n] for n, s in sources.items() if s and s.name != "DEFAULT"}
    with (
        terminal() as monitor,
        options.process_on(device, precision) as chosen,
        _stop_on_signals() as (stop, received),
    ):
        try:
            train_model(
                output_dir,
                resume=resume,
                device=chosen,
                fused=fused,
                num_workers=num_workers,
                checkpoint_seconds=checkpoint_seconds,
                tensorboard=tensorboard,
                monitor=monitor,
                stop=stop,
                **given,
            )
        except Stopped as stopped:
            folder = shlex.quote(str(output_dir))
            say(f"{stopped}. To go on: s2fnet train --resume --output-dir {folder}")
            raise typer.Exit(128 + min(received, default=signal.SIGTERM)) from None
    monitor.fail_if_missing()


@contextmanager
def _stop_on_signals() -> Iterator[tuple[threading.Event, list[int]]]:
    stop, received = threading.Event(), list[int]()

    def handle(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # handlers can nest, and the event's lock cannot
            stop.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop, received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
