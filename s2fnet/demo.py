"""A first look: a brief training on the fused kernels, and a step timed against the reference."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor

from s2fnet.data.datasets.classes import FAKE, REAL
from s2fnet.data.datasets.labelled import Labelled, find_labelled
from s2fnet.data.datasets.splits import TRAINING, VALIDATION
from s2fnet.models.networks import S2FNet
from s2fnet.plots import check_figure_path, save_figure
from s2fnet.plots.patches import plot_patches
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.monitor import LOG, Monitor
from s2fnet.runtime.settings import SEED, PathLike
from s2fnet.scoring.metrics import Metrics, measure
from s2fnet.scoring.scorer import Scorer
from s2fnet.training.feed import Feed
from s2fnet.training.medians import FEWEST_BATCHES
from s2fnet.training.recipe import Recipe
from s2fnet.training.trainer import Trainer

_STEPS, _BATCH_SIZE, _LEARNING_RATE = 48, 8, 1e-3
_MOST_HELD_OUT = 50  # per class
_TILE, _TILES = 48, 64


class Demo(NamedTuple):
    held_out: Metrics
    batch_size: int
    fused_seconds: float
    reference_seconds: float


def demonstrate(
    data: PathLike | None,
    picture: PathLike,
    device: torch.device,
    size: int = 256,
    monitor: Monitor = LOG,
) -> Demo:
    """Trains on the class folders in `data`, or else on a toy task, and draws `picture`."""
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(SEED)
        if data is None:
            monitor.note("A toy task: tiles of two photographs, against upsampled copies of them")
            example = _write_toy_task(Path(scratch))
            training, held_out = (find_labelled(scratch, split) for split in (TRAINING, VALIDATION))
        else:
            images = find_labelled(data, TRAINING, monitor)
            check_figure_path(picture, images.paths)
            monitor.note(images.describe(data))
            training, held_out = _split(images, data)
        recipe = Recipe(str(data), batch_size=_BATCH_SIZE, lr=_LEARNING_RATE, augment=False)
        trainer = Trainer(model := S2FNet(size=size).to(device), recipe)
        batches = _train(trainer, training, monitor)
        # So few steps leave BatchNorm's running statistics well behind the weights.
        trainer.settle(views for views, _ in batches[-FEWEST_BATCHES:])
        logits = np.full(len(held_out.paths), np.nan)
        monitor.begin("Scoring held-out images", len(logits))
        for batch in Scorer(trainer.model).score(held_out.paths, monitor):
            logits[batch.indices] = batch.data.numpy()
        if np.isnan(logits).all():
            raise InputError(f"{data}: none of the held-out images can be used")
        if data is not None:
            example = Path(held_out.paths[int(np.isnan(logits).argmin())])
        save_figure(plot_patches(example, model.transform(SEED)), picture)
        reference = Trainer(S2FNet(size=size, fused=False).to(device), recipe)
        views, labels = max(batches, key=lambda batch: len(batch[1]))
        seconds = [_time_step(timed, views, labels, monitor) for timed in (trainer, reference)]
    return Demo(measure(held_out.labels, logits), len(labels), *seconds)


def _write_toy_task(root: Path) -> Path:
    """Tiles that share no pixel, each with an upsampled copy. Returns one of the photographs."""
    photos = load_sample_images()
    tiles = [
        photo[top : top + _TILE, left : left + _TILE]
        for photo in photos.images
        for top in range(0, photo.shape[0] - _TILE + 1, _TILE)
        for left in range(0, photo.shape[1] - _TILE + 1, _TILE)
    ]
    # Upsampling leaves the sky as it was, so only the busiest tiles are used.
    tiles.sort(key=lambda tile: -np.abs(np.diff(tile.astype(int), axis=0)).sum())
    for number, tile in enumerate(tiles[:_TILES]):
        real = Image.fromarray(tile)
        fake = real.reduce(2).resize(real.size, Image.Resampling.BICUBIC)
        for name, image in (("0_real", real), ("1_fake", fake)):
            folder = root / ("val" if number % 4 == 1 else "train") / name
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{number}.png")
    return Path(photos.filenames[0])


def _split(images: Labelled, root: PathLike) -> tuple[Labelled, Labelled]:
    """Images to train on, and a fifth of each class to hold out."""
    random, training, held_out = np.random.RandomState(SEED), list[int](), list[int]()
    for label in (REAL, FAKE):
        members = random.permutation(np.flatnonzero(images.labels == label)).tolist()
        if len(members) < 2:
            raise InputError(f"{root}: the demo needs at least two real and two fake images")
        count = min(max(len(members) // 5, 1), _MOST_HELD_OUT)
        held_out += members[:count]
        training += members[count:][: _STEPS * _BATCH_SIZE]

    def subset(indices: list[int]) -> Labelled:
        return images._replace(
            paths=images.paths.select(np.array(indices)), labels=images.labels[indices]
        )

    return subset(training), subset(held_out)


def _train(trainer: Trainer, images: Labelled, monitor: Monitor) -> list[tuple[Tensor, np.ndarray]]:
    """Returns the views and labels that it learned from."""
    learned: list[tuple[Tensor, np.ndarray]] = []
    feed = Feed(images, trainer.views, trainer.recipe)
    monitor.begin("Training", _STEPS * _BATCH_SIZE)
    for epoch in range(_STEPS):
        for batch in feed.batches(epoch).load(workers=0):
            for skipped in batch.skipped if epoch == 0 else ():
                monitor.skip(skipped.path, skipped.cause)
            if len(labels := images.labels[batch.indices]):
                loss = trainer.step(batch.data, labels, len(labels), 1 - len(learned) / _STEPS)
                monitor.advance(_BATCH_SIZE, loss.item())
                learned.append((batch.data, labels))
            if len(learned) == _STEPS:
                return learned
    raise InputError(f"{trainer.recipe.train_root}: none of the images can be used")


def _time_step(trainer: Trainer, views: Tensor, labels: np.ndarray, monitor: Monitor) -> float:
    """The median seconds of three steps, after one to warm up."""
    seconds, name = [], "fused" if trainer.model.fused else "reference"
    monitor.begin(f"Timing the {name} model", 4 * len(labels))
    for _ in range(4):
        began = time.perf_counter()
        trainer.step(views, labels, len(labels)).item()  # waits for a GPU
        seconds.append(time.perf_counter() - began)
        monitor.advance(len(labels))
    return statistics.median(seconds[1:])
