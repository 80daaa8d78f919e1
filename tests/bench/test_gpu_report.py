import os
import subprocess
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


def test_a_line_is_printed_and_kept_before_its_step_ends(tmp_path, capsys):
    path = tmp_path / "report.md"
    waits = f"print(6 * 7)\nwhile '42' not in open({str(path)!r}).read(): pass"
    assert write_report(path, "Title", [(60, [Step("step", [sys.executable, "-c", waits])])])
    assert "step | 42" in capsys.readouterr().out


def test_the_models_tests_go_first_and_a_failure_shows_at_once(tmp_path, pytestconfig):
    (tmp_path / "test_a.py").write_text("import os\ndef test_dies(): os._exit(9)")
    (tmp_path / "test_model.py").write_text("def test_fails(): assert 6 * 7 == 41")
    command = [*gpu_report.PYTEST, "-c", os.devnull, "-p", "no:cacheprovider", tmp_path]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 9
    assert "assert (6 * 7) == 41" in done.stdout


def test_limits_add_up_to_under_ten_minutes():
    assert sum(limit for limit, _ in gpu_report.stages(False)) < 9.5 * 60


def test_the_huge_cases_have_the_card_to_themselves():
    stages = [steps for _, steps in gpu_report.stages(False)]
    ((huge,),) = [s for s in stages if any("gpu and huge" in step.command for step in s)]
    assert "-n" not in huge.command


@pytest.fixture
def report(tmp_path, monkeypatch):
    step = Step("step", [sys.executable, "-c", "print(6 * 7)"])
    monkeypatch.setattr(gpu_report, "stages", lambda rehearsal: [(60, [step])])
    monkeypatch.setattr(sys, "argv", ["gpu_report", str(tmp_path / "report.md")])
    monkeypatch.setattr(os, "environ", os.environ | {"CUDA_VISIBLE_DEVICES": "0"})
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
