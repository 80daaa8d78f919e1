"""Starting Python programs for a test, and finding what they started."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

TORCHRUN = (
    *("-m", "torch.distributed.run"),
    *("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
)


@contextmanager
def started(*words, threads=1):
    """In a process group of its own, which ends with the block."""
    with subprocess.Popen(
        [sys.executable, *words],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL if process.poll() else signal.SIGTERM)


def descendants(pid):
    """Children before their parents."""
    parents = {}
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(status.parent.name)] = int(status.read_text().rpartition(")")[2].split()[1])

    def below(parent):
        return [p for child, of in parents.items() if of == parent for p in (*below(child), child)]

    return below(pid)
