"""The worker processes: how many there are, and what their death costs."""

import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import pytest
import torch
from typer.testing import CliRunner

from s2fnet import Scoring, evaluate, load, memory, predict_files, train
from s2fnet.cli import app
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.loading import loader, workers
from s2fnet.data.loading.loader import Batches
from tests.s2fnet.pictures import Recorder, lively_model, write_set
from tests.s2fnet.processes import started


def deadly(monkeypatch, name, once=None):
    """The decoder crashes on this file: always, or until the file `once` is there."""

    def decode(file, path, make_room, real=loader.decode):
        if path.endswith(name) and not (once and once.exists()):
            if once:
                once.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return real(file, path, make_room)

    monkeypatch.setattr(loader, "decode", decode)


@pytest.mark.parametrize("batch_size", [3, 8])
def test_scoring_loses_only_the_file_that_kills(tmp_path, monkeypatch, batch_size):
    model, root, monitor = lively_model(16), write_set(tmp_path), Recorder()
    whole = list(predict_files(model, root))
    deadly(monkeypatch, "1_fake/00.png")
    options = {"scoring": Scoring(batch_size=batch_size), "monitor": monitor}
    assert list(predict_files(model, root, **options)) == whole[:4] + whole[5:]
    assert monitor.skipped == [
        (
            whole[4].image,
            "it killed the worker process that read it (killed, perhaps for lack of memory)",
        )
    ]
    assert evaluate(model, root, **options).mean[:3] == (4, 3, 1)


def test_a_death_that_does_not_repeat_costs_nothing(tmp_path, monkeypatch):
    deadly(monkeypatch, "1_fake/00.png", once=tmp_path / "died")
    found = predict_files(lively_model(16), write_set(tmp_path), monitor=(monitor := Recorder()))
    assert (len(list(found)), monitor.skipped) == (8, [])
    assert "a worker process died while reading" in monitor.warnings[0]


def test_training_saves_and_says_so_plainly(tmp_path, monkeypatch):
    settings = {"train_root": write_set(tmp_path / "in"), "image_size": 16, "batch_size": 2}
    train(tmp_path / "whole", **settings, epochs=1, device="cpu")
    deadly(monkeypatch, "1_fake/00.png")
    words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    words += [f"--output-dir={tmp_path}/run", "--epochs=1", "--device=cpu"]
    result = CliRunner().invoke(app, ["train", *words], catch_exceptions=False)
    assert result.exit_code == 1
    assert (
        f"error: a worker process died while reading {tmp_path}/in/1_fake/00.png" in result.stderr
    )
    monkeypatch.undo()
    train(tmp_path / "run", resume=True, device="cpu")
    models = (load(tmp_path / name / "model_latest.safetensors") for name in ("whole", "run"))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("cores", "gigabytes", "processes", "expected"),
    [(128, 512, 1, 16), (128, 4, 1, 4), (128, 32, 8, 4), (2, 64, 1, 2), (2, 0, 4, 1)],
)
def test_the_default_count_fits_the_machine(monkeypatch, cores, gigabytes, processes, expected):
    assert 0 < memory.available_memory() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(workers, "available_memory", lambda: gigabytes << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert workers.default_workers() == expected


def test_large_images_take_turns(tmp_path, monkeypatch):
    def alone(pixels):
        (tmp_path / "busy").touch(exist_ok=False)
        time.sleep(0.02)
        (tmp_path / "busy").unlink()
        return pixels

    monkeypatch.setattr(workers, "_UNIT_PIXELS", 1000)
    monkeypatch.setattr(workers, "available_memory", lambda: 100_000)
    batches = Batches(find_images(write_set(tmp_path)), range(8), 1, [alone])
    assert [index for batch in batches.load(4) for index in batch.indices] == [*range(8)]


def test_workers_need_no_dev_shm_and_leave_nothing(tmp_path):
    def state():
        files = len(list(Path("/proc/self/fd").iterdir()))
        return files, signal.getsignal(signal.SIGCHLD), threading.active_count()

    batches = Batches(find_images(write_set(tmp_path)), range(8), 2, [])
    list(batches.load(1))
    before = state()
    for batch in (loaded := batches.load(2)):
        assert not batch.data.is_shared()
        loaded.close()
    assert state() == before


def test_a_transform_s_error_reaches_the_caller(tmp_path):
    paths = find_images(write_set(tmp_path))
    with pytest.raises(ZeroDivisionError):
        list(Batches(paths, range(8), 2, [lambda _: 1 / 0]).load(1))
    with pytest.raises(TypeError, match="tensors of one shape, got ndarray"):
        list(Batches(paths, range(8), 2, [torch.Tensor.numpy]).load(1))


def test_workers_need_neither_a_temporary_folder_nor_python_s_memfd(tmp_path, monkeypatch):
    batches = Batches(find_images(write_set(tmp_path)), range(8), 2, [])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.delattr(os, "memfd_create", raising=False)
    for found, expected in zip(batches.load(2), batches.load(0), strict=True):
        assert torch.equal(found.data, expected.data)


def test_workers_have_their_parent_s_priority(tmp_path):
    def priority(_):
        return torch.tensor([os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)])

    (batch,) = Batches(find_images(write_set(tmp_path)), range(1), 1, [priority]).load(1)
    assert torch.equal(batch.data[0], priority(None))


INTERRUPTED = """
import multiprocessing, os, signal, sys, threading
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.loading.loader import Batches

def state():
    handlers = map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))
    return *handlers, signal.pthread_sigmask(signal.SIG_BLOCK, [])

def hook(moment):
    def send():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)

    if moment == when == "after_in_child":
        os.killpg(0, number)  # as a terminal does
    elif moment == when:
        (thread := threading.Thread(target=send)).start()  # any thread may take a signal
        thread.join()

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
before, moments = state(), ("before", "after_in_parent", "after_in_child")
os.register_at_fork(**{moment: lambda moment=moment: hook(moment) for moment in moments})
for when in moments:
    for number in (signal.SIGINT, signal.SIGTERM):
        try:
            list(Batches(find_images(sys.argv[1]), range(8), 2, []).load(1))
        except BaseException as error:
            print(type(error).__name__, multiprocessing.active_children(), state() == before)
"""


def test_a_signal_during_a_fork_stops_the_job(tmp_path):
    with started("-c", INTERRUPTED, write_set(tmp_path)) as process:
        out, err = process.communicate(timeout=120)
    assert (out, err) == ("KeyboardInterrupt [] True\nSystemExit [] True\n" * 3, "")


def test_any_thread_can_start_workers(tmp_path):
    batches = Batches(find_images(write_set(tmp_path)), range(8), 2, [])
    with ThreadPoolExecutor(1) as thread:
        assert len(thread.submit(list, batches.load(1)).result()) == 4
