import sys
from pathlib import Path

import pytest

from bench import gpu_report
from bench.gpu_report import Step, write_report


def test_goes_on_past_every_kind_of_failure(tmp_path):
    def python(name, code):
        return Step(name, [sys.executable, "-uc", code])

    stages = [
        (60, [python("crash", "raise SystemExit(7)"), Step("absent", ["no-such-program"])]),
        (1, [python("hang", "import time; time.sleep(60)")]),
        (60, [python("last", "print('still ran')")]),
    ]
    assert not write_report(tmp_path / "report.md", "Title", stages)
    report = (tmp_path / "report.md").read_text()
    for line in ("crash: FAILED with exit 7", "absent: FAILED to start", "hang: FAILED to finish"):
        assert line in report
    assert "still ran" in report
    assert write_report(tmp_path / "report.md", "Title", stages[2:])


def test_limits_add_up_to_under_eight_minutes():
    assert sum(limit for limit, _ in gpu_report.stages(False)) < 8 * 60


def test_at_most_four_processes_share_the_card():
    def processes(command):
        return int(command[command.index("-n") + 1]) if "-n" in command else 1

    for _, steps in gpu_report.stages(False):
        assert sum(processes(step.command) for step in steps) <= 4


@pytest.fixture
def report(tmp_path, monkeypatch):
    step = Step("step", [sys.executable, "-c", "print(6 * 7)"])
    monkeypatch.setattr(gpu_report, "stages", lambda rehearsal: [(60, [step])])
    monkeypatch.setattr(sys, "argv", ["gpu_report", str(tmp_path / "report.md")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA H100 80GB HBM3")
    return Path(sys.argv[1])


def test_a_report_opens_with_the_cards_name(report):
    assert not gpu_report.main()
    assert report.read_text().startswith("# NVIDIA H100 80GB HBM3")
    assert "42" in report.read_text()


def test_a_rehearsal_leaves_the_results_file_alone(report):
    report.write_text("from a real card")
    sys.argv.append("--rehearse")
    assert not gpu_report.main()
    assert report.read_text() == "from a real card"
