"""The listed images, and fetching them from the repositories that hold them."""

import csv
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rich.progress import track

from s2fnet.runtime.outputs import atomic_write

LISTS = Path(__file__).parent


class Listed(NamedTuple):
    split: str
    repository: str
    source: str  # a generator, or a set of real images
    label: str
    blob: str  # git's hash of the file
    format: str

    def path(self, data: Path) -> Path:
        folder = data / self.split / self.repository.replace("/", "+") / self.source / self.label
        return folder / f"{self.blob}.{self.format.lower()}"


def listed(lists: Path = LISTS) -> list[Listed]:
    def rows(name: str) -> list[dict[str, str]]:
        with (lists / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    splits = {row["repository"]: row["split"] for row in rows("sources.tsv")}
    return [Listed(splits[row["repository"]], **row) for row in rows("images.tsv")]


def fetch(images: list[Listed], data: Path) -> list[str]:
    """Writes the images that are not there yet. Returns the repositories that lacked some."""
    wanted = defaultdict(list)
    for image in images:
        if not image.path(data).exists():
            wanted[image.repository].append(image)
    for repository, its_images in track(wanted.items(), "Fetching"):
        with tempfile.TemporaryDirectory() as clone:
            _git("clone", "--bare", f"https://github.com/{repository}", clone)
            for image in its_images:
                if content := _git("-C", clone, "cat-file", "blob", image.blob):
                    with atomic_write(image.path(data)) as draft:
                        draft.write_bytes(content)
    return [name for name, its in wanted.items() if not all(i.path(data).exists() for i in its)]


def _git(*words: str) -> bytes:
    """Its output, or nothing if it fails. It asks for no password if a repository is gone."""
    command = ["git", "-c", "credential.helper=", "-c", "core.askPass=true", *words]
    result = subprocess.run(command, capture_output=True, check=False)
    return b"" if result.returncode else result.stdout
