"""A data set's folders and archives as one tree. A folder is listed at first need."""

import os
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from s2fnet.data.datasets.archives import archive_around, archive_stem, list_archive, sample_key
from s2fnet.data.datasets.folders import Identity, Listing, identity_of, is_archive
from s2fnet.data.datasets.paths import Entry, Paths
from s2fnet.data.images.decoding import is_image
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import PathLike

_SHARD = re.compile(r"(?:(.*?)[-_])??(?:(shard|part)[-_]?)?(\d+)(?:-of-\d+)?", re.IGNORECASE)


class Files(NamedTuple):
    """Neighbouring images of a folder."""

    indices: "array[int]"  # into the tree's `paths`
    label: int | None  # that of their .cls members


@dataclass(slots=True, eq=False)
class Folder:
    """One on the disk, an archive, or one in an archive."""

    path: str
    name: str  # what the folder means: for `test-003.tar`, "test"
    _fill: "Callable[[Folder], None] | None" = None
    is_packed: bool = False
    has_other_files: bool = False  # this and the next are known once it is listed
    holds_left_out: bool = False
    _items: "list[Folder | Files]" = field(default_factory=list)
    _fault: str | None = None

    @property
    def items(self) -> "list[Folder | Files]":
        if fill := self._fill:
            self._fill = None
            fill(self)
        return self._items

    @property
    def fault(self) -> str | None:
        """Why it cannot be listed, or not to its end."""
        _ = self.items
        return self._fault

    @property
    def folders(self) -> "list[Folder]":
        return [item for item in self.items if isinstance(item, Folder)]

    @property
    def files(self) -> list[Files]:
        return [item for item in self.items if isinstance(item, Files)]

    def walk(self) -> "Iterator[Folder]":
        yield self
        for folder in self.folders:
            yield from folder.walk()


class Tree:
    """`left_out` is a folder that is read on its own, and so not as a part of the root."""

    def __init__(self, archives: bool, left_out: PathLike | None = None) -> None:
        self.paths, self.reads_archives = Paths(), archives
        self.left_out = None if left_out is None else location_of(left_out)
        self.passed_over: list[str] = []

    def root(self, path: PathLike) -> Folder:
        text, (_, inner) = str(Path(path)), location_of(path)
        name = Path(os.path.abspath(path)).name  # noqa: PTH100 (a link keeps its name)
        if Path(path).is_dir():
            return Folder(text, name, partial(self._list_folder, Listing(text)))
        if (stem := name if inner else archive_stem(name)) is None:
            raise NotADirectoryError(f"{path}: neither a folder nor a .zip, .tar or .tar.gz")
        if not self.reads_archives:
            raise InputError(f"{path}: training reads no archives; unpack it first")
        return Folder(text, stem, partial(self._list_archive, is_root=True), is_packed=True)

    def _add_image(self, folder: Folder, entry: str | Entry, label: int | None = None) -> None:
        last = folder.items[-1] if folder.items else None
        if not isinstance(last, Files) or last.label != label:
            folder.items.append(last := Files(array("i"), label))
        last.indices.append(len(self.paths))
        self.paths.append(entry)

    def _list_folder(self, listing: Listing, folder: Folder) -> None:
        for item in listing:
            if isinstance(item, Listing) or is_archive(item):
                self._add_folder(folder, item)
            elif is_image(item):
                self._add_image(folder, item)
            else:
                folder.has_other_files = True
        folder._fault = listing.fault
        folder.has_other_files |= listing.leads_back
        _join_shards([inner for inner in folder.folders if inner.is_packed])

    def _add_folder(self, parent: Folder, item: Listing | str) -> None:
        path = item.path if isinstance(item, Listing) else item
        name = path.rpartition("/")[2]
        if self._left_out_of(path) == "":
            parent.holds_left_out = True
        elif isinstance(item, Listing):
            parent.items.append(Folder(path, name, partial(self._list_folder, item)))
        elif _holds_files(Path(path).with_name(stem := str(archive_stem(name)))):
            parent.has_other_files = True
            self.passed_over.append(f"{path}, since the folder {stem} lies next to it")
        elif self.reads_archives:
            parent.items.append(Folder(path, stem, self._list_archive, is_packed=True))
        else:
            parent.has_other_files = True
            self.passed_over.append(f"{path}, since training reads no archives")

    def _left_out_of(self, path: str) -> str | None:
        """Empty if all of it is left out, or else the folder inside an archive that is."""
        if self.left_out and os.path.exists(path) and identity_of(path) == self.left_out[0]:  # noqa: PTH110
            return self.left_out[1]
        return None

    def _list_archive(self, top: Folder, is_root: bool = False) -> None:
        archive = archive_around(top.path) or top.path
        images, classes, top._fault = list_archive(archive)
        top.has_other_files = True
        if not is_root and not top._fault and _lie_unpacked(images, archive):
            self.passed_over.append(f"{archive}, which is unpacked next to it")
            return
        inside, inner = {top.path: top}, self._left_out_of(archive)
        left_out = f"{archive}{inner}/" if inner and archive + inner != top.path else "\0"
        for entry in images:
            if not entry.path.startswith(f"{top.path}/"):
                continue
            if entry.path.startswith(left_out):
                _parent_of(left_out[:-1], inside).holds_left_out = True
                continue
            text, label = classes.get(sample_key(entry.path)), None
            if text in ("0", "1"):
                label = int(text)
            elif text is not None:
                entry = entry._replace(fault=f"its .cls member must hold 0 or 1, not {text!r}")
            self._add_image(_parent_of(entry.path, inside), entry, label)
        stem = archive_stem(top.path.rpartition("/")[2])
        if len(top.items) == 1 and [folder.name for folder in top.folders] == [stem]:
            top.holds_left_out = top.folders[0].holds_left_out
            top.items[:] = top.folders[0].items  # `zip -r a.zip a` wraps all in one folder


def location_of(path: PathLike) -> tuple[Identity, str]:
    """The same under any path: a file or folder, and perhaps a folder inside that archive."""
    text = str(Path(path))
    outer = archive_around(text) or text
    return identity_of(outer), text[len(outer) :]


def _parent_of(member: str, inside: dict[str, Folder]) -> Folder:
    """Adds it to the folders `inside` an archive, if it is new."""
    if (path := member.rpartition("/")[0]) not in inside:
        inside[path] = Folder(path, path.rpartition("/")[2], is_packed=True)
        _parent_of(path, inside).items.append(inside[path])
    return inside[path]


def _lie_unpacked(images: list[Entry], archive: str) -> bool:
    def is_there(entry: Entry) -> bool:
        loose = Path(archive).parent / entry.path[len(archive) + 1 :]
        size = entry.member and entry.member.size
        return os.path.isfile(loose) and loose.stat().st_size == size  # noqa: PTH113

    return bool(images) and all(map(is_there, images))


def _holds_files(folder: Path) -> bool:
    return any(names for _, _, names in os.walk(folder))


def _join_shards(archives: list[Folder]) -> None:
    """`sdxl-000.tar` and `sdxl-001.tar` are both "sdxl", but `sd-14.tar` and `sd-15.tar` differ."""
    found = [(archive, m) for archive in archives if (m := _SHARD.fullmatch(archive.name))]
    series = {m[1] for _, m in found if m[2] or m[3].startswith("0")}
    for archive, match in found:
        if match[1] in series:
            archive.name = match[1] or ""
