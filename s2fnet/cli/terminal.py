"""Progress, messages and errors on the terminal. Results go to stdout, and the rest to stderr."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer
from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

from s2fnet.runtime.errors import InputError
from s2fnet.runtime.monitor import Monitor
from s2fnet.runtime.text import printable

FAILURE, USAGE = 1, 2

_MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.EAGAIN, errno.EMFILE)
_REDRAW_SECONDS, _LOG_SECONDS = 0.2, 30.0

out, err = (
    Console(stderr=stderr, markup=False, emoji=False, highlight=False) for stderr in (False, True)
)


def say(message: str, style: str | None = None, console: Console = err) -> None:
    console.print(printable(message), style=style, soft_wrap=True)


def fail(message: str, *advice: str, code: int = USAGE) -> NoReturn:
    say(f"error: {message}", "red")
    for line in advice:
        say(line)
    raise typer.Exit(code)


def table(*headers: str, names: int = 1) -> Table:
    """The first `names` columns hold text, which wraps and is never cut; the rest hold numbers."""
    text = (Column(header, overflow="fold") for header in headers[:names])
    numbers = (Column(header, justify="right", no_wrap=True) for header in headers[names:])
    return Table(*text, *numbers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def lines_of_table(rows: list[list[str]]) -> Iterator[str]:
    """Numbers are never cut or wrapped. A name too long for its column gets a line of its own."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    room = out.width - sum(widths[1:]) - len(widths[1:])
    width = max((cell_len(name) for name, *_ in rows if cell_len(name) <= room), default=0)
    for name, *cells in rows:
        if cell_len(name) > width:
            yield name
            name = ""
        numbers = map(str.rjust, cells, widths[1:])
        yield " ".join([name + " " * (width - cell_len(name)), *numbers]).rstrip()


def leads() -> bool:
    """Under torchrun, the first process alone prints results."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


class Terminal(Monitor):
    """A bar with images per second. In a log file, a line every half minute instead."""

    def __init__(self, bar: bool) -> None:
        self.skipped = self.missing = 0
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}"),
            progress.TimeRemainingColumn(),
            console=err,
            auto_refresh=False,  # its thread could hold a lock while a worker is forked
            redirect_stdout=False,
            transient=True,
            disable=not (bar and err.is_terminal),
        )
        self._loss = ""
        self._shown = 0.0

    def begin(self, task: str, total: int, done: int = 0) -> None:
        for old in self._bar.task_ids:
            self._bar.remove_task(old)
        self._bar.add_task(task, total=total, completed=done, status="")
        self._bar.start()
        self._loss, self._shown = "", time.monotonic()

    def advance(self, images: int, loss: float | None = None) -> None:
        task = self._bar.tasks[0]
        self._bar.advance(task.id, images)
        if loss is not None:
            self._loss = f", loss {loss:.4f}"
        if time.monotonic() - self._shown < (_REDRAW_SECONDS if err.is_terminal else _LOG_SECONDS):
            return
        status = f"{task.speed:,.0f} images/s{self._loss}" if task.speed else ""
        self._shown = time.monotonic()
        self._bar.update(task.id, status=status, refresh=True)
        if not err.is_terminal:
            say(f"{task.description}: {task.completed:,.0f}/{task.total:,.0f}, {status}")

    def note(self, message: str) -> None:
        say(message)

    def warn(self, message: str) -> None:
        say(f"warning: {message}", "yellow")

    def skip(self, path: str, cause: str) -> None:
        self.skipped += 1
        say(f"skipped {path}: {cause}", "yellow")

    def miss(self, path: str, cause: str) -> None:
        self.missing += 1
        say(f"missing {path}: {cause}", "yellow")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def fail_if_missing(self) -> None:
        if self.missing:
            lost = f"{self.missing} set(s), folder(s) or archive(s) named above could not be read"
            fail(f"{lost}, so the result is incomplete", code=FAILURE)

    def fail_if_skipped(self) -> None:
        self.fail_if_missing()
        if self.skipped:
            fail(f"{self.skipped} file(s) were skipped, and have no score", code=FAILURE)


@contextmanager
def terminal(bar: bool = True) -> Iterator[Terminal]:
    """Shows a job's progress, and turns the errors it foresees into a line and an exit code."""
    monitor = Terminal(bar)
    try:
        try:
            yield monitor
        finally:
            monitor.close()
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects
    except (ZeroDivisionError, OverflowError):
        raise  # our fault, which a line would not explain
    except OSError as error:
        if type(error) is OSError and error.errno is None:  # a library's, not the system's
            raise
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        is_failure = error.errno in _MACHINE_FAULTS or isinstance(error, ChildProcessError)
        fail(message, code=FAILURE if is_failure else USAGE)
    except InputError as error:
        fail(str(error))
    except ArithmeticError as error:  # a result that is not finite, or a kernel that is wrong
        fail(str(error), code=FAILURE)
