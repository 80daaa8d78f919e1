"""Each operator beside its reference, with inputs. `s2fnet check` and the tests run these."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import s2f_kernels as ours
from s2f_kernels import reference
from s2f_kernels.ops.norm_conv import op as norm_conv
from s2f_kernels.ops.norm_conv import reference as norm_conv_reference
from s2f_kernels.ops.norm_relu import op as norm_relu
from s2f_kernels.ops.norm_relu import reference as norm_relu_reference
from s2f_kernels.ops.norm_relu.reference import Activated
from s2f_kernels.ops.spectral_energy import op as spectral_energy
from s2f_kernels.ops.spectral_energy import reference as spectral_energy_reference
from s2f_kernels.ops.spectral_energy.reference import widened
from s2f_kernels.ops.srm_conv import op as srm_conv
from s2f_kernels.ops.srm_conv import reference as srm_conv_reference


class Size(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int


class Case(NamedTuple):
    """`call(function, *inputs)` runs either form. `shapes` gives the inputs', the image first."""

    name: str
    operator: Callable[..., Any]
    reference: Callable[..., Any]
    shapes: Callable[[Size], Sequence[Sequence[int]]]
    size: Size
    call: Callable[..., Any] = lambda function, *inputs: function(*inputs)

    def inputs(
        self, dtype: torch.dtype, device: torch.device | str, size: Size | None = None
    ) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        values = [torch.randn(*s, generator=generator) for s in self.shapes(size or self.size)]
        scaled = [v if i == 0 or v.ndim != 4 else v / 4 for i, v in enumerate(values)]
        return [value.to(device, dtype).requires_grad_() for value in scaled]

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return _as_tuple(self.call(self.operator, *inputs))

    def run_reference(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return _as_tuple(self.call(self.reference, *inputs))


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(r for r in result if r is not None) if isinstance(result, tuple) else (result,)


def _on_patches(function: Callable[..., Tensor], images: Tensor, **options: int) -> Tensor:
    batch, _, height, width = images.shape
    patch = min(5, height, width)
    steps = torch.arange(batch * 9, device=images.device).view(batch, 9)
    origins = torch.stack([steps * 7 % (height - patch + 1), steps * 11 % (width - patch + 1)], 2)
    return function(images, origins, patch, **options)


def _affine(size: Size) -> tuple[int, ...]:
    return size.batch, 2, size.channels


def _mask(size: Size) -> tuple[int, ...]:
    return math.gcd(size.channels, 2), size.height, size.width


def _stem(function: Callable[..., Any], x: Tensor, weight: Tensor) -> Any:
    channels = range(x.shape[1])
    return function(x, weight, [0.1 * c for c in channels], [0.5 + c for c in channels], True)


def _two_sources(function: Callable[..., Any], x: Tensor, *rest: Tensor) -> Any:
    other, affine, other_affine, weight = rest
    sources = [(x, widened(affine)), (other, widened(other_affine))]
    return function([Activated(*source, -1.0, 1.5) for source in sources], weight, True)


def _with_affine(
    function: Callable[..., Any], x: Tensor, affine: Tensor, *rest: Any, **kw: Any
) -> Any:
    return function(x, widened(affine), *rest, **kw)


CASES = [
    Case(
        "texture_diversity",
        ours.texture_diversity,
        reference.texture_diversity,
        lambda s: [s],
        Size(2, 3, 19, 23),
        _on_patches,
    ),
    Case(
        "smash",
        ours.smash,
        reference.smash,
        lambda s: [s],
        Size(2, 3, 19, 23),
        partial(_on_patches, grid=2),
    ),
    Case("srm", ours.srm, reference.srm, lambda s: [s], Size(2, 2, 7, 19)),
    Case(
        "srm_conv",
        ours.srm_conv,
        reference.srm_conv,
        lambda s: [s, (5, 30 * s.channels, 3, 3), (5,)],
        Size(2, 2, 3, 19),
    ),
    Case(
        "stem",
        srm_conv.stem,
        srm_conv_reference.stem,
        lambda s: [s, (32, 30 * s.channels, 3, 3)],
        Size(1, 3, 4, 18),
        _stem,
    ),
    Case(
        "spectral_energy",
        ours.spectral_energy,
        reference.spectral_energy,
        lambda s: [s, _mask(s)],
        Size(2, 4, 64, 64),
    ),
    Case(
        "activated_energy",
        spectral_energy.activated_energy,
        spectral_energy_reference.activated_energy,
        lambda s: [s, _affine(s), _mask(s)],
        Size(2, 2, 64, 64),
        _with_affine,
    ),
    Case(
        "norm_relu",
        norm_relu.norm_relu,
        norm_relu_reference.norm_relu,
        lambda s: [s, _affine(s)],
        Size(2, 32, 5, 18),
        _with_affine,
    ),
    Case(
        "norm_relu_pool",
        norm_relu.norm_relu,
        norm_relu_reference.norm_relu,
        lambda s: [s, _affine(s)],
        Size(2, 19, 10, 21),
        partial(_with_affine, pool=True),
    ),
    Case(
        "norm_conv",
        norm_conv.norm_conv,
        norm_conv_reference.norm_conv,
        lambda s: [s, s, _affine(s), _affine(s), (20, 2 * s.channels, 3, 3)],
        Size(2, 17, 9, 18),
        _two_sources,
    ),
    Case(
        "norm_conv_plain",
        norm_conv.norm_conv,
        norm_conv_reference.norm_conv,
        lambda s: [s, (32, s.channels, 3, 3)],
        Size(2, 32, 8, 16),
        lambda function, x, weight: function([Activated(x, None)], weight, False),
    ),
]


def tolerances(dtype: torch.dtype) -> tuple[float, float]:
    """The largest relative errors of outputs and of gradients, with TF32 off."""
    return (1e-5, 1e-4) if dtype in (torch.float32, torch.float64) else (1e-2, 1e-2)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """‖result − expected‖ / ‖expected‖. Infinite for another shape, or for a NaN."""
    if result.shape != expected.shape:
        return math.inf
    wanted = expected.detach().cpu().double()
    error = (result.detach().cpu().double() - wanted).norm() / wanted.norm().clamp_min(1e-300)
    return math.inf if error.isnan() else float(error)


def gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Of a fixed random weighting of the outputs, for the inputs that ask for one."""
    outputs = [output for output in outputs if output.requires_grad]
    if not outputs:
        return ()
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/16 are the same numbers in every dtype.
    weights = [torch.randint(-16, 17, o.shape, generator=generator).to(o) / 16 for o in outputs]
    return torch.autograd.grad(outputs, [i for i in inputs if i.requires_grad], weights)


def errors(case: Case, inputs: Sequence[Tensor]) -> tuple[float, float]:
    """The worst errors of outputs and of gradients, against the float64 reference on the CPU."""
    wide = [i.detach().cpu().double().requires_grad_(i.requires_grad) for i in inputs]
    results, expected = case.run(*inputs), case.run_reference(*wide)
    pairs = (results, expected), (gradients(results, inputs), gradients(expected, wide))
    forward, backward = (
        max((relative_error(*pair) for pair in zip(*both, strict=True)), default=0.0)
        for both in pairs
    )
    return forward, backward
