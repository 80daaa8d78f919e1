"""Writing files safely: only over an earlier one of their kind, by one job, and whole."""

__lazy_modules__ = ["filelock"]

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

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
    """Jobs call this before any work."""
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


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` only if the block ends normally.

    The temporary file has the same suffix, for writers that choose a format by it. Missing folders
    are made, a symbolic link is written through, and a replaced file keeps its permissions.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path}: cannot write a file there, it is a folder")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"{path}: cannot replace it, it is not a regular file")
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial{Path(path).suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    try:
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)  # safetensors leaves a file that only its owner can read
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Holds the lock file at `path`, or raises FileExistsError(refusal) if another job does.

    A kill releases it at once, since a forked worker gives up its share of the lock.
    """
    lock = filelock.FileLock(path, thread_local=False)  # any thread may close a generator
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(refusal) from None
    except OSError:  # some network file systems have no locks
        pass
    try:
        yield
    finally:
        if lock.is_locked:
            with suppress(OSError):
                path.unlink()
            lock.release()
