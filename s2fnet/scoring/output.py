"""A job's table with a row per image, and beside it the record that `--resume` goes on from.

The record has a line with the job's settings, then a line of exact scores for each batch. The
table follows from it, so a resumed job writes the table again, and a torn row does no harm.
"""

import json
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from s2fnet.data.datasets.archives import archive_stem
from s2fnet.data.images.decoding import SUFFIXES
from s2fnet.runtime.errors import InputError
from s2fnet.runtime.outputs import Output, is_stream, locked
from s2fnet.runtime.settings import PathLike
from s2fnet.runtime.text import csv_bytes, name_cell, number_cell, path_cell

ImageRow = dict[str, Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson")
_OTHER_TABLES = (".json", ".xls", ".xlsx", ".ods", ".parquet")  # their readers would fail on a CSV
_FOREIGN_SUFFIXES = (*SUFFIXES, *_OTHER_TABLES, ".safetensors", ".pth", ".pt", ".gz")
_CELLS: dict[str, Any] = {"testset": name_cell, "image": path_cell, "fake_probability": number_cell}

_VERSION = 1
_RECALLED_AT_ONCE = 4096
_SYNC_SECONDS = 5.0
_UNRECORDED = {"draws": 1}  # in the records of earlier releases
_IN_WORDS = {
    "weights": "other weights",
    "files": "other files",
    "calibration": "another calibration",
}


class FileScore(NamedTuple):
    """What the record holds of a file."""

    logit: float | None
    detail: str  # the file's format, or else why it has no score
    failed_check: str | None = None


class Table(NamedTuple):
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

    def lines(self, rows: Iterable[ImageRow]) -> bytes:
        if self.is_json:
            return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        scored = (row for row in rows if row["error"] is None)
        return csv_bytes([_CELLS.get(c, str)(row[c]) for c in self.columns] for row in scored)

    def as_output(self) -> Output:
        check_table_name(self.path, may_be_json=True)
        return Output(self.path, f"an output of `{self.command}`", self._is_ours, may_stream=True)

    def begun_on(self) -> str | None:
        """The kind of device in its record, if there is a job to go on with."""
        output, record = Path(self.path), _beside(self.path, "resume")
        if not (output.is_file() and output.stat().st_size and record.is_file()):
            return None
        with record.open("rb") as file:
            return _settings_in(file).get("device")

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


class Writer(ExitStack):
    """Of a table and its record. A stream has no record, and without `open` nothing is written."""

    _table: Table | None = None
    _output: Any = None
    _record: Any = None

    def open(self, table: Table, settings: dict[str, Any], resume: bool) -> None:
        path, self._table, self._synced_at = Path(table.path), table, time.monotonic()
        if is_stream(path):
            self._output = self.enter_context(path.open("ab"))
        else:
            self._open_files(path, {"version": _VERSION, **settings}, resume)
        self._output.write(table.header)
        self._output.flush()

    def _open_files(self, path: Path, settings: dict[str, Any], resume: bool) -> None:
        target, record = path.resolve(), _beside(path, "resume")
        target.parent.mkdir(parents=True, exist_ok=True)
        refusal = f"{path}: another process is writing this file"
        self.enter_context(locked(_beside(path, "lock"), refusal))
        target.open("ab").close()
        self._output = self.enter_context(target.open("r+b"))
        if resume and target.stat().st_size:
            if not record.exists():
                raise InputError(
                    f"cannot resume {path}: its record {record.name} is not with it, so its "
                    "weights and settings are unknown. Leave out --resume to start again"
                )
            self._record = self.enter_context(record.open("r+b"))
            _require_same_job(path, _settings_in(self._record), settings)
        else:
            self._output.truncate(0)  # first, so that no old row passes for the new job's
            self._record = self.enter_context(record.open("w+b"))
            self._append(settings)

    def recall(self) -> list[FileScore]:
        """The next scores of the job's earlier runs. After the last, new ones may be added."""
        scores: list[FileScore] = []
        record = self._record
        while record and len(scores) < _RECALLED_AT_ONCE and (line := _next_line(record)):
            scores += (FileScore(*fields) for fields in line)
        if record and not scores:
            record.truncate(record.tell())
            self._output.truncate(self._output.tell())
        return scores

    def write(self, rows: list[ImageRow], new: list[FileScore]) -> None:
        """Recalled scores are in the record already."""
        if self._record and new:
            self._append([score if score.failed_check else score[:2] for score in new])
        if self._table:
            self._output.write(self._table.lines(rows))
            self._output.flush()

    def _append(self, line: object) -> None:
        self._record.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        self._record.flush()
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:  # against a power cut
            os.fdatasync(self._record.fileno())
            self._synced_at = time.monotonic()


def _beside(output: PathLike, suffix: str) -> Path:
    target = Path(output).resolve()
    return target.with_name(f".{target.name}.{suffix}")


def _settings_in(record: IO[bytes]) -> dict[str, Any]:
    return line if isinstance(line := _next_line(record), dict) else {}


def _next_line(record: IO[bytes]) -> Any:
    start, line = record.tell(), record.readline()
    try:
        return json.loads(line[: line.rindex(b"\n")])
    except ValueError:  # torn by a kill
        record.seek(start)
        return None


def _require_same_job(path: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    for name, value in json.loads(json.dumps(now)).items():
        if (then := before.get(name, _UNRECORDED.get(name))) != value:
            change = _IN_WORDS.get(name, f"{name} {then}, not {value}")
            raise InputError(
                f"cannot resume {path}: it was begun with {change}. "
                "Use another output, or leave out --resume to start again"
            )
