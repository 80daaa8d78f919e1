"""A data set's folders and archives as one tree. A folder is listed at first need."""

import os
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

from s2fnet.data.datasets.archives import (
    Contents,
    archive_around,
    archive_stem,
    list_archive,
    sample_key,
)
from s2fnet.data.datasets.folders import Identity, Kind, identity_of, scan, why_unlisted
from s2fnet.data.datasets.paths import Entry, Paths
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import PathLike

_SHARD = re.compile(r"(?:(.*?)[-_])??(?:(shard|part)[-_]?)?(\d+)(?:-of-\d+)?", re.IGNORECASE)


class Files:
    """Neighbouring images of a folder, as places in the tree's `paths`."""

    __slots__ = ("indices", "label")

    def __init__(self, label: int | None = None) -> None:
        self.indices, self.label = array("i"), label  # the label of their .cls members


class Tree:
    """`left_out` is a folder that is read on its own, and so not as a part of the root."""

    def __init__(self, archives: bool, left_out: PathLike | None = None) -> None:
        self.paths, self.reads_archives = Paths(), archives
        self.left_out = None if left_out is None else location_of(left_out)
        self.passed_over: list[str] = []

    def root(self, path: PathLike) -> "Folder":
        text, (_, inner) = str(Path(path)), location_of(path)
        name = Path(os.path.abspath(path)).name  # noqa: PTH100 (a link keeps its name)
        if Path(path).is_dir():
            return Folder(self, text, name)
        if (stem := name if inner else archive_stem(name)) is None:
            raise NotADirectoryError(f"{path}: neither a folder nor a .zip, .tar or .tar.gz")
        if not self.reads_archives:
            raise InputError(f"{path}: training reads no archives; unpack it first")
        return Archive(self, text, stem)


def location_of(path: PathLike) -> tuple[Identity, str]:
    """The same under any path: a file or folder, and perhaps a folder inside that archive."""
    text = str(Path(path))
    outer = archive_around(text) or text
    return identity_of(outer), text[len(outer) :]


class Folder:
    """`name` is what the folder means: for `test-003.tar`, "test"."""

    __slots__ = (
        "_above",
        "_fault",
        "_items",
        "has_other_files",
        "holds_left_out",
        "name",
        "path",
        "tree",
    )

    def __init__(self, tree: Tree, path: str, name: str, above: tuple[Identity, ...] = ()) -> None:
        self.tree, self.path, self.name, self._above = tree, path, name, above
        self._items: list[Folder | Files] | None = None
        self._fault: str | None = None
        self.has_other_files = self.holds_left_out = False

    @property
    def items(self) -> "list[Folder | Files]":
        if self._items is None:
            self._items = []
            self._list()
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

    def _add(self, entry: str | Entry, label: int | None = None) -> None:
        last = self.items[-1] if self.items else None
        if not isinstance(last, Files) or last.label != label:
            self.items.append(last := Files(label))
        last.indices.append(len(self.tree.paths))
        self.tree.paths.append(entry)

    def _list(self) -> None:
        try:
            if (identity := identity_of(self.path)) in self._above:  # a link back to a parent
                self.has_other_files = True
                return
            above = (*self._above, identity)
            for path, kind in scan(self.path):
                if kind is Kind.IMAGE:
                    self._add(path)
                elif kind is Kind.OTHER:
                    self.has_other_files = True
                elif self._left_out_of(path) == "":
                    self.holds_left_out = True
                else:
                    self._add_folder(path, kind, above)
        except OSError as error:
            self._fault = why_unlisted(self.path, error)
        _join_shards([folder for folder in self.folders if isinstance(folder, Archive)])

    def _left_out_of(self, path: str) -> str | None:
        """Empty if all of it is left out, or else the folder inside an archive that is."""
        left_out = self.tree.left_out
        is_it = left_out and os.path.exists(path) and identity_of(path) == left_out[0]  # noqa: PTH110
        return left_out[1] if left_out and is_it else None

    def _add_folder(self, path: str, kind: Kind, above: tuple[Identity, ...]) -> None:
        name = path.rpartition("/")[2]
        if kind is Kind.FOLDER:
            self.items.append(Folder(self.tree, path, name, above))
            return
        stem = str(archive_stem(name))
        if _holds_files(Path(path).with_name(stem)):
            self.has_other_files = True
            self.tree.passed_over.append(f"{path}, since the folder {stem} lies next to it")
        elif self.tree.reads_archives:
            self.items.append(Archive(self.tree, path, stem, nested=True))
        else:
            self.has_other_files = True
            self.tree.passed_over.append(f"{path}, since training reads no archives")


class Inner(Folder):
    """A folder in an archive, which fills it."""

    __slots__ = ()

    def _list(self) -> None:
        pass


class Archive(Folder):
    __slots__ = ("_nested",)

    def __init__(self, tree: Tree, path: str, name: str, nested: bool = False) -> None:
        super().__init__(tree, path, name)
        self._nested = nested

    def _list(self) -> None:
        archive = archive_around(self.path) or self.path
        contents = list_archive(archive)
        self._fault, self.has_other_files = contents.fault, True
        if self._nested and not contents.fault and self._lies_unpacked(contents):
            self.tree.passed_over.append(f"{self.path}, which is unpacked next to it")
            return
        inside: dict[str, Folder] = {self.path: self}
        inner = self._left_out_of(archive)
        left_out = f"{archive}{inner}/" if inner and archive + inner != self.path else "\0"
        for entry in contents.images:
            if not entry.path.startswith(f"{self.path}/"):
                continue
            if entry.path.startswith(left_out):
                self._inner(left_out[:-1].rpartition("/")[0], inside).holds_left_out = True
                continue
            text, label = contents.classes.get(sample_key(entry.path)), None
            if text in ("0", "1"):
                label = int(text)
            elif text is not None:
                entry = entry._replace(fault=f"its .cls member must hold 0 or 1, not {text!r}")
            self._inner(entry.path.rpartition("/")[0], inside)._add(entry, label)
        stem = archive_stem(self.path.rpartition("/")[2])
        if len(self.items) == 1 and [folder.name for folder in self.folders] == [stem]:
            self.holds_left_out = self.folders[0].holds_left_out
            self._items = self.folders[0].items  # `zip -r a.zip a` wraps all in one folder

    def _inner(self, path: str, inside: dict[str, Folder]) -> Folder:
        if path not in inside:
            parent, _, name = path.rpartition("/")
            inside[path] = Inner(self.tree, path, name)
            self._inner(parent, inside).items.append(inside[path])
        return inside[path]

    def _lies_unpacked(self, contents: Contents) -> bool:
        def is_there(entry: Entry) -> bool:
            loose = Path(self.path).parent / entry.path[len(self.path) + 1 :]
            size = entry.member and entry.member.size
            return os.path.isfile(loose) and loose.stat().st_size == size  # noqa: PTH113

        return bool(contents.images) and all(map(is_there, contents.images))


def _holds_files(folder: Path) -> bool:
    return any(names for _, _, names in os.walk(folder))


def _join_shards(archives: list[Archive]) -> None:
    """`sdxl-000.tar` and `sdxl-001.tar` are both "sdxl", but `sd-14.tar` and `sd-15.tar` differ."""
    found = [(archive, m) for archive in archives if (m := _SHARD.fullmatch(archive.name))]
    series = {m[1] for _, m in found if m[2] or m[3].startswith("0")}
    for archive, match in found:
        if match[1] in series:
            archive.name = match[1] or ""
