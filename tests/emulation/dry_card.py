"""A card that compiles and launches everything, and computes nothing.

CPU tensors go through the real launchers. Triton compiles for the card's architecture, and its own
launcher calls a stub of the CUDA driver. NVRTC compiles the FFT. No value means anything.
Triton must not have been imported as an interpreter, so this needs a process of its own.
"""

import ctypes
import functools
import importlib
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import triton
from cuda.bindings import nvrtc
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from s2f_kernels.ops import dispatch, tiles
from s2f_kernels.ops.spectral_energy import op as spectral_energy
from s2f_kernels.ops.spectral_energy.cuda_layout import Axis, Layout
from tests.emulation import machine_code
from tests.emulation.fake_cupy import FakeCupy
from tests.emulation.gpu import LAUNCHER, STREAM, without_choices


class Card(NamedTuple):
    name: str
    processors: int
    shared_limit: int  # of a block


CARDS = {
    80: Card("A100", 108, 163 * 1024),
    86: Card("RTX 3090", 82, 99 * 1024),
    89: Card("RTX 4090", 128, 99 * 1024),
    90: Card("H100", 132, 227 * 1024),
    100: Card("B200", 148, 227 * 1024),
    120: Card("RTX 5090", 170, 99 * 1024),
}


class Launch(NamedTuple):
    """Of one of our kernels."""

    name: str
    programs: int
    threads: int
    dynamic_shared: int
    cubin: bytes
    arguments: dict
    ptx: str = ""  # of a Triton kernel

    @property
    def needs(self):
        return machine_code.needs(self.cubin)

    @property
    def uses_tensor_cores(self):
        """Nothing else can run these instructions."""
        return any(name in self.ptx for name in ("mma.sync", "wgmma.mma_async", "tcgen05.mma"))

    @property
    def code(self):
        return machine_code.read(self.cubin)


_folder = tempfile.TemporaryDirectory()


@functools.cache
def _driver():
    library, source = Path(_folder.name, "libcuda.so.1"), Path(__file__).with_name("stub_libcuda.c")
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*command, source, "-o", library], check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    triton.knobs.nvidia.libcuda_path = _folder.name
    triton.runtime.driver.set_active(driver := CudaDriver())
    return driver


@functools.cache
def _compile_cuda(code, expression, options):
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
    nvrtc.nvrtcAddNameExpression(program, expression.encode())
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    if failed.value:
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(log.decode())
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin


def _layout_in(expression):
    numbers = [int(number) for number in re.findall(r"\b\d+", expression)]
    return Layout(Axis(*numbers[:2]), Axis(*numbers[2:4]), *numbers[4:])


class DryCard:
    def __init__(self, architecture):
        self.architecture, self.card = architecture, CARDS[architecture]
        self._listener = None
        self._tensors = []

    @contextmanager
    def compiling(self, *starts):
        """Only the Triton kernels whose names have one of these starts. Others are taken to fit."""
        run = triton.JITFunction.run

        def run_or_skip(kernel, *args, **options):
            return run(kernel, *args, **options) if kernel.__name__.startswith(starts) else None

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton.JITFunction, "run", run_or_skip)
            yield

    @contextmanager
    def listening(self, listener):
        """Hands each of our launches to `listener`, which takes time."""
        run = triton.JITFunction.run

        def run_and_tell(kernel, *args, grid, warmup, **options):
            compiled = run(kernel, *args, grid=grid, warmup=warmup, **options)
            if not warmup:
                name = kernel.__name__.removesuffix("_kernel")
                arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
                if compiled is None:
                    return listener(Launch(name, grid[0], 0, 0, b"", arguments))
                needs = 32 * compiled.metadata.num_warps, compiled.metadata.shared
                cubin, ptx = compiled.asm["cubin"], compiled.asm["ptx"]
                listener(Launch(name, grid[0], *needs, cubin, arguments, ptx))
            return compiled

        launcher = sys.modules[LAUNCHER]
        address = launcher._address
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton.JITFunction, "run", run_and_tell)
            patch.setattr(launcher, "_address", lambda t: (self._tensors.append(t), address(t))[1])
            patch.setattr(self, "_listener", listener)
            yield

    def raw_module(self, *, code, options, name_expressions):
        def get_function(expression):
            flags = (*options, "-ftz=true", f"-arch=sm_{self.architecture}")  # as CuPy adds
            cubin, name = _compile_cuda(code, expression, flags), expression.partition("_")[2]
            names = ["x", "affine", "weights", "scratch"]
            names += ["energy"] if "forward" in name else ["grad", "grad_x", "sums", "weight_parts"]

            def kernel(grid, block, args, *, shared_mem):
                if self._listener:
                    arguments, self._tensors = dict(zip(names, self._tensors, strict=True)), []
                    arguments["layout"] = _layout_in(expression)
                    sizes = grid[0], block[0], shared_mem
                    self._listener(
                        Launch(f"fft.{name.partition('<')[0]}", *sizes, cubin, arguments)
                    )

            return kernel

        return SimpleNamespace(get_function=get_function)


@contextmanager
def dry_card(architecture):
    dry, card, driver = DryCard(architecture), CARDS[architecture], _driver()
    cupy = FakeCupy(card.processors, card.shared_limit)
    cupy.RawModule = dry.raw_module
    load_binary = driver.utils.load_binary

    def load_with_true_needs(name, cubin, *rest):
        needs, (module, function, *_) = machine_code.needs(cubin), load_binary(name, cubin, *rest)
        return module, function, needs.registers, needs.local_bytes // 4, 1024

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        launcher = importlib.import_module(LAUNCHER)
        stream = SimpleNamespace(__cuda_stream__=lambda: STREAM)
        cuda = SimpleNamespace(current_stream=lambda device: stream)
        patch.setattr(launcher, "torch", SimpleNamespace(cuda=cuda))
        patch.setattr(launcher, "cupy", cupy)
        patch.setattr(spectral_energy, "_find_cupy", lambda: True)
        patch.setattr(dispatch, "_family_of", lambda device: "gpu")
        own = tiles.Card(
            card.processors, tiles.generation_of(architecture // 10), card.shared_limit
        )
        patch.setattr(tiles, "_card", lambda index: own)
        without_choices(patch)
        # Triton keeps its kernels by device, so each architecture is a device of its own.
        patch.setattr(driver, "get_current_device", lambda: architecture)
        patch.setattr(driver, "get_current_stream", lambda device: 0)
        patch.setattr(driver, "get_current_target", lambda: GPUTarget("cuda", architecture, 32))
        patch.setattr(driver.utils, "load_binary", load_with_true_needs)
        limits = {"max_shared_mem": card.shared_limit}
        patch.setattr(driver.utils, "get_device_properties", lambda device: limits)
        launcher._kernel.cache_clear()
        launcher._limits.cache_clear()
        yield dry
