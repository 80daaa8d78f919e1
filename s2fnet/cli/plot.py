"""`s2fnet plot`."""

__lazy_modules__ = [
    "matplotlib.figure",
    "s2fnet.cli.terminal",
    "s2fnet.checkpoints",
    "s2fnet.models.networks",
    "s2fnet.plots",
    "s2fnet.plots.curves",
    "s2fnet.plots.masks",
    "s2fnet.plots.patches",
    "s2fnet.plots.sample",
    "s2fnet.plots.spectrum",
    "s2fnet.plots.texture",
    "s2fnet.plots.tsne",
]

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from matplotlib.figure import Figure
from typer import Option

from s2fnet.checkpoints import load
from s2fnet.cli import options
from s2fnet.cli.terminal import Terminal, say, terminal
from s2fnet.models.networks import build
from s2fnet.plots import check_figure_path, save_figure
from s2fnet.plots.curves import plot_curves
from s2fnet.plots.masks import plot_masks
from s2fnet.plots.patches import plot_patches
from s2fnet.plots.sample import Sample
from s2fnet.plots.spectrum import plot_spectrum
from s2fnet.plots.texture import plot_texture
from s2fnet.plots.tsne import plot_tsne
from s2fnet.runtime.settings import PLOTTED_IMAGES, SEED

app = typer.Typer(
    help="Draw the paper's figures from your images and weights.", no_args_is_help=True
)

Picture = Annotated[Path, Option(help="The picture: .png, .pdf, .svg and so on.")]
Limit = Annotated[int, Option(help="Most images drawn from each class of each set.", min=1)]


@contextmanager
def _drawing(output: Path, *inputs: Path | None) -> Iterator[Terminal]:
    with terminal() as monitor:
        check_figure_path(output, inputs)
        yield monitor
    monitor.fail_if_missing()


def _sample(output: Path, *arguments: Any) -> Sample:
    sample = Sample(*arguments)
    check_figure_path(output, sample.paths)
    return sample


def _save(figure: Figure, output: Path) -> None:
    save_figure(figure, output)
    say(f"Wrote {output}")


@app.command()
def patches(
    image: Annotated[Path, Option("--input", help="An image.")],
    output: Picture = Path("outputs/patches.png"),
    weights: Annotated[
        Path | None, Option(help="Take this checkpoint's patch settings, and not the paper's.")
    ] = None,
    seed: options.Seed = SEED,
    image_size: options.ImageSize = None,
    patch_power: options.PatchPower = None,
    region_quantile: options.RegionQuantile = None,
) -> None:
    """The patches chosen from an image, and its two mosaics."""
    flags = options.view_flags(image_size, patch_power, region_quantile, None)
    with _drawing(output, image, weights):
        config = flags.applied_to(load(weights).config) if weights else flags.new_config()
        _save(plot_patches(image, build(config).transform(seed)), output)


@app.command()
def spectrum(
    data_root: options.DataRoot,
    output: Picture = Path("outputs/spectrum.png"),
    crop: Annotated[int, Option(help="Side of each image's central square.", min=2)] = 256,
    split: options.Split = None,
    limit: Limit = PLOTTED_IMAGES,
    seed: options.Seed = SEED,
    num_workers: options.Workers = None,
) -> None:
    """Mean spectra of real and fake images (Figures 1 and 4)."""
    with _drawing(output) as monitor:
        sample = _sample(output, data_root, limit, seed, num_workers, monitor, split)
        _save(plot_spectrum(sample, crop), output)


@app.command()
def texture(
    data_root: options.DataRoot,
    output: Picture = Path("outputs/texture.png"),
    split: options.Split = None,
    limit: Limit = PLOTTED_IMAGES,
    seed: options.Seed = SEED,
    num_workers: options.Workers = None,
) -> None:
    """The patches' entropy and texture (Figures 2 and 3)."""
    with _drawing(output) as monitor:
        sample = _sample(output, data_root, limit, seed, num_workers, monitor, split)
        _save(plot_texture(sample), output)


@app.command()
def masks(weights: options.Weights = None, output: Picture = Path("outputs/masks.png")) -> None:
    """The learned frequency masks (Figures 6 and 8)."""
    with _drawing(output, weights), options.loaded_model(weights, "cpu") as model:
        _save(plot_masks(model), output)


@app.command()
def tsne(
    data_root: options.DataRoot,
    weights: options.Weights = None,
    output: Picture = Path("outputs/tsne.png"),
    split: options.Split = None,
    limit: Limit = PLOTTED_IMAGES,
    seed: options.Seed = SEED,
    device: options.Device = None,
    num_workers: options.Workers = None,
) -> None:
    """A t-SNE map of the model's features (Figure 9)."""
    with _drawing(output, weights) as monitor, options.loaded_model(weights, device) as model:
        sample = _sample(output, data_root, limit, seed, num_workers, monitor, split)
        _save(plot_tsne(model, sample), output)


@app.command()
def curves(
    run: Annotated[
        list[Path], Option(help="The --output-dir of a run. Repeat it to compare runs.")
    ],
    output: Picture = Path("outputs/curves.png"),
) -> None:
    """Loss, accuracy and average precision by epoch."""
    with _drawing(output, *run):
        _save(plot_curves(*run), output)
