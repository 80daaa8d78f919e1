"""An output replaces only an earlier output of its own kind. Jobs check that before any work."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from s2fnet.runtime.errors import InputError
from s2fnet.runtime.settings import PathLike

_START_BYTES = 2**16


class Output(NamedTuple):
    path: PathLike
    kind: str  # in words
    is_ours: Callable[[bytes], object]  # from the two ends of a file that is there
    may_stream: bool = False


def is_stream(path: PathLike) -> bool:
    """A pipe, a terminal or /dev/stdout, which can be neither read back nor replaced."""
    place = Path(path).absolute()
    is_descriptor = str(place.parent) in ("/dev", "/dev/fd", "/proc/self/fd") and place.exists()
    return not place.is_dir() and (is_descriptor or (place.exists() and not place.is_file()))


def check_outputs(outputs: Iterable[Output], inputs: Iterable[PathLike | None] = ()) -> None:
    taken: dict[object, PathLike] = {}
    files = [output for output in outputs if not (output.may_stream and is_stream(output.path))]
    for output in files:
        _check_place(Path(output.path))
        if (identity := _identity(output.path)) in taken:
            raise InputError(f"{output.path}: one output would overwrite the other")
        taken[identity] = output.path
    exists = any(Path(path).exists() for path in taken.values())
    for source in filter(None, inputs) if exists else ():
        if (identity := _identity(source)) in taken:
            raise InputError(f"{taken[identity]}: this output would overwrite the input {source}")
    for output in files:
        _check_kind(output)


def _identity(path: PathLike) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _check_place(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path}: cannot write a file there, it is a folder")
    if is_stream(path):
        raise FileExistsError(f"{path}: cannot replace it, it is not a regular file")
    target = Path(os.path.realpath(path))
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir():
        raise NotADirectoryError(f"{path}: cannot write a file there, {folder} is no folder")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"{path}: no permission to write there")


def _check_kind(output: Output) -> None:
    if not Path(output.path).exists():
        return
    with Path(output.path).open("rb") as file:
        start = file.read(_START_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _START_BYTES, len(start)))
        start += file.read()
    if start and not output.is_ours(start):
        raise FileExistsError(
            f"{output.path}: this would overwrite a file that is not {output.kind}. "
            "Choose another name, or delete the file first"
        )
