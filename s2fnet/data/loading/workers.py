"""Processes that make batches, in order, and whose death can be traced to a file.

torch's DataLoader would not do. It hands batches over in /dev/shm, which a container caps at 64 MB,
and it answers a worker's death by raising from a signal handler, wherever the caller then is.
"""

__lazy_modules__ = ["joblib"]

import fcntl
import gc
import mmap
import multiprocessing
import os
import signal
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import islice
from multiprocessing.connection import Connection
from types import FrameType
from typing import NamedTuple

import joblib
import numpy as np
import torch

from s2f_kernels import release_memory
from s2fnet.data.datasets.paths import Paths
from s2fnet.data.images.decoding import MakeRoom
from s2fnet.data.loading.batch import Batch
from s2fnet.memory import available_memory, memory_file
from s2fnet.runtime.devices import made_current

_MOST_WORKERS = 16  # they decode 5,000 small images a second, and a GPU takes no more
_AHEAD = 2  # batches per worker
_WORKER_BYTES = 2**29
_PIXEL_BYTES = 16  # at the peak: the decoder's buffers, Pillow's image, ours and a transform's
_UNIT_PIXELS = _WORKER_BYTES // _PIXEL_BYTES // 2
_NO_FILE = -1
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}

# Is entered around the work on one file, given by its index.
Reading = Callable[[int], AbstractContextManager[MakeRoom]]
# Makes the batch of a number. It must not open the files in the mapping, which has the causes.
_Make = Callable[[int, Reading, Mapping[int, str]], Batch]


class WorkerDied(ChildProcessError):
    """A process that read images was killed, or crashed."""


