"""Every GPU kernel compiles for real cards, and a call of the model keeps within its budgets."""

import json
import subprocess
import sys

import pytest

from tests.emulation.machine_code import Loop, MachineCode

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


MOST_STALLS = {
    "convs whose products ptxas serialises": 0,
    "waits for the tensor cores per row, forward": 3,
    "waits for the tensor cores per row, backward": 6,
    "first conv, a thread's loads per row: not pipelined": 0,
    "the stem's reads from L2, forward, in GB": 1.07 / 3,
}
LEAST_LANES = 0.8
KERNELS = 25
MAY_SPILL = ("conv", "conv_backward", "stem", "stem_grad_taps")  # as the clock judges them
MOST_SPILLED_BYTES = 512


def assert_kernels_fit(kernels, shared_limit):
    for record in kernels:
        multiplies = record["kernel"] in MAY_SPILL
        assert record["local bytes"] <= MOST_SPILLED_BYTES * multiplies, record
        assert record["shared bytes"] <= shared_limit, record
        assert record["registers"] <= 65536, record
        assert not record["overwritten"], record
        if multiplies or record["kernel"] == "stem_grad_input":
            assert record["tensor cores"], record
        if record["case"].startswith("model") and record["kernel"].startswith("norm_relu"):
            assert record["widest load"] == 16, record


def assert_within_budgets(counts):
    for figures in counts.values():
        for work, most in LAUNCHES.items():
            launches = figures[work]["launches"]
            assert sum(launches.values()) <= most, launches
            assert launches["conv"] >= 10, launches  # none fell to cuDNN
        assert figures["training step"]["launches"]["conv_backward"] >= 11
    for work, most in BYTES_IN_BFLOAT16.items():
        assert most / 2 < sum(counts["bfloat16"][work]["bytes"].values()) <= most
    for (precision, kernel), most in INSTRUCTIONS.items():
        assert most / 4 < counts[precision]["instructions"][kernel] <= most, (precision, kernel)


def dry_run(root, *arguments):
    command = [sys.executable, "-m", "tests.emulation.dry_run", *map(str, arguments)]
    found = json.loads(subprocess.check_output(command, cwd=root, text=True))
    assert_kernels_fit(found["kernels"], found["shared limit"])
    return found


@pytest.mark.parametrize("architecture", [90, 89])
def test_the_model_keeps_its_budgets(architecture, pytestconfig):
    found = dry_run(pytestconfig.rootpath, architecture, "bfloat16", "float32 with TF32", "float32")
    assert_within_budgets(found["counts"])
    for shape, launches in found["launches elsewhere"].items():
        assert all(n <= most for n, most in zip(launches, LAUNCHES.values(), strict=True)), shape
    assert found["lanes"].keys() == {"stem", "convs"}
    assert all(LEAST_LANES <= share <= 1 for share in found["lanes"].values()), found["lanes"]
    if architecture == 90:
        stalls = found["counts"]["bfloat16"]["stalls"]
        assert all(stalls[name] <= most for name, most in MOST_STALLS.items()), stalls
        assert stalls["waits for the tensor cores per row, forward"] > 0
        assert stalls["first conv, a thread's loads per row: 16 bytes, pipelined"] >= 4


@pytest.mark.parametrize("architecture", [90, 100, 120, 89, 80, 86])
def test_kernels_fit_the_card(architecture, pytestconfig):
    found = dry_run(pytestconfig.rootpath, architecture)
    names = {record["kernel"] for record in found["kernels"]}
    assert names >= set(MAY_SPILL[:2]), names
    assert len(names) == KERNELS or architecture not in (90, 120), names


def test_a_write_to_a_running_products_factor_is_found():
    def found(*lines, loops=()):
        names, operands = zip(*(line.split(" ", 1) for line in lines), strict=True)
        return MachineCode(names, loops, operands).overwritten_factors()

    product = "HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
    load, wait = "LDSM.16.M88.4 R6, [R1]", "WARPGROUP.DEPBAR.LE gsb0, "
    assert not found(load, product, wait + "0x0", load)
    assert found(product, wait + "0x1", load)
    assert found(load, product, "BRA `(.L_0)", loops=[Loop(0, 2)])
