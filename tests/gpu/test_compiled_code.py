"""Every GPU kernel compiles for real cards, and a call of the model keeps within its budgets."""

import json
import subprocess
import sys

import pytest

LAUNCHES = {"inference": 40, "training step": 160}
BYTES_IN_BFLOAT16 = {"inference": 2.2e9, "training step": 8e9}
INSTRUCTIONS = {
    ("bfloat16", "stem, forward"): 30,
    ("bfloat16", "stem, weight gradient"): 50,
    ("bfloat16", "FFT, forward"): 46,
    ("bfloat16", "FFT, backward"): 100,
    ("float32 with TF32", "stem, forward"): 100,
    ("float32", "stem, forward"): 100,
}


def assert_kernels_fit(kernels, shared_limit):
    assert len({record["kernel"] for record in kernels}) == 24
    for record in kernels:
        assert record["local bytes"] == 0, record
        assert record["shared bytes"] <= shared_limit, record
        assert record["registers"] <= 65536, record
        if record["kernel"].endswith(("conv", "conv_backward", "stem", "grad_taps", "grad_input")):
            assert record["tensor cores"], record
        if record["case"].startswith("model") and record["kernel"].startswith("norm_relu"):
            assert record["widest load"] == 16, record


def assert_within_budgets(counts, with_instructions):
    for figures in counts.values():
        for work, most in LAUNCHES.items():
            launches = figures[work]["launches"]
            assert sum(launches.values()) <= most, launches
            assert launches["conv"] >= 10, launches  # none fell to cuDNN
        assert figures["training step"]["launches"]["conv_backward"] >= 11
    for work, most in BYTES_IN_BFLOAT16.items():
        assert most / 2 < sum(counts["bfloat16"][work]["bytes"].values()) <= most
    for (precision, kernel), most in INSTRUCTIONS.items() if with_instructions else ():
        assert most / 4 < counts[precision]["instructions"][kernel] <= most, (precision, kernel)


@pytest.mark.parametrize("architecture", [80, 86, 89, 90])
def test_kernels_fit_the_card_and_the_model_its_budgets(architecture, pytestconfig):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings.nvrtc")
    command = [sys.executable, "-m", "tests.gpu.dry_run", str(architecture)]
    found = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True))
    assert_kernels_fit(found["kernels"], found["shared limit"])
    assert_within_budgets(found["counts"], with_instructions=architecture >= 89)
    for shape, launches in found["launches elsewhere"].items():
        assert all(n <= most for n, most in zip(launches, LAUNCHES.values(), strict=True)), shape
