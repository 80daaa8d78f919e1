"""Sends CPU tensors through the GPU launchers: Triton's interpreter, and CUDA on the host."""

import importlib
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from s2f_kernels.ops import dispatch
from s2f_kernels.ops.spectral_energy import op as spectral_energy
from tests.emulation.fake_cupy import FakeCupy

STREAM = (0, 0x5EED)
LAUNCHER = "s2f_kernels.ops.spectral_energy.cuda"


def _mend_bfloat16(patch):
    """The interpreter holds bfloat16 as integers: its dot multiplies those, its cast truncates."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, cast = builder.create_dot, builder.cast_impl

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, value, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(value), target)
        rounded = torch.from_numpy(np.array(widened(value).data, np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )


def _mend_loops(patch):
    """Triton 3.6 takes int() of a one-element array for a loop's bound, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    prepare = interpreter._patch_lang_tensor

    def prepare_with_index(tensor, scope):
        prepare(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(interpreter, "_patch_lang_tensor", prepare_with_index)


@contextmanager
def emulated_gpu(**card):
    """Yields the stand-in for CuPy. `card` holds its settings."""
    triton = pytest.importorskip("triton")
    if not triton.knobs.runtime.interpret:
        pytest.skip("Triton compiles for the real GPU in this process")
    cupy = FakeCupy(**card)
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        if "cupy" not in sys.modules:
            patch.setitem(sys.modules, "cupy", cupy)
        launcher = importlib.import_module(LAUNCHER)
        address = launcher._address

        def recorded_address(tensor):
            if tensor is not None:
                assert tensor.is_contiguous()
                cupy.buffers[tensor.data_ptr()] = tensor.nbytes
            return address(tensor)

        stream = SimpleNamespace(__cuda_stream__=lambda: STREAM)
        cuda = SimpleNamespace(current_stream=lambda device: stream)
        patch.setattr(launcher, "torch", SimpleNamespace(cuda=cuda))
        patch.setattr(launcher, "cupy", cupy)
        patch.setattr(launcher, "_address", recorded_address)
        patch.setattr(spectral_energy, "_find_cupy", lambda: True)
        patch.setattr(dispatch, "_family_of", lambda device: "gpu")
        _mend_bfloat16(patch)
        _mend_loops(patch)
        launcher._kernel.cache_clear()
        launcher._limits.cache_clear()
        yield cupy
