"""`predict` and `eval` after a break, and on several processes."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from s2fnet import Monitor, Scoring, evaluate, load, predict_files, save
from tests.s2fnet.pictures import Recorder, lively_model, write_bad_files, write_set
from tests.s2fnet.processes import TORCHRUN, descendants, started

HERE = Scoring(batch_size=2, num_workers=0)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = tmp_path_factory.mktemp("scoring")
    write_bad_files(write_set(place / "data/gan") / "0_real")
    write_set(place / "data/sd", seed=1)
    save(lively_model(64), place / "w.safetensors")
    return place


@pytest.fixture(scope="module")
def model(place):
    return load(place / "w.safetensors")


def test_json_lines_hold_every_file_in_order(model, place, tmp_path):
    names = [
        place / "data/sd/1_fake/00.png",
        tmp_path / "gone.png",
        place / "data/gan/0_real/01.png",
    ]
    (tmp_path / "list").write_text("\n\n".join(map(str, names)))
    output = tmp_path / "x.jsonl"
    found = list(predict_files(model, files_from=tmp_path / "list", output=output, scoring=HERE))
    first, failed, last = map(json.loads, output.read_text().splitlines())
    assert list(first) == ["image", "logit", "fake_probability", "prediction", "reason", "error"]
    assert [*failed.values()] == [
        str(names[1]),
        None,
        None,
        None,
        None,
        "No such file or directory",
    ]
    assert [(r["image"], r["fake_probability"], r["prediction"]) for r in (first, last)] == found
    assert first["fake_probability"] == pytest.approx(
        1 / (1 + 2.718281828459045 ** -first["logit"])
    )


@given(
    st.sampled_from(["csv", "jsonl"]), st.integers(1, 16), st.integers(0, 90), st.integers(0, 40)
)
def test_any_torn_state_resumes_to_the_same_file(
    model, place, tmp_path, kind, rows, tear, tear_record
):
    whole, broken = (tmp_path / f"{name}.{kind}" for name in ("whole", "broken"))
    expected = list(predict_files(model, place / "data", output=whole, scoring=HERE))
    with closing(predict_files(model, place / "data", output=broken, scoring=HERE)) as results:
        list(islice(results, rows))
    for path, count in ((broken, tear), (tmp_path / f".broken.{kind}.resume", tear_record)):
        os.truncate(path, max(path.stat().st_size - count, 0))
    options = {"output": broken, "resume": True, "scoring": Scoring(batch_size=3, num_workers=0)}
    for _ in range(2):  # the second finds it finished
        monitor = Recorder()
        assert list(predict_files(model, place / "data", **options, monitor=monitor)) == expected
        assert (broken.read_bytes(), len(monitor.skipped)) == (whole.read_bytes(), 4)


class Interrupt(Monitor):
    done = 0

    def advance(self, images, loss=None):
        self.done += images
        if self.done == 12:
            raise KeyboardInterrupt


def test_eval_resumes_without_scoring_twice(model, place, tmp_path):
    def run(name, monitor):
        files = {"output": tmp_path / f"{name}.csv", "summary": tmp_path / f"{name}.txt"}
        return evaluate(model, place / "data", **files, resume=True, scoring=HERE, monitor=monitor)

    with pytest.raises(KeyboardInterrupt):
        run("broken", Interrupt())
    assert run("broken", rest := Interrupt()) == run("whole", Monitor())
    assert rest.done == 8
    for suffix in ("csv", "txt"):
        assert len({path.read_bytes() for path in tmp_path.glob(f"[bw]*.{suffix}")}) == 1


def test_another_job_is_not_resumed(model, place, tmp_path):
    def run(model=model, source="data", **changes):
        options = {"output": tmp_path / "x.csv", "resume": True, "scoring": HERE} | changes
        return list(predict_files(model, place / source, **options))

    run()
    before, tuned = (tmp_path / "x.csv").read_bytes(), load(place / "w.safetensors")
    tuned.head.bias.data += 1e-3
    for message, changes in {
        "other weights": {"model": tuned},
        "other files": {"source": "data/sd"},
        "threshold 0.5, not 0.6": {"threshold": 0.6},
        "seed 25, not 1": {"scoring": Scoring(seed=1)},
        "precision fp32, not bf16": {"scoring": Scoring(precision="bf16")},
        "degrade None, not jpeg:95": {"scoring": Scoring(degrade="jpeg")},
        "needs an --output": {"output": None},
    }.items():
        with pytest.raises(ValueError, match=message):
            run(**changes)
    (tmp_path / ".x.csv.resume").unlink()
    with pytest.raises(ValueError, match="its record"):
        run()
    assert (tmp_path / "x.csv").read_bytes() == before


@pytest.mark.parametrize("job", ["predict", "eval"])
def test_two_processes_are_killed_and_resume_to_one_process_s_file(model, place, tmp_path, job):
    (root := tmp_path / "many").mkdir()
    for number in range(40):
        (root / f"set{number}").symlink_to(place / "data" / ("sd" if number else "gan"))
    output, whole = tmp_path / "out.jsonl", tmp_path / "whole.jsonl"
    words = ["-m", "s2fnet", job, f"--weights={place}/w.safetensors", f"--output={output}"]
    words += ["--resume", "--batch-size=1", "--device=cpu"]
    words += [root] if job == "predict" else [f"--data-root={root}", f"--summary={tmp_path}/s.csv"]
    with started(*TORCHRUN, *words) as process:
        while not output.exists() or not output.stat().st_size:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        for pid in descendants(process.pid):
            os.kill(pid, signal.SIGKILL)
    rows = output.read_bytes().count(b"\n")
    with started(*TORCHRUN, *words) as process:
        printed, errors = process.communicate(timeout=120)
    if job == "predict":
        list(predict_files(model, root, output=whole, monitor=Recorder()))
    else:
        evaluate(model, root, output=whole, summary=tmp_path / "t.csv", monitor=Recorder())
        assert (tmp_path / "s.csv").read_bytes() == (tmp_path / "t.csv").read_bytes()
        assert printed.count("avg") == 1
    assert 0 < rows < 324
    assert output.read_bytes() == whole.read_bytes()
    assert (errors.count("Resuming after"), errors.count("empty.jpg"), process.returncode) == (
        1,
        1,
        1,
    )


def test_a_second_writer_is_refused(model, place, tmp_path):
    output = tmp_path / "x.csv"
    with closing(predict_files(model, place / "data", output=output, scoring=HERE)) as results:
        next(results)
        words = "predict", place / "data", f"--weights={place}/w.safetensors", f"--output={output}"
        second = subprocess.run([sys.executable, "-m", "s2fnet", *words], capture_output=True)
        assert b"another process is writing" in second.stderr
        assert len(list(results)) == 15
    assert output.read_bytes().count(b"\n") == 17
