"""Users' names as plain text, in a terminal, a plot or a CSV file."""

import csv
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

Rows = Iterable[Iterable[object]]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def printable(text: object) -> str:
    """Control characters, and bytes that are not UTF-8, become backslash escapes."""
    decoded = str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")
    if decoded.isprintable():
        return decoded
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in decoded
    )


def path_cell(path: str) -> str:
    """A path that no spreadsheet takes for a formula, and that still opens."""
    return f"./{path}" if path.startswith(_FORMULA_STARTS) else path


def name_cell(name: str) -> str:
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


def number_cell(value: float | None, digits: int = 6) -> str:
    return "" if value is None else f"{value:.{digits}f}"


@contextmanager
def csv_rows(path: str | os.PathLike[str] | None) -> Iterator[Callable[[Rows], None]]:
    """A function that appends rows to a new CSV file, at once. Without a path it drops them."""
    if path is None:
        yield lambda rows: None
        return
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    # A name that is not UTF-8 keeps its bytes, or it would not open.
    with Path(path).open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)

        def write(rows: Rows) -> None:
            writer.writerows(rows)
            file.flush()

        yield write
