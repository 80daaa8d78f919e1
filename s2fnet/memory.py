"""The memory there is, and glibc's allocator, which maps and zeroes every large tensor afresh."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MFD_CLOEXEC = 1


def keep_freed_memory() -> None:
    """Makes the whole process reuse what it frees. The commands call this; the jobs do not."""
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def memory_file() -> int:
    """The descriptor of a file that takes room in neither /dev/shm nor the temporary folder."""
    if (descriptor := _LIBC.memfd_create(b"s2fnet", _MFD_CLOEXEC)) < 0:  # conda's `os` lacks it
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def available_memory() -> int:
    """In bytes: what the machine has to spare, or a container's or a scheduler's lower limit."""
    limits = [1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # no such limit
                limits.append(int(Path(f"/sys/fs/cgroup/{controller}{folder}", name).read_text()))
    return min(limits)
