"""A job's output, and beside it the record that `--resume` goes on from.

The record has a line with the job's settings, then a line of exact results for each batch. The
output follows from it, so a resumed job writes the output again, and a torn row does no harm.
"""

import json
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from s2fnet.runtime.errors import InputError
from s2fnet.runtime.outputs import is_stream, locked
from s2fnet.scoring.sheets import Sheet

_VERSION = 1
_RECALLED_AT_ONCE = 4096
_SYNC_SECONDS = 5.0
_UNRECORDED = {"draws": 1}  # in the records of earlier releases
_IN_WORDS = {
    "weights": "other weights",
    "files": "other files",
    "calibration": "another calibration",
}


class Result(NamedTuple):
    logit: float | None
    detail: str  # the file's format, or else why it has no score
    doubt: str | None = None


def begun_on(sheet: Sheet) -> str | None:
    """The kind of device in an output's record, if there is a job to go on with."""
    target = Path(sheet.path).resolve()
    if not (target.is_file() and target.stat().st_size and _record_of(target).is_file()):
        return None
    with _record_of(target).open("rb") as record:
        return _settings_in(record).get("device")


def _record_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.resume")


def _settings_in(record: IO[bytes]) -> dict[str, Any]:
    return line if isinstance(line := _next_line(record), dict) else {}


def _next_line(record: IO[bytes]) -> Any:
    start, line = record.tell(), record.readline()
    try:
        return json.loads(line[: line.rindex(b"\n")])
    except ValueError:  # torn by a kill
        record.seek(start)
        return None


class Ledger(ExitStack):
    def __init__(self, sheet: Sheet | None, settings: dict[str, Any]) -> None:
        super().__init__()
        self.sheet, self.settings = sheet, {"version": _VERSION, **settings}
        self._output: Any = None
        self._record: Any = None
        self._synced_at = time.monotonic()

    def open(self, resume: bool) -> None:
        if self.sheet is None:
            return
        if is_stream(self.sheet.path):
            self._output = self.enter_context(Path(self.sheet.path).open("ab"))  # noqa: SIM115
        else:
            self._open_files(Path(self.sheet.path), resume)
        self.write(self.sheet.header)

    def _open_files(self, path: Path, resume: bool) -> None:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        refusal = f"{path}: another process is writing this file"
        self.enter_context(locked(target.with_name(f".{target.name}.lock"), refusal))
        target.open("ab").close()
        self._output = self.enter_context(target.open("r+b"))
        record = _record_of(target)
        if resume and target.stat().st_size:
            if not record.exists():
                raise InputError(
                    f"cannot resume {path}: its record {record.name} is not with it, so its "
                    "weights and settings are unknown. Leave out --resume to start again"
                )
            self._record = self.enter_context(record.open("r+b"))
            self._require_same_job(path, _settings_in(self._record))
        else:
            self._output.truncate(0)  # first, so that no old row passes for the new job's
            self._record = self.enter_context(record.open("w+b"))
            self._append(self.settings)

    def _require_same_job(self, path: Path, before: dict[str, Any]) -> None:
        for name, value in json.loads(json.dumps(self.settings)).items():
            if (then := before.get(name, _UNRECORDED.get(name))) != value:
                change = _IN_WORDS.get(name, f"{name} {then}, not {value}")
                raise InputError(
                    f"cannot resume {path}: it was begun with {change}. "
                    "Use another output, or leave out --resume to start again"
                )

    def recall(self) -> list[Result]:
        """The next results of the job's earlier runs. After the last, new ones may be added."""
        results: list[Result] = []
        record = self._record
        while record and len(results) < _RECALLED_AT_ONCE and (line := _next_line(record)):
            results += (Result(*fields) for fields in line)
        if record and not results:
            record.truncate(record.tell())
            self._output.truncate(self._output.tell())
        return results

    def add(self, results: list[Result]) -> None:
        if self._record:
            self._append([result if result.doubt else result[:2] for result in results])

    def _append(self, line: object) -> None:
        self._record.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        self._record.flush()
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:  # against a power cut
            os.fdatasync(self._record.fileno())
            self._synced_at = time.monotonic()

    def write(self, lines: bytes) -> None:
        self._output.write(lines)
        self._output.flush()
