"""Checks the kernels against their references on one device, and lists versions to report."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import NamedTuple

import torch

from s2f_kernels import native, reference, sample_origins, smash
from s2f_kernels.cases import CASES, Case, Network, Size, errors, gradients
from s2f_kernels.fused import fused_features
from s2f_kernels.ops.comparison import compared, relative_error, tolerances
from s2f_kernels.ops.dispatch import family
from s2f_kernels.ops.spectral_energy.op import uses_kernel
from s2f_kernels.precision import without_tf32

_PACKAGES = ("s2f-kernels", "torch", "triton", "cupy-cuda12x", "cupy-cuda13x", "numpy", "pillow")


class Check(NamedTuple):
    operator: str
    backend: str
    error: float
    tolerance: float
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None and self.error <= self.tolerance


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    found["cpu"] = f"{native.level()}, {torch.get_num_threads()} threads"
    if torch.cuda.is_available():
        found["cuda"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        found["gpu"] = torch.cuda.get_device_name()
    return found


class KernelMismatchError(ArithmeticError):
    """A kernel's result is not its reference's."""


def runs_gpu_kernels(device: torch.device) -> bool:
    return family(device) == "gpu"


@contextmanager
def verified() -> Iterator[None]:
    """Compares every step that the kernels take inside, and raises if one was wrong."""
    with compared(any_input=True) as comparisons:
        yield
    for step, error, tolerance in comparisons:
        if error > tolerance:
            raise KernelMismatchError(
                f"the operator {step} is off from its reference by {error:.1e}, "
                f"where {tolerance:.1e} is allowed"
            )


def run_checks(device: torch.device) -> list[Check]:
    """Outputs and gradients in float32. A kernel that fails is reported, and the rest still run."""
    with without_tf32():
        checks = [check for case in CASES for check in _check(case, device)]
        return [*checks, _check_bytes(device), *_check_fused_pass(device)]


def _backend(name: str, device: torch.device) -> str:
    kernels = family(device)
    if (
        kernels != "stock"
        and "energy" in name
        and not uses_kernel(torch.empty(1, 1, 64, 64, device=device))
    ):
        kernels = "stock"
    if kernels != "gpu":
        return f"C++ ({native.level()})" if kernels == "cpu" else "stock PyTorch"
    return "CUDA C++" if "energy" in name else "Triton"


def _check(case: Case, device: torch.device) -> list[Check]:
    backend, limits = _backend(case.name, device), tolerances(torch.float32)
    try:
        forward, backward = errors(case, case.inputs(torch.float32, device))
    except Exception as error:
        return [Check(case.name, backend, float("nan"), limits[0], repr(error))]
    checks = [Check(case.name, backend, forward, limits[0])]
    if case.name != "texture_diversity":
        checks.append(Check(f"{case.name} gradients", backend, backward, limits[1]))
    return checks


def _check_bytes(device: torch.device) -> Check:
    """`smash` as data loaders call it, on interleaved uint8. It must be exact."""
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (1, 200, 300, 3), dtype=torch.uint8, generator=generator)
    image, origins = image.permute(0, 3, 1, 2), sample_origins(200, 300, seed=25)[None]
    name, backend = "smash uint8", _backend("smash", device)
    try:
        views = smash(image.to(device), origins)
    except Exception as error:
        return Check(name, backend, float("nan"), 0.0, repr(error))
    return Check(name, backend, relative_error(views, reference.smash(image, origins)), 0.0)


def _check_fused_pass(device: torch.device) -> list[Check]:
    """The worst call of each step, in a training step and in inference."""
    if family(device) == "stock":
        return []
    network, failure = Network(Size(2, 32, 64, 64)).to(device), None
    with compared() as comparisons:
        try:
            features = fused_features(network.wiring(), network.views())
            gradients([features], list(network.parameters()))
            with torch.no_grad():
                fused_features(network.eval().wiring(), network.views())
        except Exception as error:
            if not comparisons or comparisons[-1].passed:
                raise
            failure = repr(error)
    worst = {c.step: c for c in sorted(comparisons, key=lambda c: (c.step, c.error))}
    return [
        Check(c.step, _backend(c.step, device), *c[1:], failure if c is comparisons[-1] else None)
        for c in worst.values()
    ]
