"""Sends CPU tensors through the GPU launchers: Triton's interpreter, and CUDA on the host."""

import dataclasses
import importlib
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from s2f_kernels import choices
from s2f_kernels.ops import dispatch
from s2f_kernels.ops.spectral_energy import op as spectral_energy
from tests.emulation.fake_cupy import FakeCupy
from tests.emulation.indices import compute_indices_directly

STREAM = (0, 0x5EED)
LAUNCHER = "s2f_kernels.ops.spectral_energy.cuda"


def _mend_products(patch):
    """The interpreter holds bfloat16 as integers: it computes with those, and its cast truncates.

    And its products ignore TF32, where tensor cores drop each factor's last 13 bits.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, cast, binary = builder.create_dot, builder.cast_impl, builder.binary_op

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, value, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(value), target)
        rounded = torch.from_numpy(np.array(widened(value).data, np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def rounding_arithmetic(self, a, b, *rest):
        result = binary(self, widened(a), widened(b), *rest)
        is_narrow = a.dtype.scalar == tl.bfloat16 and result.dtype.scalar == tl.float32
        return rounding_cast(self, result, tl.bfloat16) if is_narrow else result

    def as_on_tensor_cores(value, precision):
        if value.dtype.scalar == tl.float32 and precision.name == "TF32":
            return handle((value.data.view(np.int32) & -(1 << 13)).view(np.float32), tl.float32)
        return widened(value)

    def product(self, a, b, total, precision, *rest):
        factors = (as_on_tensor_cores(value, precision) for value in (a, b))
        return dot(self, *factors, total, precision, *rest)

    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "binary_op", rounding_arithmetic)
    patch.setattr(builder, "create_dot", product)


def _mend_masks(patch):
    """The interpreter gives a comparison its operands' type, so a broadcast mask turns integer."""
    import triton.language as tl
    from triton.runtime import interpreter

    binary = interpreter.InterpreterBuilder.binary_op

    def typed(self, *operands):
        result = binary(self, *operands)
        is_mask = result.data.dtype == bool
        return interpreter.TensorHandle(result.data, tl.int1) if is_mask else result

    patch.setattr(interpreter.InterpreterBuilder, "binary_op", typed)


def _mend_loops(patch):
    """Triton 3.6 takes int() of a one-element array for a loop's bound, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    prepare = interpreter._patch_lang_tensor

    def prepare_with_index(tensor, scope):
        prepare(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(interpreter, "_patch_lang_tensor", prepare_with_index)


def _speed_up(patch):
    """Drops two chores that take five sixths of the interpreter's time.

    It prepares overflow checks that only a debug build makes, and patches the language again for
    every function that a kernel calls.
    """
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    call, launch = interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__
    patched = set()  # the modules whose functions the running kernel has called

    def call_directly(self, *args, **kwargs):
        if self.fn.__module__.startswith("s2f_kernels") or self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call_directly)
    patch.setattr(
        interpreter.GridExecutor, "__call__", lambda *a, **k: patched.clear() or launch(*a, **k)
    )
    # A program costs the interpreter the same, whatever its size.
    patch.setattr("s2f_kernels.ops.srm_conv.triton._ADDED", 256 * 32)


def without_choices(patch):
    """Nothing is ever timed on a stand-in, so nothing is stored under its name."""
    patch.setattr(choices, "in_use", {})
    patch.setattr(choices, "card_and_versions", lambda device: "a stand-in for a card")


@contextmanager
def emulated_gpu(generation="ampere", **card):
    """Yields the stand-in for CuPy. `card` holds its settings."""
    triton = pytest.importorskip("triton")
    if not triton.knobs.runtime.interpret:
        pytest.skip("by design: Triton compiles for the real GPU in this process")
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
        tiles = importlib.import_module("s2f_kernels.ops.tiles")
        processors, shared_bytes = cupy.attributes.values()
        own = tiles.Card(processors, generation, shared_bytes)
        patch.setattr(tiles, "_card", lambda index: own)
        without_choices(patch)
        _mend_masks(patch)
        _mend_products(patch)
        _mend_loops(patch)
        _speed_up(patch)
        compute_indices_directly(patch)
        launcher._kernel.cache_clear()
        launcher._limits.cache_clear()
        yield cupy
