"""The images in a zip or tar file, read where they lie. Nothing is unpacked to the disk."""

import gzip
import io
import os
import posixpath
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any, NamedTuple

from s2fnet.data.datasets.paths import Entry, Member
from s2fnet.data.images.decoding import SUFFIXES, ImageError, cause_of, has_image_header, open_file
from s2fnet.runtime.text import as_text

MAX_MEMBER_BYTES = 2**28

_READ = r"zip|tar|tar\.gz|tgz"
_ARCHIVE = re.compile(rf"\.({_READ})$", re.I)
_ON_THE_WAY = re.compile(rf"\.({_READ})(?=/)", re.I)
_PART = rf"\.(z\d\d+|part\d+\.rar|({_READ}|7z)[._-](part[._-]?)?(\d+|[a-f][a-z]))$"
_DOWNLOAD = rf"\.({_READ})\.(part|partial|crdownload)$"
_OTHER = r"\.(rar|7z|tar\.(xz|bz2|zst|lz4)|txz|tbz2?)$"
_SPLIT = "part of a split archive; join or unpack the parts first"
_UNREADABLE = {
    re.compile(_PART, re.I): _SPLIT,
    re.compile(_DOWNLOAD, re.I): "an unfinished download",
    re.compile(_OTHER, re.I): "only .zip, .tar and .tar.gz archives are read; unpack it first",
}
_CLUTTER = {"thumbs.db", "__macosx"}
_NO_IMAGES = (".cls", ".json", ".txt", ".csv", ".xml", ".npy", ".mp4")
_LONGEST_LABEL = 256
_ZIP_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of two fields that follow


class Contents(NamedTuple):
    images: list[Entry]  # in the archive's own order
    classes: dict[str, str]  # the text of each .cls member, by its sample's key
    fault: str | None  # what may have hidden further images


