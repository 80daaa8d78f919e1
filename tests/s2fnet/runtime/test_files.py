import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from s2fnet.runtime.outputs import atomic_write, locked


def test_the_old_file_stands_until_the_new_one_is_whole(tmp_path):
    target = tmp_path / "scores.csv"
    target.write_text("old")
    with atomic_write(target) as temporary:
        temporary.write_text("new")
        assert (temporary.parent, temporary.suffix) == (tmp_path, ".csv")
        assert target.read_text() == "old"
    assert target.read_text() == "new"
    assert list(tmp_path.iterdir()) == [target]


def test_an_interruption_leaves_no_trace(tmp_path):
    def write_half():
        with atomic_write(target) as temporary:
            temporary.write_text("ne")
            raise KeyboardInterrupt

    target = tmp_path / "scores.csv"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_a_new_file_gets_the_usual_permissions_and_its_folders(tmp_path):
    (tmp_path / "usual").touch()
    with atomic_write(tmp_path / "a/b/new") as temporary:
        temporary.chmod(0o600)
    assert (tmp_path / "a/b/new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_link_and_its_target_s_permissions_survive(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to(real)
    with atomic_write(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o640)


@pytest.mark.parametrize("name", ["folder", "pipe", "file/below"])
def test_an_impossible_target_is_named(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match=re.escape(str(tmp_path / name))):
        atomic_write(tmp_path / name).__enter__()


def test_a_lock_refuses_a_second_job_of_the_same_process_and_leaves_no_file(tmp_path):
    with locked(tmp_path / "lock", ""), ExitStack() as second:
        for _ in range(2):
            with pytest.raises(FileExistsError, match="taken"):
                second.enter_context(locked(tmp_path / "lock", "taken"))
    assert not list(tmp_path.iterdir())


def test_a_forked_worker_that_outlives_a_kill_holds_no_lock(tmp_path):
    program = """
import os, pathlib, sys
from s2fnet.runtime.outputs import locked

with locked(pathlib.Path(sys.argv[1]), ""):
    if os.fork() == 0:
        print(flush=True)
    sys.stdin.read()
"""
    command = [sys.executable, "-c", program, path := tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(FileExistsError), locked(path, "taken"):
            pass
        job.kill()
        job.wait()
        with locked(path, "taken"):
            assert path.exists()
