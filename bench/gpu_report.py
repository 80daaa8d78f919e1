"""Builds, tests, sanitizes and times everything on a GPU, in under ten minutes and offline.

Each step has a time limit, and a failure does not stop the next one. Every line is printed and
added to the report as it comes, so an interrupted run keeps what it has. --rehearse tries the steps
without a GPU.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import joblib
import torch

ROOT = Path(__file__).parent.parent
PYTHON = [sys.executable, "-m"]
PYTEST = [*PYTHON, "pytest", "-q", "--tb=short", "--show-capture=no", "--disable-warnings"]
PYTEST += ["-p", "bench.report_plugin", "--no-summary"]
SMALL_CASES = "fused_sizes or (float64_reference and float32) or (two_planar_sources and bf16)"
# Libraries probe the driver with calls that may fail, and handle that.
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
OUR_KERNELS = ["--print-limit", "10", "--kernel-name", "regex=energy_|^[a-z_]+_kernel$"]
MOST_WORKERS = 16  # each holds a context on the card
_GRACE = 3  # seconds between asking a step to stop and killing it


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] | None = None


def stages(rehearsal):
    """Seconds allowed, and the steps that run side by side in them.

    Timings run alone. So do the huge cases, which take up to 30 GB of the card each.
    """
    levels = {"S2F_ONLY_LEVEL": "default"} if rehearsal else None
    # A rehearsal takes one of the paper's shapes that is quick to run, and a small model.
    chosen = ["-k", "test_smash[-299 or test_model[True-3-"] if rehearsal else []
    device, precisions = ("cpu", ["tf32"]) if rehearsal else ("cuda", ["tf32", "float32"])
    # Compiling takes the tests far longer than running, so they get a process for each core.
    workers = ["-n", str(min(joblib.cpu_count(), MOST_WORKERS)), "--maxschedchunk", "1"]

    def tests(marks, *options):
        # Without a card all of them would skip. Collecting fails if a selection has gone stale.
        return [*PYTEST, "-m", marks, *options, *["--collect-only", "-qq"] * rehearsal]

    def sanitized(tool, **environment):
        prefix = [] if rehearsal else [*SANITIZER, "--tool", tool, *OUR_KERNELS]
        command = tests("gpu", "tests/s2f_kernels/ops", "-k", SMALL_CASES)
        return Step(tool, [*prefix, *command], environment)

    def choosing(name, *options):
        return Step(name, [*PYTHON, "bench.choices", *options])

    def bench(name, part, seconds):
        return Step(name, [*PYTHON, "bench", "--only", part, "--seconds", str(seconds), *chosen])

    baselines = [*PYTEST, "bench", "--rehearse", "-m", "headline", "--compile", *chosen]
    baselines += [] if rehearsal else ["-n", "5", "--maxschedchunk", "1"]
    return [
        (45, [Step("build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"], levels)]),
        (
            200,
            [
                Step("tests", tests("gpu and not huge", *workers), {"OMP_NUM_THREADS": "1"}),
                Step("check", [*PYTHON, "s2fnet", "check", "--device", device]),
                Step("compiling the baselines", baselines),
                *(choosing(f"compiling for {name}", "--only", name) for name in precisions),
            ],
        ),
        (30, [Step("huge cases", tests("gpu and huge", "tests/s2f_kernels/ops"))]),
        (50, [sanitized("memcheck", PYTORCH_NO_CUDA_MEMORY_CACHING="1"), sanitized("racecheck")]),
        # What was timed so far shared the card, so this starts afresh.
        (70, [choosing("every candidate")]),
        (25, [Step("profile", [*PYTHON, "bench.profile_step", *["--batch=1"] * rehearsal])]),
        (100, [bench("the paper's shapes", "headline", 80)]),
        (40, [bench("other shapes", "others", 20)]),
    ]


class Report:
    """A section for each step, in a file that is whole after every line."""

    def __init__(self, path, title):
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._title, self._lock = path, title, threading.Lock()
        self._verdicts, self._lines = {}, {}

    def add(self, step, line):
        line = line.rstrip().replace(str(ROOT), ".").replace(sys.prefix, "<python>")
        with self._lock:
            self._lines.setdefault(step.name, []).append(line)
            self._show(f"{step.name} | {line}")

    def judge(self, step, verdict):
        with self._lock:
            self._verdicts[step.name] = verdict
            self._show(f"{step.name}: {verdict}")

    def _show(self, line):
        print(line, flush=True)
        sections = (
            f"## {name}: {verdict}\n\n```\n{'\n'.join(self._lines.get(name, [])).strip()}\n```\n"
            for name, verdict in self._verdicts.items()
        )
        partial = self._path.with_suffix(".partial")
        partial.write_text("\n".join([f"# {self._title}\n", *sections]))
        partial.replace(self._path)


def run(step, limit, report):
    """Whether the step passed."""
    start = time.monotonic()
    report.judge(step, "started")
    try:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | (step.environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        report.add(step, str(error))
        report.judge(step, "FAILED to start")
        return False
    with process, ThreadPoolExecutor(1) as reader:
        reader.submit(lambda: [report.add(step, line) for line in process.stdout])
        try:
            status = process.wait(limit)
            verdict = "passed" if status == 0 else f"FAILED with exit {status}"
        except subprocess.TimeoutExpired:
            verdict = "FAILED to finish"
            os.killpg(process.pid, signal.SIGINT)  # pytest then prints its counts
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    report.judge(step, f"{verdict} in {time.monotonic() - start:.0f} s")
    return verdict == "passed"


def write_report(path, title, stages):
    """Returns whether every step passed."""
    report, outcomes = Report(path, title), []
    for limit, steps in stages:
        with ThreadPoolExecutor(len(steps)) as pool:
            outcomes += pool.map(run, steps, [limit] * len(steps), [report] * len(steps))
    return all(outcomes)


def rehearse():
    """On the CPU, with more time, and into a file that is thrown away."""
    # It builds the C++ kernels for the baseline instruction set alone.
    os.environ.update(CUDA_VISIBLE_DEVICES="", ATEN_CPU_CAPABILITY="default")
    slower = [(10 * limit, steps) for limit, steps in stages(rehearsal=True)]
    with tempfile.TemporaryDirectory() as folder:
        return write_report(Path(folder, "rehearsal.md"), "Rehearsal, without a GPU", slower)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description=__doc__)
    parser.add_argument("report", type=Path, help="the file to write")
    parser.add_argument("--rehearse", action="store_true", help="use no GPU, and write no file")
    arguments = parser.parse_args()
    if arguments.rehearse:
        return not rehearse()
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no CUDA device, so there is nothing to report"
    title = f"{torch.cuda.get_device_name()}: GPU report"
    with tempfile.TemporaryDirectory() as cache:  # the user's own choices stay as they are
        os.environ["TRITON_CACHE_DIR"] = cache
        return not write_report(arguments.report, title, stages(rehearsal=False))


if __name__ == "__main__":
    sys.exit(main())
