"""Finding the images in folders, archives and lists of paths."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import IO

from s2fnet.data.datasets.archives import archive_around, archive_stem, is_clutter, list_archive
from s2fnet.data.datasets.paths import Entry, Paths
from s2fnet.data.images.decoding import SUFFIXES, cause_of, is_image
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import PathLike
from s2fnet.runtime.text import as_text

Identity = tuple[int, int]

_LONGEST_PATH = 4096


class Kind(Enum):
    IMAGE = auto()
    FOLDER = auto()  # or a dead link, which may have been one
    ARCHIVE = auto()
    OTHER = auto()


class _Members:
    """Finds members by the names that we print, and lists each archive once."""

    def __init__(self) -> None:
        self._archives: dict[str, tuple[dict[str, Entry], str | None]] = {}

    def at(self, path: str, archive: str) -> list[Entry]:
        if archive not in self._archives:
            images, _, fault = list_archive(archive)
            self._archives[archive] = {entry.path: entry for entry in images}, fault
        entries, fault = self._archives[archive]
        if path in entries:
            return [entries[path]]
        below = [entry for name, entry in entries.items() if name.startswith(f"{path}/")]
        if fault or not below:
            below.append(Entry(path, None, fault or "no such image in the archive"))
        return below


def identity_of(path: PathLike) -> Identity:
    """The same for a file under any of its paths."""
    status = os.stat(path)  # noqa: PTH116
    return status.st_dev, status.st_ino


def prefix_of(folder: PathLike) -> str:
    """What stands before the names in a folder, as it was reached."""
    return "" if Path(folder) == Path() else f"{Path(folder)}/".replace("//", "/")


def scan(folder: str) -> Iterator[tuple[str, Kind]]:
    """The paths in a folder, sorted. Only links, and files of an unknown extension, cost a call."""
    prefix, names, folders = prefix_of(folder), [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not is_clutter(entry.name):
                names.append(entry.name)
                if _may_be_folder(entry):
                    folders.add(entry.name)
    names.sort(reverse=True)
    while names:  # each name is freed as the caller stores it
        name = names.pop()
        yield prefix + name, Kind.FOLDER if name in folders else _kind_of_file(prefix + name)


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_symlink():
            entry.stat()
        return entry.is_dir()
    except OSError:
        return not entry.name.lower().endswith(SUFFIXES) and archive_stem(entry.name) is None


def _kind_of_file(path: str) -> Kind:
    if not path.lower().endswith(SUFFIXES) and archive_stem(path) is not None:
        return Kind.ARCHIVE
    return Kind.IMAGE if is_image(path) else Kind.OTHER


def why_unlisted(folder: str, error: OSError) -> str:
    if os.path.islink(folder) and not isinstance(error, PermissionError):  # noqa: PTH114
        return f"a dead link, to {Path(folder).readlink()}"
    return f"the folder cannot be read: {cause_of(error)}"


def find_images(*sources: PathLike, files_from: PathLike | None = None) -> Paths:
    """The sources in turn, then those in a list. A folder is searched in path order.

    What cannot be listed becomes an entry with a fault, in its place.
    """
    paths, members = Paths(), _Members()
    for source in sources:
        if not os.path.lexists(source) and not archive_around(os.fspath(source)):
            is_address = str(source).lower().startswith(("http:/", "https:/"))
            advice = ". Nothing is downloaded: save the picture first" if is_address else ""
            raise FileNotFoundError(f"{source}: no such file or folder{advice}")
        _extend(paths, _expand(str(Path(source)), members), f"{source}: no images in it")
    if files_from is not None:
        listed = (
            entry for line in _read_list(files_from) for entry in _expand_listed(line, members)
        )
        _extend(paths, listed, f"{files_from}: no paths in this list")
    return paths


def _extend(paths: Paths, entries: Iterable[str | Entry], if_empty: str) -> None:
    before = len(paths)
    for entry in entries:
        paths.append(entry)
    if len(paths) == before:
        raise InputError(if_empty)


def _expand(path: str, members: _Members) -> Iterable[str | Entry]:
    if archive := archive_around(path):
        return members.at(path, archive)
    if os.path.isdir(path):  # noqa: PTH112
        return _below(path)
    return [path] if archive_stem(path) is None else _inside(path)


def _expand_listed(path: str, members: _Members) -> Iterator[str | Entry]:
    """A line with an image's extension costs no call, and an empty folder is one failed line."""
    is_loose = path.lower().endswith(SUFFIXES) and not archive_around(path)
    entries = iter([path] if is_loose else _expand(path, members))
    yield next(entries, None) or Entry(path, None, "no images in it")
    yield from entries


def _below(folder: str, above: tuple[Identity, ...] = ()) -> Iterator[str | Entry]:
    try:
        if (identity := identity_of(folder)) in above:  # a link back to a parent
            return
        for path, kind in scan(folder):
            if kind is Kind.IMAGE:
                yield path
            elif kind is Kind.FOLDER:
                yield from _below(path, (*above, identity))
            elif kind is Kind.ARCHIVE:
                yield from _inside(path)
    except OSError as error:
        yield Entry(folder, None, why_unlisted(folder, error))


def _inside(archive: str) -> Iterator[Entry]:
    images, _, fault = list_archive(archive)
    yield from images
    if fault:
        yield Entry(archive, None, fault)


def _read_list(source: PathLike) -> Iterator[str]:
    """The paths in a text file, or on standard input for `-`."""
    file: IO[bytes] = sys.stdin.buffer if source == "-" else Path(source).open("rb")  # noqa: SIM115
    if source == "-" or not file.seekable():
        file = io.BytesIO(file.read())
    with as_text(file) as text:
        try:
            while line := text.readline(_LONGEST_PATH + 1):
                if "\0" in line or len(line) > _LONGEST_PATH:
                    raise UnicodeError
                if line.strip():
                    yield _as_meant(line.removesuffix("\n"))
        except UnicodeError:
            raise InputError(f"{source}: not a text file with one path on each line") from None


def _as_meant(line: str) -> str:
    """Windows quotes and pads paths, and writes backslashes. A file may be named so too."""
    plain = line.strip().strip("\ufeff").strip('"').replace("\\", "/")
    return line if plain == line or not plain or os.path.lexists(line) else plain
