"""Small image files, and a monitor that remembers, for the tests of the jobs."""

import csv
import errno
import functools
import io
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.optim.swa_utils import update_bn

from s2fnet import Monitor, S2FNet
from s2fnet.verdicts.calibration import Calibration, Scale


def noise(seed=0, height=40, width=48, channels=3):
    return np.random.RandomState(seed).randint(256, size=(height, width, channels), dtype=np.uint8)


@functools.cache
def photograph(name="china"):
    """One of scikit-learn's two, resized so that its own JPEG blocks are gone. Do not change it."""
    from sklearn.datasets import load_sample_image  # most test processes can start without it

    return Image.fromarray(load_sample_image(f"{name}.jpg")).resize((480, 320))


def write_image(path, seed=0, smooth=False, size=(40, 48), file_format=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(noise(seed, *size))
    (image.reduce(2).resize(image.size) if smooth else image).save(path, file_format)
    return path


def write_set(root, real=4, fake=4, seed=0):
    """Noise is real, and upsampled noise is fake."""
    for label, (name, count) in enumerate((("0_real", real), ("1_fake", fake))):
        for index in range(count):
            write_image(root / name / f"{index:02}.png", [seed, label, index], smooth=label)
    return root


def write_bad_files(folder):
    """Returns each file's name, with a word of the cause it must be given."""
    whole = write_image(folder / "truncated.png")
    whole.write_bytes(whole.read_bytes()[:2000])
    (folder / "empty.jpg").touch()
    write_image(folder / "tiny.png", size=(1, 40))
    (folder / "dangling.png").symlink_to("nowhere")
    return {
        "truncated.png": "truncated",
        "empty.jpg": "empty",
        "tiny.png": "smaller than",
        "dangling.png": "No such file",
    }


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def unreadable(monkeypatch, name):
    """Folders of this name cannot be listed. Permissions would not hold back the root user."""

    def scandir(path, real=os.scandir):
        if not isinstance(path, int) and Path(path).name == name:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)


def png(seed=0):
    Image.fromarray(noise(seed)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_archive(path, members):
    """From names and bytes, in their order. The extension chooses the kind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def lively_model(size, **options):
    """With BatchNorm's initial statistics, a new model would give all images nearly one score."""
    model = S2FNet(size=size, **options)
    update_bn([torch.randint(256, (4, 2, 3, size, size), dtype=torch.uint8)], model)
    return model.eval()


def with_thresholds(model, real_below=0.3, fake_above=0.8, slope=2.0, offset=0.25, unchecked=()):
    scale = Scale(1, slope, offset, real_below, fake_above)
    model.calibration = Calibration((scale,), 0.05, unchecked=unchecked)
    return model


def read_csv(path):
    with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        return list(csv.reader(file))


class Recorder(Monitor):
    def __init__(self):
        self.skipped, self.warnings, self.notes = [], [], []

    def note(self, message):
        self.notes.append(message)

    def skip(self, path, cause):
        self.skipped.append((path, cause))

    def warn(self, message):
        self.warnings.append(message)


class After(Monitor):
    """Acts once so many batches, of training or validation, are done."""

    def __init__(self, batches, action):
        self.left, self.action = batches, action

    def advance(self, images, loss=None):
        self.left -= 1
        if self.left == 0:
            self.action()
