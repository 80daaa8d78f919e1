"""What setup.py builds: the C++ modules, and the CUDA source that is compiled at first use."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType

import torch

# Python started in a clone imports this folder, but `pip install .` built into the installed one.
__path__ += [str(Path(entry, "s2f_kernels", "native")) for entry in sys.path]


def level() -> str:
    """The instruction set in use. It follows torch's, so ATEN_CPU_CAPABILITY lowers both."""
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(
        torch.backends.cpu.get_cpu_capability(), "default"
    )


@functools.cache
def library() -> ModuleType:
    return importlib.import_module(f"{__name__}.cpu_{level()}")


def folder() -> Path:
    return Path(str(library().__file__)).parent


def parts(*shape: int) -> torch.Tensor:
    """Zeroed room for a sum of this shape from each thread."""
    return torch.zeros(torch.get_num_threads(), *shape, dtype=torch.float64, device="cpu")


def parts_last(*shape: int) -> torch.Tensor:
    """The same, with the threads along the last axis."""
    return torch.zeros(*shape, torch.get_num_threads(), dtype=torch.float64, device="cpu")
