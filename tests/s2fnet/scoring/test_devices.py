"""Where `predict`, `explain` and `eval` run, on a machine with pretended GPUs."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from typer.testing import CliRunner

from s2fnet import load, predict_files, save
from s2fnet.cli import app
from s2fnet.models.detector import Detector
from s2fnet.runtime.devices import CPU
from s2fnet.scoring import job
from tests.s2fnet.pictures import lively_model, png, write_archive, write_image, write_set
from tests.s2fnet.processes import TORCHRUN, started


def pretend_cards(monkeypatch, count=2):
    """A model that is sent to one only says so, and computes on the CPU."""
    cards = SimpleNamespace(count=count, asked=False, current=None, used=set())

    def device_count():
        cards.asked = True
        return cards.count

    @contextmanager
    def make_current(device):
        before, cards.current = cards.current, str(device)
        try:
            yield
        finally:
            cards.current = before

    def to(model, device):
        model.sent_to = device
        return model

    def place_of(model):
        return getattr(model, "sent_to", CPU)

    def forward(model, views, real=Detector.forward):
        cards.used.add(place := str(place_of(model)))
        assert place == (cards.current or "cpu")
        return real(model, views)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: device_count() > 0)
    monkeypatch.setattr(torch.cuda, "device_count", device_count)
    monkeypatch.setattr(torch.cuda, "device", make_current)
    monkeypatch.setattr(Detector, "to", to)
    monkeypatch.setattr(Detector, "forward", forward)
    monkeypatch.setattr(job, "device_of", place_of)
    return cards


@pytest.fixture
def cards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(lively_model(16), "w.safetensors")
    write_set(Path("few"), 8, 8)
    write_set(Path("many"), 8, 9)
    return pretend_cards(monkeypatch)


def run(cards, line, code=0, stdin=None):
    cards.used, cards.asked = set(), False
    words = [*line.split(), "--weights=w.safetensors"]
    words += [] if line.startswith("explain") else ["--num-workers=0"]
    result = CliRunner().invoke(app, words, input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize(
    ("line", "device"),
    [
        ("predict few", "cpu"),
        ("predict many", "cuda:0"),
        ("predict few --device cuda:1", "cuda:1"),
        ("predict many --device cpu", "cpu"),
        ("predict few --output new.csv --resume", "cpu"),
        ("explain few/0_real/00.png", "cpu"),
        ("explain few/0_real/00.png --device cuda", "cuda:0"),
        ("eval --data-root few", "cuda:0"),
    ],
)
def test_a_few_files_stay_on_the_cpu_and_leave_cuda_alone(cards, line, device):
    run(cards, line)
    assert (cards.used, cards.asked) == ({device}, device != "cpu")


def test_many_files_need_no_gpu(cards):
    cards.count = 0
    run(cards, "predict many")
    assert cards.used == {"cpu"}


def test_a_function_moves_a_model_only_if_asked(cards):
    model = load("w.safetensors")
    for choose, used in ((False, {"cpu"}), (True, {"cpu", "cuda:0"})):
        assert len(list(predict_files(model, "many", choose_device=choose))) == 17
        assert (cards.used, cards.current) == (used, None)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 12))
@example(1, 14, 1)
@example(1, 15, 1)
@example(1, 1, 15)
def test_files_count_wherever_they_come_from(cards, named, packed, listed):
    image = str(write_image(Path("a.png")))
    write_archive(Path("a.zip"), {f"{number}.png": png() for number in range(packed)})
    line = f"predict {f'{image} ' * named} a.zip --files-from -"
    total = named + packed + listed
    assert len(run(cards, line, stdin=f"{image}\n" * listed).stdout.splitlines()) == total
    assert cards.used == {"cpu" if total <= 16 else "cuda:0"}


def break_off(output):
    """Keeps the settings and the first batch."""
    record = Path(f".{output}.resume")
    record.write_bytes(b"".join(record.read_bytes().splitlines(keepends=True)[:2]))


@pytest.mark.parametrize("command", ["predict few", "predict many", "eval --data-root many"])
@pytest.mark.parametrize(("device", "other"), [("cpu", "cuda"), ("cuda:0", "cpu")])
def test_a_resumed_job_keeps_its_device(cards, command, device, other):
    line = f"{command} --output a.csv --resume"
    run(cards, f"{line} --device {device}")
    whole = Path("a.csv").read_bytes()
    break_off("a.csv")
    assert "it was begun with device" in run(cards, f"{line} --device {other}", 2).stderr
    assert "Resuming after 8" in run(cards, line).stderr
    assert (cards.used, cards.asked) == ({device}, device != "cpu")
    assert Path("a.csv").read_bytes() == whole


def test_a_job_from_a_gpu_is_not_resumed_without_one(cards):
    run(cards, "predict few --output a.csv --device cuda")
    cards.count = 0
    assert "device cuda, not cpu" in run(cards, "predict few --output a.csv --resume", 2).stderr


@pytest.mark.parametrize(
    ("flag", "change"), [("", Path.touch), ("--resume", Path.unlink)], ids=["afresh", "no output"]
)
def test_a_new_job_ignores_an_old_record(cards, flag, change):
    run(cards, "predict few --output a.csv --device cuda")
    change(Path("a.csv"))
    run(cards, f"predict few --output a.csv {flag}")
    assert cards.used == {"cpu"}


@pytest.mark.parametrize("record", [b"", b'{"device":"cu', b"[1]\n", b"\xff\n"])
def test_a_damaged_record_is_refused(cards, record):
    run(cards, "predict few --output a.csv")
    Path(".a.csv.resume").write_bytes(record)
    assert "cannot resume" in run(cards, "predict few --output a.csv --resume", 2).stderr


IN_EACH_PROCESS = """
import json, os, pytest
from s2fnet.cli import app
from tests.s2fnet.scoring.test_devices import pretend_cards

cards, found = pretend_cards(pytest.MonkeyPatch()), []
for line in ("few", "many", "few --output a.csv --resume", "many"):
    cards.used = set()
    if len(found) == 3:
        cards.count = 1
    words = ["predict", *line.split(), "--weights=w.safetensors", "--num-workers=0"]
    code = app([*words, "--batch-size=4"], standalone_mode=False)
    found.append(code or sorted(cards.used))
with open(f"{os.environ['RANK']}.json", "w") as file:
    json.dump(found, file)
"""


def test_torchrun_s_processes_choose_alike_and_take_their_own_cards(
    cards, monkeypatch, pytestconfig
):
    run(cards, "predict few --output a.csv --batch-size=4 --device cuda")
    break_off("a.csv")
    Path("program.py").write_text(IN_EACH_PROCESS)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    with started(*TORCHRUN, "program.py") as process:
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert errors.count("device cuda:1 is not available") == 2
    for rank in range(2):
        own = [f"cuda:{rank}"]
        assert json.loads(Path(f"{rank}.json").read_text()) == [["cpu"], own, own, 2]


def test_a_record_of_an_earlier_release_resumes_on_its_device(test_data, tmp_path, monkeypatch):
    stored, cards = test_data / "stored/second", pretend_cards(monkeypatch)
    for name in ("scores.jsonl", ".scores.jsonl.resume"):
        (tmp_path / name).write_bytes((stored / name).read_bytes())
    monkeypatch.chdir(test_data)
    model, output = load(stored / "calibrated.safetensors"), tmp_path / "scores.jsonl"
    options = {"output": output, "resume": True, "choose_device": True}
    assert len(list(predict_files(model, "images/test/ldm", **options))) == 24
    assert output.read_bytes().startswith((stored / "scores.jsonl").read_bytes())
    assert not cards.asked
