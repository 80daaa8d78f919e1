"""Users' names as plain text, in a terminal, a plot or a CSV file."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterable
from typing import IO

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


def csv_bytes(rows: Rows) -> bytes:
    """A name that is not UTF-8 keeps its bytes, or it would not open."""
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")


def as_text(file: IO[bytes]) -> IO[str]:
    """A seekable file in UTF-8, or in UTF-16 as Windows saves it, with any line ends."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")
