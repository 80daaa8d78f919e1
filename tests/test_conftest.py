"""The suite's own rules, on a small suite that breaks them."""

import os
import re
import shutil
import subprocess
import sys

SUITE = """
import subprocess, sys, warnings, pytest

def test_missing(): pytest.importorskip("a_missing_package")
@pytest.mark.skipif(True, reason="no compiler")
def test_marked(): pass
def test_by_design(): pytest.skip("by design: it has no gradient")
@pytest.mark.gpu
@pytest.mark.streams
def test_card(): pass

@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [DeprecationWarning, FutureWarning, UserWarning])
def test_warning(kind): warnings.warn("this is deprecated", kind)
def test_program():
    code = "import warnings; warnings.warn('', FutureWarning)"
    subprocess.check_call([sys.executable, "-c", code])
"""


def test_a_missing_piece_and_a_deprecation_fail(pytestconfig, tmp_path):
    for name in ("pyproject.toml", "tests/conftest.py"):
        shutil.copy(pytestconfig.rootpath / name, tmp_path)
    (tmp_path / "test_a.py").write_text(SUITE)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('a_missing_package')")
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "--continue-on-collection-errors", "."],
        cwd=tmp_path,
        env=os.environ | {"S2F_NO_SKIPS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONWARNINGS": ""},
        capture_output=True,
        text=True,
    ).stdout
    failed = re.findall(r"^(?:FAILED|ERROR) (?:test_a.py::)?test_([a-z]+)", output, re.MULTILINE)
    assert sorted(failed) == ["b", "marked", "missing", "program", *["warning"] * 3], output
    assert "2 skipped" in output
