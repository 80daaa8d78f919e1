"""Every GPU kernel compiles for real cards, and the machine code is what the design intends."""

import json
import subprocess
import sys

import pytest


@pytest.mark.parametrize("architecture", [80, 86, 89, 90])
def test_compiles_within_the_cards_limits(architecture, pytestconfig):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings.nvrtc")
    command = [sys.executable, "-m", "tests.emulation.compile_gpu", str(architecture)]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    records = [json.loads(line) for line in output.splitlines()]
    assert len({record["kernel"] for record in records}) == 13
    for record in records:
        assert record["local_bytes"] == 0, record
        assert record["static_shared"] + record["dynamic_shared"] <= record["shared_limit"], record
        assert record["registers"] * record["threads"] <= 65536, record
        operator = record["kernel"].split(".")[0]
        assert record["tensor_cores"] == (operator == "srm_conv"), record
        if record["case"] in ("float32", "bfloat16") and operator.startswith("norm"):
            assert record["widest_load"] == 16, record
        if record["case"] == "float32" and record["kernel"].endswith("forward_kernel"):
            assert record["widest_store"] == (8 if operator == "srm" else 16), record
