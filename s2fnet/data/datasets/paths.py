"""A list of a million files in a few buffers, which forked workers share and never copy."""

import copy
import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Member(NamedTuple):
    """Where a file lies in an archive."""

    archive_length: int  # the archive's own path is so many characters of the member's
    offset: int
    size: int
    packed_size: int = 0  # this and the rest are a zip's
    method: int = 0
    crc: int = 0


class Entry(NamedTuple):
    path: str
    member: Member | None = None
    fault: str | None = None  # why it cannot be read, where the listing shows that already


class _Texts:
    def __init__(self) -> None:
        self.bytes, self.ends = bytearray(), array("q", [0])

    def append(self, text: bytes) -> None:
        self.bytes += text
        self.ends.append(len(self.bytes))

    def __getitem__(self, index: int) -> bytes:
        return bytes(self.bytes[self.ends[index] : self.ends[index + 1]])


class Paths:
    """Neighbours store their folder's path once. An entry's details follow its name and a NUL."""

    def __init__(self, entries: Iterable[str | Entry] = ()) -> None:
        self._folders, self._names, self._folder_of = _Texts(), _Texts(), array("i")
        self._last_folder: str | None = None
        self._chosen: np.ndarray | None = None
        for entry in entries:
            self.append(entry)

    def append(self, entry: str | Entry) -> None:
        path, member, fault = (entry, None, None) if isinstance(entry, str) else entry
        cut = path.rfind("/") + 1
        if (folder := path[:cut]) != self._last_folder:
            self._folders.append(os.fsencode(folder))
            self._last_folder = folder
        name = os.fsencode(path[cut:])
        if fault:
            name += b"\0!" + os.fsencode(fault)
        elif member:
            name += b"\0@" + array("q", member).tobytes()
        self._names.append(name)
        self._folder_of.append(len(self._folders.ends) - 2)

    def select(self, indices: np.ndarray) -> "Paths":
        """Some of the entries, in the given order. They are not copied."""
        chosen = copy.copy(self)
        chosen._chosen = indices if self._chosen is None else self._chosen[indices]
        return chosen

    def entry(self, index: int) -> Entry:
        index = range(len(self))[index] if self._chosen is None else int(self._chosen[index])
        name, _, details = self._names[index].partition(b"\0")
        path = os.fsdecode(self._folders[self._folder_of[index]] + name)
        if details.startswith(b"@"):
            return Entry(path, Member(*array("q", details[1:])))
        return Entry(path, None, os.fsdecode(details[1:]) or None)

    def digest(self, cut: int = 0) -> str:
        """Of the paths in their order, each without its first `cut` characters."""
        digest = hashlib.sha256()
        for path, member, _ in map(self.entry, range(len(self))):
            digest.update(os.fsencode(f"{path[cut:]}\0{member[1:] if member else ''}\0"))
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self._folder_of if self._chosen is None else self._chosen)

    def __getitem__(self, index: int) -> str:
        return self.entry(index).path

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))
