import subprocess
import sys

PROGRAM = """
import sys, torch
before = set(sys.modules)
import s2f_kernels
s2f_kernels.nn.Smash()(torch.zeros(3, 32, 32, dtype=torch.uint8))
heavy = {"triton", "cupy", "torch._dynamo", "s2fnet"}
if hasattr(sys, "set_lazy_imports"):
    heavy.add("s2f_kernels.fusion")
print(sorted(heavy & (set(sys.modules) - before)), torch.cuda.is_initialized())
"""


def test_import_and_first_call_load_nothing_heavy_and_start_no_cuda_context():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "[] False\n"


EAGERLY = """
import sys, torch
sys.modules["pillow_heif"] = sys.modules["tensorboard"] = None
if hasattr(sys, "set_lazy_imports_filter"):
    sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith("s2f"))
import s2fnet.cli
print("s2fnet.training.train" in sys.modules, torch.cuda.is_initialized())
"""


def test_lazy_imports_work_where_they_are_eager_and_optional_packages_are_missing():
    """As on a GPU host with an older Python."""
    assert subprocess.check_output([sys.executable, "-c", EAGERLY], text=True) == "True False\n"
