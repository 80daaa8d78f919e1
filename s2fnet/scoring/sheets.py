"""The file with a row per image: CSV, or JSON Lines."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from s2fnet.data.datasets.archives import archive_stem
from s2fnet.data.images.decoding import SUFFIXES
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.outputs import Output
from s2fnet.runtime.settings import PathLike
from s2fnet.runtime.text import csv_bytes, name_cell, number_cell, path_cell

Row = dict[str, Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson")
_OTHER_TABLES = (".json", ".xls", ".xlsx", ".ods", ".parquet")  # their readers would fail on a CSV
_FOREIGN_SUFFIXES = (*SUFFIXES, *_OTHER_TABLES, ".safetensors", ".pth", ".pt", ".gz")
_CELLS: dict[str, Any] = {"testset": name_cell, "image": path_cell, "fake_probability": number_cell}


class Sheet(NamedTuple):
    """JSON Lines have all of a row's fields, and failed files too. A CSV has `columns`."""

    path: PathLike
    columns: tuple[str, ...]
    command: str

    @property
    def is_json(self) -> bool:
        return Path(self.path).suffix.lower() in _JSON_SUFFIXES

    @property
    def header(self) -> bytes:
        return b"" if self.is_json else csv_bytes([self.columns])

    def lines(self, rows: Iterable[Row]) -> bytes:
        if self.is_json:
            return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        scored = (row for row in rows if row["error"] is None)
        return csv_bytes([_CELLS.get(c, str)(row[c]) for c in self.columns] for row in scored)

    def as_output(self) -> Output:
        check_table_name(self.path, may_be_json=True)
        return Output(self.path, f"an output of `{self.command}`", self._is_ours, may_stream=True)

    def _is_ours(self, content: bytes) -> bool:
        """A kill may have cut the first line short."""
        line, is_whole, _ = content.partition(b"\n")
        if not self.is_json:
            header = self.header.rstrip()
            return line.rstrip() == header if is_whole else header.startswith(line.rstrip())
        opening = f'{{"{self.columns[0]}": "'.encode()
        if is_whole:
            return line.startswith(opening) and b', "logit": ' in line and b', "error": ' in line
        return opening.startswith(line[: len(opening)]) and not line.endswith(b"}")


def check_table_name(path: PathLike, may_be_json: bool = False) -> None:
    name, foreign = Path(path).name, _FOREIGN_SUFFIXES + (() if may_be_json else _JSON_SUFFIXES)
    if name.lower().endswith(foreign) or archive_stem(name) is not None:
        harm = "would overwrite" if Path(path).exists() else "would be named like"
        choices = ".csv or .jsonl" if may_be_json else ".csv"
        raise InputError(f"{path}: a table of results {harm} a file of another kind; use {choices}")
