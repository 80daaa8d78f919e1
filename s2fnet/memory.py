"""glibc's allocator, which by default has the kernel map and zero every large tensor afresh."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Makes the whole process reuse what it frees. The commands call this; the jobs do not."""
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """For before a fork: a page shared with a worker is copied when we next write to it."""
    _LIBC.malloc_trim(0)
