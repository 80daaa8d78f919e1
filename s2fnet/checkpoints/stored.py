"""Reading a file of tensors whatever its name, without running any code that it holds."""

import pickle
import re
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import torch
from torch.serialization import MAGIC_NUMBER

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
# Parts of a zip file that show it to be a whole program.
_PROGRAMS = {"constants.pkl": "a TorchScript archive", "archive_format": "an exported program"}
_OLD_MARKS = MAGIC_NUMBER.to_bytes(10, "little"), b"%d" % MAGIC_NUMBER  # by pickle's protocol
_SAVE_AGAIN = (
    "torch cannot read that safely, and nothing was executed. If you trust the file, convert it: "
    'torch.save(torch.load(path, "cpu", weights_only=False), new_path)'
)
_ALLOWING = threading.Lock()  # torch keeps one list of allowed names for the whole process


class _Placeholder:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_stored(path: PathLike) -> tuple[Any, dict[str, str]]:
    """Its content and safetensors' metadata. Raises OSError only if it cannot be opened."""
    with Path(path).open("rb") as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise InputError("a Git LFS pointer, not the weights: fetch them with `git lfs pull`")
        if any(mark in start for mark in _OLD_MARKS):
            raise InputError(f"in torch's old format, from before version 1.6: {_SAVE_AGAIN}")
        try:
            if start[8:9] == b"{":  # the length of safetensors' header, then its JSON
                with safetensors.safe_open(path, "pt") as stored:
                    tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
                    return tensors, stored.metadata() or {}
            if start.startswith(b"PK"):
                _check_members(file)
            return _unpickle(file), {}
        except InputError:
            raise
        except Exception as error:  # the unpickler fails on damage with errors of every kind
            if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise InputError(
                    f"refused, and nothing was executed: the pickle carries code ({named[1]}). "
                    "If you trust it, save its state dict alone and load that"
                ) from None
            if start.startswith(b"PK") and "Unsupported operand" in str(error):
                raise InputError(f"saved with another pickle_protocol: {_SAVE_AGAIN}") from None
            raise InputError("truncated, damaged or not a checkpoint") from error


def _check_members(file: BinaryIO) -> None:
    """torch.save writes a CRC for each part, or else zero, and torch.load checks none."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if program := _PROGRAMS.get(member.filename.partition("/")[2]):
                raise InputError(f"{program}, not a checkpoint: save the model's state dict")
            try:
                with archive.open(member) as part:
                    while member.CRC and part.read(2**20):
                        pass
            except zipfile.BadZipFile:
                raise InputError(
                    f"damaged: the checksum of its part {member.filename!r} is wrong"
                ) from None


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
