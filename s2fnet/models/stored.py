"""Reading a file of tensors whatever its name, without running any code that it holds."""

import os
import pickle
import re
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import safetensors
import torch

from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import PathLike

# What training scripts keep beside their weights. Each is read as a placeholder.
_BYSTANDERS = (
    *("argparse.Namespace", "types.SimpleNamespace", "builtins.range"),
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{n}" for c in ("core", "_core") for n in ("scalar", "_reconstruct")),
    *(f"pathlib.{m}{n}Path" for m in ("", "_local.") for n in ("Posix", "Windows", "PurePosix")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
)
_ALLOWING = threading.Lock()  # torch keeps one list of allowed names for the whole process


class Stored(NamedTuple):
    content: Any
    metadata: dict[str, str]  # of a safetensors file


class _Placeholder:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Damaged(Exception):
    pass


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Puts the file's name before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from error


def read_stored(path: PathLike) -> Stored:
    """Raises OSError if the file cannot be opened, and ValueError for any other fault."""
    with Path(path).open("rb") as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise InputError("a Git LFS pointer, not the weights: fetch them with `git lfs pull`")
        try:
            if start[8:9] == b"{":  # the length of safetensors' header, then its JSON
                with safetensors.safe_open(path, "pt") as stored:
                    tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
                    return Stored(tensors, stored.metadata() or {})
            if start.startswith(b"PK"):
                _check_members(file)
            return Stored(_unpickle(file), {})
        except _Damaged as error:
            raise InputError(f"damaged: the checksum of its part {error} is wrong") from None
        except Exception as error:  # the unpickler fails on damage with errors of every kind
            if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise InputError(
                    f"refused, and nothing was executed: the pickle carries code ({named[1]}). "
                    "If you trust it, save its state dict alone and load that"
                ) from None
            raise InputError("truncated, damaged or not a checkpoint") from error


def _check_members(file: BinaryIO) -> None:
    """torch.save writes a CRC for each part, or else zero, and torch.load checks none."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            try:
                with archive.open(member) as part:
                    while member.CRC and part.read(2**20):
                        pass
            except zipfile.BadZipFile:
                raise _Damaged(repr(member.filename)) from None


def _unpickle(file: BinaryIO) -> Any:
    def read() -> Any:
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)

    with suppress(pickle.UnpicklingError):
        return read()
    with _ALLOWING:
        allowed = {_name_of(entry) for entry in torch.serialization.get_safe_globals()}
        names = [name for name in _BYSTANDERS if name not in allowed]
        with torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
            return read()


def _name_of(entry: Any) -> str:
    return entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
