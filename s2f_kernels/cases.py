"""Each operator beside its reference, and a small network, for `s2fnet check` and the tests."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import s2f_kernels as ours
from s2f_kernels import reference
from s2f_kernels.fused import Branch, Wiring
from s2f_kernels.ops.comparison import relative_error
from s2f_kernels.ops.gate.reference import Gate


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


def _mask(size: Size) -> tuple[int, ...]:
    return math.gcd(size.channels, 2), size.height, size.width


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
        "spectral_energy",
        ours.spectral_energy,
        reference.spectral_energy,
        lambda s: [s, _mask(s)],
        Size(2, 4, 64, 64),
    ),
]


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


class Network(nn.Module):
    """The fused pass's shape at any width and depth, with no parameter at its neutral start."""

    def __init__(
        self,
        size: Size,
        depths: Sequence[int] = (2, 1),
        variants: Sequence[str] = ("paper", "release"),
    ) -> None:
        """`size` is that of a stem's output. The stems get gates of these variants, in turn."""
        super().__init__()
        self.size, self.variants, width = size, variants, size.channels
        generator, groups = torch.Generator().manual_seed(0), _mask(size)[0]

        def block(inputs: int, depth: int) -> nn.Sequential:
            convs = [nn.Conv2d(inputs if i == 0 else width, width, 3, 1, 1) for i in range(depth)]
            return nn.Sequential(*(m for c in convs for m in (c, nn.BatchNorm2d(width), nn.ReLU())))

        with torch.random.fork_rng(devices=[]):
            self.stems = nn.ModuleList([block(90, 1), block(90, 1)])
            self.stages = nn.ModuleList(block(width << (i == 0), n) for i, n in enumerate(depths))
        self.masks = nn.ParameterList(torch.empty(_mask(size)) for _ in variants)
        self.gains = nn.ParameterList(
            torch.empty(groups if v == "paper" else width) for v in variants
        )
        for name, tensor in self.state_dict().items():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim == 4:
                tensor.copy_(noise / tensor[0].numel() ** 0.5)
            elif tensor.is_floating_point():
                tensor.copy_((noise / 4).exp() if name.endswith(("weight", "var")) else noise / 4)
        for gain, variant in zip(self.gains, variants, strict=True):
            gain.data.add_(1).mul_(4 if variant == "paper" else 4 / (size.height * size.width))

    def views(self) -> Tensor:
        shape = self.size.batch, 2, 3, self.size.height, self.size.width
        views = torch.randint(256, shape, generator=torch.Generator().manual_seed(1))
        return views.to(self.stems[0][0].weight.device, torch.uint8)  # type: ignore[index]

    def wiring(self) -> Wiring:
        gates = [*map(Gate, self.masks, self.gains, self.variants), None, None]
        first, second = (Branch(1 - i, self.stems[i], gates[i]) for i in range(2))
        return Wiring((first, second), list(self.stages), (120.3, 99.9, 140.5), (50.0, 60.0, 70.0))