def is_clutter(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name.lower() in _CLUTTER


def archive_stem(name: str) -> str | None:
    """The name of an archive without its extensions, whether we can read it or not."""
    matches = filter(None, (kind.search(name) for kind in (_ARCHIVE, *_UNREADABLE)))
    return next((name[: match.start()] for match in matches), None)


def archive_around(path: str) -> str | None:
    """`shard.tar`, of the member or the folder `shard.tar/inner`."""
    candidates = (path[: match.end()] for match in _ON_THE_WAY.finditer(path))
    return next(filter(os.path.isfile, candidates), None)


def sample_key(path: str) -> str:
    """What the members of one WebDataset sample share: their path up to its name's first dot."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/{name.partition('.')[0]}"


def list_archive(path: str) -> Contents:
    """Never raises: what precedes a cut is kept, and the rest is a fault."""
    images: list[Entry] = []
    classes: dict[str, str] = {}
    if fault := _why_unreadable(path):
        return Contents(images, classes, fault)
    try:
        with _open(path) as file:
            members = _zip_members if _is_zip(path) else _tar_members
            for inner, member, cause in members(file, len(path)):
                parts = [part for part in inner.split("/") if part not in ("", ".")]
                if not parts or any(map(is_clutter, parts)):
                    continue
                entry = Entry("/".join([path, *parts]), member, cause)
                if entry.path.lower().endswith(".cls"):
                    classes[sample_key(entry.path)] = _text_of(file, entry)
                elif image := _as_image(file, entry):
                    images.append(image)
    except (gzip.BadGzipFile, zlib.error) as error:  # one checksum covers all members
        return Contents([], {}, f"a damaged archive: {error}")
    except Exception as error:  # the formats share no error class
        unopened = isinstance(error, OSError) and error.filename
        fault = cause_of(error) if unopened else f"a damaged archive: {cause_of(error)}"
    return Contents(images, classes, fault)


def _why_unreadable(path: str) -> str | None:
    if _is_zip(path) and os.path.exists(path[:-3] + "z01"):  # noqa: PTH110
        return _SPLIT
    return next((cause for kind, cause in _UNREADABLE.items() if kind.search(path)), None)


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def _open(path: str) -> Any:
    """A tar's content decides whether it is compressed: downloads often get the name wrong."""
    with open_file(path) as file:
        compressed = file.read(3) == b"\x1f\x8b\x08"
    return gzip.open(path) if compressed else open_file(path)


def _text_of(file: IO[bytes], entry: Entry) -> str:
    if entry.member and entry.member.size <= _LONGEST_LABEL:
        with suppress(ValueError):
            return as_text(_content(file, entry.path, entry.member)).read().strip()
    return "…"


def _as_image(file: IO[bytes], entry: Entry) -> Entry | None:
    path, member, fault = entry
    if archive_stem(path) is not None:
        return Entry(path, None, "an archive inside an archive; unpack the outer one first")
    if member and member.size > MAX_MEMBER_BYTES:
        fault = f"larger than the limit of {MAX_MEMBER_BYTES >> 20} MiB for a member of an archive"
    if path.lower().endswith(SUFFIXES):
        return Entry(path, member, fault)
    if fault or not member or path.lower().endswith(_NO_IMAGES):
        return None
    try:
        return entry if has_image_header(_content(file, path, member)) else None
    except ImageError as error:
        return Entry(path, None, error.cause)


def _content(file: IO[bytes], path: str, member: Member) -> IO[bytes]:
    if _is_zip(path[: member.archive_length]):
        return io.BytesIO(_from_zip(file, path, member))
    file.seek(member.offset)
    if len(data := file.read(member.size)) < member.size:
        raise EOFError("it is cut short")
    return io.BytesIO(data)


def _zip_members(file: IO[bytes], length: int) -> Iterator[Entry]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            name = info.filename.replace("\\", "/")  # as some Windows tools write it
            if not name.endswith("/"):
                sizes = info.file_size, info.compress_size
                member = Member(length, info.header_offset, *sizes, info.compress_type, info.CRC)
                if info.flag_bits & 1:
                    yield Entry(name, None, "encrypted; unpack the archive first")
                else:
                    yield Entry(name, member)


def _from_zip(file: IO[bytes], path: str, member: Member) -> bytes:
    """Without a ZipFile, for which each worker would read and hold the whole directory."""
    info = zipfile.ZipInfo(path[member.archive_length + 1 :])
    info.file_size, info.compress_size, info.compress_type, info.CRC = member[2:]
    try:
        file.seek(member.offset)
        signature, *lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
        if signature != b"PK\3\4":
            raise zipfile.BadZipFile("its header is missing")
        file.seek(sum(lengths), io.SEEK_CUR)
        return zipfile.ZipExtFile(file, "r", info).read(member.size + 1)
    except NotImplementedError:
        raise ImageError(path, "its compression method is not supported; unpack it first") from None
    except Exception as error:
        raise ImageError(path, f"damaged in its archive: {cause_of(error)}") from error


def _tar_members(file: IO[bytes], length: int) -> Iterator[Entry]:
    earlier: dict[str, Member] = {}
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while info := archive.next():
            member: Member | None = Member(length, info.offset_data, info.size)
            if info.islnk() or info.issym():
                folder = posixpath.dirname(info.name) if info.issym() else ""
                member = earlier.get(posixpath.normpath(posixpath.join(folder, info.linkname)))
            elif info.isdir():
                continue
            elif not info.isreg() or info.issparse():
                member = None
            if member:
                earlier[posixpath.normpath(info.name)] = member
                yield Entry(info.name, member)
            else:
                yield Entry(info.name, None, "neither a plain file nor a link to an earlier one")
        # tarfile takes a cut between two members, and a broken header, for the end.
        file.seek(archive.offset)
    if not (rest := file.read(2**20)):
        raise EOFError("it is cut short")
    while rest:
        if rest.strip(b"\0"):
            raise tarfile.ReadError("a header is broken, or there is data after its end")
        rest = file.read(2**20)


class Reader(ExitStack):
    """Opens loose files and members alike. The last archive stays open, at its last member."""

    _archive: str | None = None

    def open(self, entry: Entry) -> IO[bytes]:
        path, member, fault = entry
        if fault:
            raise ImageError(path, fault)
        if member is None:
            return open_file(path)
        if (archive := path[: member.archive_length]) != self._archive:
            self.close()
            self.callback(setattr, self, "_archive", None)
            self._file, self._archive = self.enter_context(_open(archive)), archive
        try:
            return _content(self._file, path, member)
        except (EOFError, zlib.error) as error:
            self._archive = None
            raise ImageError(path, f"truncated or damaged in its archive: {error}") from None