def _memory_share() -> int:
    """Half of what is free is the workers', and torchrun's processes share it."""
    return available_memory() // 2 // _local_processes()


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_workers() -> int:
    if multiprocessing.current_process().daemon:  # a Pool's worker may have no children
        return 0
    cores = joblib.cpu_count() // _local_processes()
    return max(min(cores, _MOST_WORKERS, _memory_share() // _WORKER_BYTES), 1)


class _Task(NamedTuple):
    number: int
    slot: int  # the file in memory that takes the batch's pixels


class _Worker(ExitStack):
    """Lives in the parent, and as a copy in the process that `start` forks."""

    def __init__(self, make: _Make, place: int, room: int, units: int) -> None:
        super().__init__()
        self.make, self.place, self.room, self.units = make, place, room, units
        self.slots = deque(_memory_file(self) for _ in range(_AHEAD))
        self.current = np.frombuffer(mmap.mmap(-1, 8), np.int64)
        self.tasks: deque[_Task] = deque()

    def start(self, fatal: Mapping[int, str]) -> None:
        context, self.current[0] = multiprocessing.get_context("fork"), _NO_FILE
        with _signals_held():
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=self._serve, args=(theirs, fatal), daemon=True)
            with theirs:
                self.process.start()
            self.callback(self.stop)
        for task in self.tasks:
            self._send(task)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def submit(self, number: int) -> None:
        self.slots.rotate()
        self.tasks.append(_Task(number, self.slots[0]))
        self._send(self.tasks[-1])

    def _send(self, task: _Task) -> None:
        with suppress(ConnectionError):  # `collect` will find it dead
            self.pipe.send(task)

    def collect(self, device: torch.device) -> Batch | None:
        """The oldest task's batch, or None if the process has died."""
        try:
            while not self.pipe.poll(1):  # another fork may hold its end of the pipe open
                if not self.process.is_alive():
                    return None
            answer = self.pipe.recv()
        except (EOFError, OSError):
            return None
        if isinstance(answer, Exception):
            raise answer
        shape, dtype, *rest = answer
        with made_current(device):
            data = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        _transfer(os.preadv, self.tasks.popleft().slot, data)
        return Batch(data, *rest)

    def cause_of_death(self) -> str:
        self.process.join(5)
        code = self.process.exitcode or 0
        if code == -signal.SIGKILL:
            return "killed, perhaps for lack of memory"
        return f"{signal.strsignal(-code)}".lower() if code < 0 else f"exit code {code}"

    @contextmanager
    def reading(self, index: int) -> Iterator[MakeRoom]:
        """Very large images take turns: each locks its share of `room`, which a death unlocks."""

        def make_room(pixels: int) -> None:
            if pixels > _UNIT_PIXELS:
                needed = min(-(-pixels // _UNIT_PIXELS), self.units)
                start = self.place % (self.units // needed) * needed
                fcntl.lockf(self.room, fcntl.LOCK_EX, needed, start)
                held.callback(fcntl.lockf, self.room, fcntl.LOCK_UN)
                held.callback(release_memory)

        self.current[0] = index
        with ExitStack() as held:
            yield make_room
        self.current[0] = _NO_FILE

    def _serve(self, pipe: Connection, fatal: Mapping[int, str]) -> None:
        gc.freeze()  # the parent's garbage may hold GPU memory, which a child cannot free
        self.pipe.close()
        _obey_only_the_parent()
        torch.set_num_threads(1)
        with suppress(EOFError, ConnectionError):  # the parent is gone
            while True:
                number, slot = pipe.recv()
                try:
                    data, *rest = self.make(number, self.reading, fatal)
                    _transfer(os.pwritev, slot, data)
                except Exception as error:
                    pipe.send(_portable(error))
                else:
                    pipe.send((tuple(data.shape), data.dtype, *rest))
        os._exit(0)


def made_by_workers(
    make: _Make,
    paths: Paths,
    numbers: range,
    count: int,
    device: torch.device,
    on_death: Callable[[str], None] | None,
) -> Generator[Batch, None, None]:
    """Without `on_death`, a death raises WorkerDied. With it, the worker starts again.

    A file is given up once it has killed two workers: the first may have died for another's sake.
    """
    waiting, deaths, fatal = iter(numbers), Counter[tuple[int, int]](), dict[int, str]()
    count = min(count, len(numbers))
    release_memory()  # a page shared with a worker is copied when we next write to it
    with ExitStack() as stack:
        room, units = _memory_file(stack), max(_memory_share() // (_UNIT_PIXELS * _PIXEL_BYTES), 1)
        workers = [stack.enter_context(_Worker(make, n, room, units)) for n in range(count)]
        for turn, number in enumerate(islice(waiting, _AHEAD * count)):
            if turn < count:
                workers[turn].start(fatal)
            workers[turn % count].submit(number)
        for turn, number in enumerate(numbers):
            worker = workers[turn % count]
            while (batch := worker.collect(device)) is None:
                index, cause = int(worker.current[0]), worker.cause_of_death()
                busy = "" if index == _NO_FILE else f" while reading {paths[index]}"
                message = f"a worker process died{busy} ({cause})"
                deaths[number, index] += 1
                if on_death is None or deaths[number, index] > 2:
                    raise WorkerDied(message)
                if deaths[number, index] == 2 and busy:
                    fatal[index] = f"it killed the worker process that read it ({cause})"
                else:
                    on_death(f"{message}; trying again")
                worker.stop()
                worker.start(fatal)
            for following in islice(waiting, 1):
                worker.submit(following)
            yield batch


def _memory_file(owner: ExitStack) -> int:
    owner.callback(os.close, descriptor := memory_file())
    return descriptor


def _transfer(call: Callable[..., int], slot: int, data: torch.Tensor) -> None:
    content, done = data.detach().reshape(-1).view(torch.uint8).numpy(), 0
    while done < len(content):  # one call moves at most 2 GB
        done += call(slot, [content[done:]], done)


def _portable(error: Exception) -> Exception:
    """An error, perhaps of a user's transform, in a form that any pickle takes."""
    builtin: type[Exception] = next(
        kind for kind in type(error).__mro__ if kind.__module__ == "builtins"
    )
    portable = (RuntimeError if issubclass(builtin, UnicodeError) else builtin)(str(error))
    if isinstance(error, OSError) and error.errno:  # it tells a full machine from a fault of ours
        portable = OSError(error.errno, error.strerror, error.filename and str(error.filename))
    portable.add_note(f"In a worker process:\n{traceback.format_exc()}")
    return portable


@contextmanager
def _signals_held() -> Iterator[None]:
    """Python drops what a signal's handler raises inside the hooks of a fork, so it runs after.

    A child starts with the signals blocked. That would not do here: any thread can take one.
    """
    heard: list[tuple[int, FrameType | None]] = []
    is_main = threading.current_thread() is threading.main_thread()  # no other runs handlers
    handlers: dict[int, Callable[..., object]] = {
        n: handler for n in _STOP_SIGNALS if is_main and callable(handler := signal.getsignal(n))
    }
    with ExitStack() as stack:
        stack.callback(lambda: [handlers[number](number, frame) for number, frame in heard])
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, handler)
            signal.signal(number, lambda *call: heard.append(call))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def _obey_only_the_parent() -> None:
    """A terminal or a scheduler signals every process, but the parent still has a step to end."""
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo(_STOP_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
