"""Which kernel was fastest on a card for each kind of work, kept on disk beside Triton's own cache.

A file holds one card's choices, for one set of versions and of our sources. It is replaced
atomically, under a lock that a process's death releases.
"""

import atexit
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from s2f_kernels import native
from s2f_kernels._torch import ranks_store


class Choice(NamedTuple):
    winner: str
    milliseconds: dict[str, float]  # by candidate; empty where nothing was timed
    failures: dict[str, str]  # the cause, by candidate

    def lines(self) -> list[str]:
        """One for each candidate, the fastest first."""
        times = sorted(self.milliseconds.items(), key=lambda entry: entry[1])
        timed = [
            f"{time:.3f} ms  {name}{'  (chosen)' * (name == self.winner)}" for name, time in times
        ]
        return timed + [f"FAILED    {name}: {cause}" for name, cause in self.failures.items()]


#: What this process runs, by device and work.
in_use: dict[tuple[int, Hashable], Any] = {}
_jobs: list[Path] = []


@contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    """Keeps the choices that are used inside in a job's own folder too, where they take priority.

    A job that goes on later, on a host with another cache, then rounds as it did before.
    """
    _jobs.append(folder)
    in_use.clear()
    try:
        yield
    finally:
        _jobs.remove(folder)
        in_use.clear()


def stored(device: torch.device) -> dict[str, Choice]:
    """By the work's description."""
    return _read(cache_folder() / _file_name(device))


def forget(device: torch.device) -> None:
    """So that the next process times its work again."""
    (cache_folder() / _file_name(device)).unlink(missing_ok=True)


def of_job(device: torch.device, work: str) -> Choice | None:
    return _read(_jobs[-1] / f".{_file_name(device)}").get(work) if _jobs else None


def store(device: torch.device, work: str, choice: Choice) -> None:
    """Call this while `locked`."""
    _add(cache_folder() / _file_name(device), work, choice)


def store_for_job(device: torch.device, work: str, choice: Choice) -> None:
    if _jobs:
        path = _jobs[-1] / f".{_file_name(device)}"
        with _locked(path):
            _add(path, work, choice)


def locked(device: torch.device) -> ExitStack:
    """So that one process times at once, and the others find its choice."""
    return _locked(cache_folder() / _file_name(device))


def agreed(device: torch.device, work: str, winner: str) -> str:
    """The first that any rank with such a card proposed. No rank waits for another."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return winner
    shared = ranks_store()
    return shared.compare_set(f"{_file_name(device)}/{work}", "", winner).decode()


@functools.cache
def cache_folder() -> Path:
    """Triton's. Where that is read-only, a temporary one that links to what it holds."""
    import triton

    folder = Path(triton.knobs.cache.dir)
    if not _is_writable(folder):
        usual, folder = folder, Path(tempfile.mkdtemp(prefix="s2f_kernels-"))
        atexit.register(_remove, folder, os.getpid())
        with suppress(OSError):
            for entry in usual.iterdir():
                if entry.suffix != ".lock":
                    (folder / entry.name).symlink_to(entry.absolute())
        triton.knobs.cache.dir = str(folder)
        os.environ.setdefault("CUPY_CACHE_DIR", str(folder / "cupy"))
    return folder


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def card_and_versions(device: torch.device) -> str:
    import triton

    card, cudnn = torch.cuda.get_device_properties(device), torch.backends.cudnn.version()
    versions = torch.__version__, torch.version.cuda, cudnn, triton.__version__
    return repr((card.name, card.multi_processor_count, *versions))


@functools.cache
def _file_name(device: torch.device) -> str:
    digest = hashlib.sha256(card_and_versions(device).encode())
    kernels = *(Path(__file__).parent / "ops").rglob("*.py"), *native.folder().glob("*.[ch]*")
    for source in sorted(path for path in kernels if path.suffix != ".so"):
        digest.update(source.read_bytes())
    return f"s2f-choices-{digest.hexdigest()[:16]}.json"


def _locked(path: Path) -> ExitStack:
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # then work is at worst timed twice
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        return stack.pop_all()


def _read(path: Path) -> dict[str, Choice]:
    """A damaged file costs only the time to choose again."""
    try:
        return {work: Choice(**entry) for work, entry in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _add(path: Path, work: str, choice: Choice) -> None:
    entries = {name: entry._asdict() for name, entry in (_read(path) | {work: choice}).items()}
    draft = path.with_suffix(f".{os.getpid()}.partial")
    with suppress(OSError):  # a full disk, too
        draft.write_text(json.dumps(entries, indent=1))
        draft.replace(path)
