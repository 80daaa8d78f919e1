"""Builds, tests, sanitizes and times everything on a GPU, in under eight minutes and offline.

Each step has a time limit, and a failure does not stop the next one. The report is rewritten after
every step, so an interrupted run keeps what it has.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-m", "gpu"]
SMALL_CASES = ["tests/operators", "-k", "every_fused_size or (float64_reference and float32)"]
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--print-limit", "10", "--tool"]
OUR_KERNELS = ["--kernel-name", "regex=energy_|^[a-z_]+_kernel$"]
BENCH = [sys.executable, "-m", "bench"]
REHEARSAL = [sys.executable, "-m", "pytest", "bench", "-q", "--tb=short", "--rehearse"]


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] | None = None


# Seconds allowed, and the steps that run side by side in them. Timings run alone.
STAGES = [
    (45, [Step("build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"])]),
    (
        200,
        [
            Step("check", [sys.executable, "-m", "s2fnet", "check", "--device", "cuda"]),
            Step(
                "tests",
                [*PYTEST, "--continue-on-collection-errors", "-n", "8"],
                {"OMP_NUM_THREADS": "2"},
            ),
            Step(
                "memcheck",
                [*SANITIZER, "memcheck", *OUR_KERNELS, *PYTEST, *SMALL_CASES],
                {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            ),
            Step("racecheck", [*SANITIZER, "racecheck", *OUR_KERNELS, *PYTEST, *SMALL_CASES]),
            Step("compiling the baselines", [*REHEARSAL, "-m", "headline", "--compile", "-n", "4"]),
        ],
    ),
    (20, [Step("profile", [sys.executable, "-m", "bench.profile_step"])]),
    (145, [Step("the paper's shapes", [*BENCH, "--only", "headline", "--seconds", "110"])]),
    (55, [Step("other shapes", [*BENCH, "--only", "others", "--seconds", "35"])]),
]


def run(step, limit):
    """Whether the step passed, and its section of the report."""
    start = time.monotonic()
    try:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=os.environ | (step.environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return False, f"## {step.name}: FAILED to start\n\n{error}\n"
    try:
        output = process.communicate(timeout=limit)[0]
        verdict = "passed" if process.returncode == 0 else f"FAILED with exit {process.returncode}"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures that it has
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output, verdict = process.communicate()[0], "FAILED to finish"
    output = output.replace(str(ROOT), ".").replace(sys.prefix, "<python>")[-30_000:]
    heading = f"## {step.name}: {verdict} in {time.monotonic() - start:.0f} s"
    return verdict == "passed", f"{heading}\n\n```\n{output.strip()}\n```\n"


def write_report(path, stages):
    """Returns whether every step passed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for limit, steps in stages:
        with ThreadPoolExecutor(len(steps)) as pool:
            for passed, section in pool.map(run, steps, [limit] * len(steps)):
                outcomes.append((passed, section))
                print(section.partition("\n")[0].removeprefix("## "), flush=True)
        path.write_text("\n".join(["# GPU report\n", *(section for _, section in outcomes)]))
    return all(passed for passed, _ in outcomes)


if __name__ == "__main__":
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device, so there is nothing to report")
    sys.exit(not write_report(Path(sys.argv[1]), STAGES))
