"""Times the commands on this machine: `python -m bench.pipeline`.

Each rate is a whole call of the job, from listing the files to its last output, without Python's
imports. Its baseline is measured in the same process, just before and just after.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from s2fnet import Monitor, S2FNet, Scoring, evaluate, explain, load, predict_files, train
from s2fnet.cli.terminal import out, table
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.datasets.labelled import find_labelled
from s2fnet.data.datasets.splits import TRAINING
from s2fnet.memory import keep_freed_memory
from s2fnet.runtime.devices import pick_device
from s2fnet.runtime.precision import float32_mode
from s2fnet.training.feed import Feed
from s2fnet.training.recipe import Recipe
from s2fnet.training.trainer import Trainer

IMAGES = 1000
# Height, width: near the shares of the paper's test sets, and ImageNet's usual size.
SIZES = [(256, 256)] * 5 + [(375, 500)] * 2 + [(512, 512)] * 2 + [(1024, 1024)]


def write_set(root, count, sizes):
    """Crops of two photographs: the real class as JPEG, the fake as PNG. Repeats are links."""
    mirror = (0, 900), (0, 700), (0, 0)
    photos = [np.pad(photo, mirror, "reflect") for photo in load_sample_images().images]
    draws, distinct = np.random.RandomState(0), 4 * len(sizes)
    for name, suffix in (("0_real", "jpg"), ("1_fake", "png")):
        (folder := root / name).mkdir(parents=True)
        for index in range(count // 2):
            path = folder / f"{index:06}.{suffix}"
            if index >= distinct:
                os.link(folder / f"{index % distinct:06}.{suffix}", path)
                continue
            (height, width), (top, left) = sizes[index % len(sizes)], draws.randint(300, size=2)
            photo = photos[index // len(sizes) % 2]
            Image.fromarray(photo[top : top + height, left : left + width]).save(path, quality=90)
    return root


def seconds(function):
    began = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def per_image(function, batch, device, samples=3):
    """The median seconds per image of a call on a batch that is on the device already."""
    repeats = 1 if device.type == "cpu" else 20
    times = [seconds(lambda: [function() for _ in range(repeats)]) for _ in range(1 + samples)]
    return statistics.median(times[1:]) / repeats / batch


def decoding(root, cores=1):
    """Seconds per image of Pillow alone. It releases the GIL, so threads use all the cores."""

    def decode(path):
        with Image.open(path) as image:
            image.load()

    paths = list(find_images(root))[::3]  # 3 shares no factor with the cycle of sizes
    with ThreadPoolExecutor(cores) as pool:
        return seconds(lambda: list((pool.map if cores > 1 else map)(decode, paths))) / len(paths)


def against(baseline, job):
    """Seconds per image: the baseline's, and the job's."""
    before, taken = baseline(), seconds(job) / IMAGES
    return (before + baseline()) / 2, taken


def rate_row(name, baseline, taken):
    return name, f"{baseline / taken:.0%}: {1 / taken:,.1f} of {1 / baseline:,.1f} images/s"


def random_views(batch, device):
    return torch.randint(256, (batch, 2, 3, 256, 256), dtype=torch.uint8, device=device)


def help_rows(root, device):
    for words in ("--help", "train --help"):
        command = [sys.executable, "-m", "s2fnet", *words.split()]
        run = partial(subprocess.run, command, check=True, capture_output=True)
        taken = statistics.median(seconds(run) for _ in range(5))
        yield f"s2fnet {words}", f"{taken:.2f} s"


def loader_rows(root, device):
    recipe, views = Recipe(str(root), augment=False), S2FNet().transform()

    def read():
        for batch in Feed(find_labelled(root, TRAINING), views, recipe).batches(1).load(workers=1):
            assert not batch.skipped

    yield rate_row(
        "one worker, as a share of Pillow's rate", *against(lambda: decoding(root), read)
    )


def packed(root, kind):
    """The folder itself, or its files in an archive, in path order and without links."""
    path = root.with_suffix(f".{kind}")
    if kind == "loose" or path.exists():
        return root if kind == "loose" else path
    zipped = partial(zipfile.ZipFile, compression=zipfile.ZIP_DEFLATED)
    with (zipped if kind == "zip" else partial(tarfile.open, dereference=True))(
        path, "w"
    ) as archive:
        for file in find_images(root):
            (archive.write if kind == "zip" else archive.add)(file, os.path.relpath(file, root))
    return path


def scoring_rows(name, root, device):
    model, cores = S2FNet().to(device).eval(), joblib.cpu_count()
    views = random_views(8 if device.type == "cpu" else 32, device)

    def allowed():
        with torch.no_grad(), float32_mode("fp32", device, model.runs_fused(device)):
            computing = per_image(lambda: model(views), len(views), device, samples=12)
        # On the CPU the two share the cores; with a GPU they overlap.
        return (sum if device.type == "cpu" else max)([computing, decoding(root, cores)])

    def job(source):
        options = {"output": root.parent / f"{name}.csv", "monitor": Quiet()}
        list((predict_files if name == "predict" else evaluate)(model, source, **options))

    for kind in ("loose", "zip", "tar"):
        times = against(allowed, partial(job, packed(root, kind)))
        yield rate_row(f"{name}, {kind}, as a share of decoding plus the model", *times)


def builtin_rows(root, device):
    model, first = load().to(device), find_images(root)[0]
    for draws in (model.config.draws, 8):
        model.config = replace(model.config, draws=draws)
        taken = seconds(lambda: deque(predict_files(model, root, monitor=Quiet()), maxlen=0))
        yield f"predict, the built-in detector, {draws} draws", f"{IMAGES / taken:.1f} images/s"
    yield "explain, the built-in detector", f"{seconds(partial(explain, model, first)):.2f} s"


def train_rows(root, device):
    recipe = Recipe(str(root))
    trainer = Trainer(S2FNet().to(device), recipe)
    views, labels = random_views(recipe.batch_size, device), np.arange(recipe.batch_size) % 2

    def bare():
        return per_image(lambda: trainer.step(views, labels, len(labels)), len(labels), device)

    def job():
        train(root.parent / "run", train_root=root, epochs=1, device=device, monitor=Quiet())

    yield rate_row("train, as a share of the bare step's rate", *against(bare, job))


class Quiet(Monitor):
    def warn(self, message):
        pass


class FirstStep(Quiet):
    def advance(self, images, loss=None):
        raise KeyboardInterrupt


def probe(job, root):
    """Runs in a fresh process, with a small model so that the cost per file shows."""
    keep_freed_memory()
    model = S2FNet(size=4, grid=1, lfa="none", channels=8).eval()
    options = {
        "output": f"{root}.{job}.csv",
        "monitor": Quiet(),
        "scoring": Scoring(batch_size=256),
    }
    began = time.perf_counter()
    if job == "train":
        with contextlib.suppress(KeyboardInterrupt):
            train(f"{root}.run", train_root=root, image_size=64, device="cpu", monitor=FirstStep())
    elif job == "eval":
        evaluate(model, root, **options)
    elif job == "listed":
        deque(predict_files(model, files_from=f"{root}.txt", **options), maxlen=0)
    else:
        deque(predict_files(model, root, **options), maxlen=0)
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps([time.perf_counter() - began, int(peak) * 1024]))


def many_files(root, count):
    """Two flat folders of hard links to tiny images, and a shuffled list of them."""
    if root.exists():
        return root
    names = []
    for number in range(count):
        names.append(f"{root}/{number % 2}_{('real', 'fake')[number % 2]}/image_{number:09}.bmp")
        if number % 50_000 < 2:  # a file system limits the links to one file
            Path(names[-1]).parent.mkdir(parents=True, exist_ok=True)
            Image.effect_noise((16, 16), 50).convert("RGB").save(names[-1])
        else:
            os.link(names[-3], names[-1])
    random.Random(0).shuffle(names)
    Path(f"{root}.txt").write_text("\n".join(names))
    return root


def scale_rows(job, root, device):
    counts, results = (100_000, 1_000_000), []
    for count in counts:
        files = many_files(root.parent / f"files_{count}", count)
        code = f"from bench.pipeline import probe; probe({job!r}, {str(files)!r})"
        began = time.perf_counter()
        reported = json.loads(subprocess.check_output([sys.executable, "-c", code]))
        results.append((time.perf_counter() - began, *reported))
    (short, short_job, small), (long, long_job, large) = results
    name = {"train": "train to its first step", "listed": "predict --files-from"}.get(job, job)
    title, each = f"{name}, 100,000 to 1,000,000 files", (large - small) / (counts[1] - counts[0])
    times = f"{short:.1f} to {long:.1f} s; without imports {short_job:.1f} to {long_job:.1f} s"
    yield title, f"{long / short:.1f}× as long: {times}"
    yield title, f"{each:.0f} bytes per further file: {small >> 20} to {large >> 20} MiB"


PARTS = {
    "help": help_rows,
    "loader": loader_rows,
    "predict": partial(scoring_rows, "predict"),
    "eval": partial(scoring_rows, "eval"),
    "builtin": builtin_rows,
    "train": train_rows,
    **{f"scale-{job}": partial(scale_rows, job) for job in ("predict", "listed", "eval", "train")},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    keep_freed_memory()  # as the commands do, and for the baselines too
    device = pick_device(arguments.device)
    shown = table(f"on {device}, {joblib.cpu_count()} cores", "measured", names=2)
    with tempfile.TemporaryDirectory() as scratch:
        root = write_set(Path(scratch) / "mixed", IMAGES, SIZES)
        for part in arguments.only:
            for cells in PARTS[part](root, device):
                shown.add_row(*cells)
    out.print(shown)


if __name__ == "__main__":
    main()
