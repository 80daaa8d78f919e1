import sys

from bench.gpu_report import STAGES, Step, write_report


def test_goes_on_past_every_kind_of_failure(tmp_path):
    def python(name, code):
        return Step(name, [sys.executable, "-uc", code])

    stages = [
        (60, [python("crash", "raise SystemExit(7)"), Step("absent", ["no-such-program"])]),
        (1, [python("hang", "import time; time.sleep(60)")]),
        (60, [python("last", "print('still ran')")]),
    ]
    assert not write_report(tmp_path / "report.md", stages)
    report = (tmp_path / "report.md").read_text()
    for line in ("crash: FAILED with exit 7", "absent: FAILED to start", "hang: FAILED to finish"):
        assert line in report
    assert "still ran" in report
    assert write_report(tmp_path / "report.md", stages[2:])


def test_limits_add_up_to_under_eight_minutes():
    assert sum(limit for limit, _ in STAGES) < 8 * 60
