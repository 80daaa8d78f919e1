"""Writing a file so that a reader, or a crash, finds either the old one or the whole new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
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
