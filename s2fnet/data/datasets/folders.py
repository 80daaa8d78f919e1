"""Finding the images in folders, archives and lists of paths."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import IO

from s2fnet.data.datasets.archives import archive_around, archive_stem, is_clutter, list_archive
from s2fnet.data.datasets.paths import Entry, Paths
from s2fnet.data.images.decoding import SUFFIXES, cause_of, is_image
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import PathLike
from s2fnet.runtime.text import as_text

Identity = tuple[int, int]
_Members = Callable[[str], tuple[dict[str, Entry], str | None]]

_LONGEST_PATH = 4096


class Listing:
    """The one walk: a folder's files as paths and its folders as listings, sorted.

    Links are followed, but not one that `leads_back` to a parent. Afterwards, `fault` says why the
    folder could not be listed.
    """

    fault: str | None = None
    leads_back = False

    def __init__(self, path: str, above: tuple[Identity, ...] = ()) -> None:
        self.path, self._above = path, above

    def __iter__(self) -> "Iterator[str | Listing]":
        prefix, names, folders = prefix_of(self.path), [], set()
        try:
            if (identity := identity_of(self.path)) in self._above:
                self.leads_back = True
                return
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if not is_clutter(entry.name):
                        names.append(entry.name)
                        if _may_be_folder(entry):
                            folders.add(entry.name)
        except OSError as error:
            self.fault = _why_unlisted(self.path, error)
            return
        names.sort(reverse=True)
        while names:  # each name is freed as the caller stores it
            path = prefix + (name := names.pop())
            yield Listing(path, (*self._above, identity)) if name in folders else path


def identity_of(path: PathLike) -> Identity:
    """The same for a file under any of its paths."""
    status = os.stat(path)  # noqa: PTH116
    return status.st_dev, status.st_ino


def prefix_of(folder: PathLike) -> str:
    """What stands before the names in a folder, as it was reached."""
    return "" if Path(folder) == Path() else f"{Path(folder)}/".replace("//", "/")


def is_archive(path: str) -> bool:
    """By its name. Most files are images, which are spared the patterns."""
    return not path.lower().endswith(SUFFIXES) and archive_stem(path) is not None


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    """A dead link may have been one. Only links cost a call."""
    try:
        if entry.is_symlink():
            entry.stat()
        return entry.is_dir()
    except OSError:
        return not entry.name.lower().endswith(SUFFIXES) and archive_stem(entry.name) is None


def _why_unlisted(folder: str, error: OSError) -> str:
    if os.path.islink(folder) and not isinstance(error, PermissionError):  # noqa: PTH114
        return f"a dead link, to {Path(folder).readlink()}"
    return f"the folder cannot be read: {cause_of(error)}"


def find_images(*sources: PathLike, files_from: PathLike | None = None) -> Paths:
    """The sources in turn, then those in a list. A folder is searched in path order.

    What cannot be listed becomes an entry with a fault, in its place.
    """
    paths, members = Paths(), cache(_members_of)
    for source in sources:
        if not os.path.lexists(source) and not archive_around(os.fspath(source)):
            is_address = str(source).lower().startswith(("http:/", "https:/"))
            advice = ". Nothing is downloaded: save the picture first" if is_address else ""
            raise FileNotFoundError(f"{source}: no such file or folder{advice}")
        _extend(paths, _expand(str(Path(source)), members), f"{source}: no images in it")
    if files_from is not None:
        _extend(paths, _listed_in(files_from, members), f"{files_from}: no paths in this list")
    return paths


def _extend(paths: Paths, entries: Iterable[str | Entry], if_empty: str) -> None:
    before = len(paths)
    for entry in entries:
        paths.append(entry)
    if len(paths) == before:
        raise InputError(if_empty)


def _expand(path: str, members: _Members) -> Iterable[str | Entry]:
    if archive := archive_around(path):
        return _at(path, *members(archive))
    if os.path.isdir(path):  # noqa: PTH112
        return _below(Listing(path))
    return _inside(path) if is_archive(path) else [path]


def _listed_in(source: PathLike, members: _Members) -> Iterator[str | Entry]:
    """A line with an image's extension costs no call, and an empty folder is one failed line."""
    for path in _read_list(source):
        is_loose = path.lower().endswith(SUFFIXES) and not archive_around(path)
        entries = iter([path] if is_loose else _expand(path, members))
        yield next(entries, None) or Entry(path, None, "no images in it")
        yield from entries


def _below(folder: Listing) -> Iterator[str | Entry]:
    for item in folder:
        if isinstance(item, Listing):
            yield from _below(item)
        elif is_archive(item):
            yield from _inside(item)
        elif is_image(item):
            yield item
    if folder.fault:
        yield Entry(folder.path, None, folder.fault)


def _members_of(archive: str) -> tuple[dict[str, Entry], str | None]:
    """By the names that we print, and the archive's fault."""
    images, _, fault = list_archive(archive)
    return {entry.path: entry for entry in images}, fault


def _at(path: str, members: dict[str, Entry], fault: str | None) -> list[Entry]:
    if path in members:
        return [members[path]]
    below = [entry for name, entry in members.items() if name.startswith(f"{path}/")]
    if fault or not below:
        below.append(Entry(path, None, fault or "no such image in the archive"))
    return below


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
