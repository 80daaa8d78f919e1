"""The back ends that operator tests run on, as pytest parameters."""

from contextlib import contextmanager

import pytest
import torch

from s2f_kernels import native
from s2f_kernels.ops import dispatch
from s2f_kernels.precision import without_tf32
from tests.emulation.gpu import emulated_gpu

_LEVELS = ["default", "avx2", "avx512"]
LOWER_LEVELS = _LEVELS[: _LEVELS.index(native.level())]

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
REAL = ["cpu", CUDA]
KERNELS = [*REAL, "emulated"]
ALL = [*KERNELS, *LOWER_LEVELS, "stock"]


@contextmanager
def using(backend):
    """Yields the device for tensors. Fresh memory holds NaN, so an unwritten output shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        out = new_empty(self, *args, **kwargs)
        return out.fill_(torch.nan if out.is_floating_point() else 99)

    with pytest.MonkeyPatch.context() as patch, without_tf32():
        if backend not in ("cpu", "cuda"):  # the real ones are traced too, which sees the patch
            patch.setattr(torch.Tensor, "new_empty", poisoned)
        if backend == "stock":
            patch.setattr(dispatch, "_family_of", lambda device: "stock")
        if backend in LOWER_LEVELS:
            patch.setattr(native, "level", lambda: backend)
        native.library.cache_clear()
        try:
            if backend == "emulated":
                with emulated_gpu():
                    yield "cpu"
            else:
                yield "cuda" if backend == "cuda" else "cpu"
        finally:
            native.library.cache_clear()


def on(backends):
    """Runs a test, which takes `device`, on each of these back ends."""
    return pytest.mark.parametrize("device", backends, indirect=True)
