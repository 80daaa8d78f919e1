import subprocess
import sys

PROGRAM = """
import sys, torch
before = set(sys.modules)
import s2f_kernels
s2f_kernels.nn.Smash()(torch.zeros(3, 32, 32, dtype=torch.uint8))
heavy = {"triton", "cupy", "torch._dynamo", "s2fnet"}
print(sorted(heavy & (set(sys.modules) - before)), torch.cuda.is_initialized())
"""


def test_import_and_first_call_load_nothing_heavy_and_start_no_cuda_context():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "[] False\n"
