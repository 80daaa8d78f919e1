"""S²F-Net, and PatchCraft, which it extends."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor, nn

from s2f_kernels import reference
from s2f_kernels.checks import PIXELS, check_choice, check_positive, check_tensor
from s2f_kernels.fused import Branch, Gate, Wiring, fused_features, serves
from s2f_kernels.nn import VARIANTS, FrequencyAttention, Smash, SRMConv2d
from s2f_kernels.precision import without_tf32
from s2f_kernels.reference import normalise
from s2fnet.fused import (
    POOR,
    RICH,
    has_global_hooks,
    in_units_of,
    is_hooked,
    misfit,
)
from s2fnet.images import read_image

WIDTH = 32
DEPTHS = (4, 2, 2, 2)
LFA_CHOICES = ("both", "high", "low", "none")
_PREDICT_BATCH = 16

ImageLike = str | os.PathLike[str] | Image | Tensor


class Patches(NamedTuple):
    """How a model's views are made: `count` patches of side `patch`, laid out grid by grid."""

    patch: int
    grid: int
    count: int  # type: ignore[assignment]

    @classmethod
    def for_size(cls, size: int) -> "Patches":
        """The paper's 8×8 grid, or the largest of 4, 2 and 1 that divides the size."""
        grid = next(grid for grid in (8, 4, 2, 1) if size % grid == 0)
        return cls(size // grid, grid, 3 * grid**2)


class _ReferenceSRMConv2d(SRMConv2d):
    def forward(self, x: Tensor) -> Tensor:
        return reference.srm_conv(x, self.weight, self.bias)


class _ReferenceAttention(FrequencyAttention):
    def energy(self, x: Tensor) -> Tensor:
        return reference.spectral_energy(x, self.mask, per_channel=True)


def _stem(activation: nn.Module, fused: bool) -> nn.Sequential:
    conv = (SRMConv2d if fused else _ReferenceSRMConv2d)(3, WIDTH)
    return nn.Sequential(conv, nn.BatchNorm2d(WIDTH), activation)


def _stages(channels: int) -> nn.ModuleList:
    stages = nn.ModuleList()
    for depth in DEPTHS:
        stage = nn.Sequential()
        for _ in range(depth):
            conv = nn.Conv2d(channels, WIDTH, 3, padding=1)
            stage.extend([conv, nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True)])
            channels = WIDTH
        stages.append(stage)
    return stages


class Detector(nn.Module):
    """What both networks share: views [B,2,3,S,S] (poor, rich) in, logits [B,1] out. Fake is 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    rich_descending: bool
    stages: nn.ModuleList
    head: nn.Linear

    def __init__(self, size: int, fused: bool) -> None:
        super().__init__()
        check_positive(size=size)
        self.size, self.fused, self.patches = size, fused, Patches.for_size(size)

    def forward(self, views: Tensor) -> Tensor:
        features = self.features(views)
        if self.training or not features.is_cpu:
            return self.head(features)
        # A matrix product rounds a row differently in another batch, and a score must not.
        return torch.cat([self.head(row) for row in features.split(1)])

    def features(self, views: Tensor) -> Tensor:
        """The [B,32] input of the last layer. Views are pixels: uint8, or floating in [0, 1]."""
        dtype, device = self._placement()
        check_tensor("views", views, ("B", 2, 3, self.size, self.size), PIXELS)
        if views.device != device:
            raise ValueError(f"views must be on the model's device, {device}, got {views.device}")
        _check_pixel_range(views)
        mean, std = in_units_of(views, self.mean), in_units_of(views, self.std)
        if self.fused and serves(self.stages[0][0].weight) and self._layers_can_be_skipped():
            return fused_features(self._wiring(mean, std), views)
        x = self._join(*normalise(views, mean, std, dtype).unbind(1))
        for index, stage in enumerate(self.stages):
            x = stage(reference.average_pool(x) if index else x)
        return x.mean((2, 3))

    def transform(self, seed: int | None = None) -> Smash:
        """The transform that makes this model's views from an image."""
        return Smash(*self.patches, self.rich_descending, seed)

    @torch.no_grad()
    def predict(self, images: ImageLike | Iterable[ImageLike], seed: int | None = 25) -> Tensor:
        """Fake probabilities [B] of paths, PIL images or uint8 [3,H,W] tensors, as in eval mode."""
        single = isinstance(images, str | os.PathLike | Image)
        if single or (isinstance(images, Tensor) and images.ndim != 4):
            images = [images]  # type: ignore[list-item]
        transform, (_, device) = self.transform(seed), self._placement()
        views = (_views_of(*item, transform).to(device) for item in enumerate(images))  # type: ignore[arg-type]
        logits = [torch.empty(0, device=device)]
        with self._as_in_eval(), without_tf32():
            while batch := list(islice(views, _PREDICT_BATCH)):
                logits.append(self(torch.stack(batch))[:, 0])
        return torch.cat(logits).double().sigmoid().float()

    def _join(self, poor: Tensor, rich: Tensor) -> Tensor:
        """The input of the first stage, layer by layer, from normalised views."""
        raise NotImplementedError

    def _wiring(self, mean: list[float], std: list[float]) -> Wiring:
        raise NotImplementedError

    def _stems_fit(self) -> bool:
        raise NotImplementedError

    def _layers_can_be_skipped(self) -> bool:
        """False once a layer is hooked or replaced: then each is called, on its own kernel."""
        skipped = [m for name, c in self.named_children() if name != "head" for m in c.modules()]
        stages_fit = all(misfit(stage) is None for stage in self.stages)  # type: ignore[arg-type]
        hooked = has_global_hooks() or any(is_hooked(m) for m in skipped)
        return stages_fit and self._stems_fit() and not hooked

    def _placement(self) -> tuple[torch.dtype, torch.device]:
        weight = self.stages[0][0].weight  # type: ignore[index]
        return weight.dtype, weight.device

    @contextmanager
    def _as_in_eval(self) -> Iterator[None]:
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training


class S2FNet(Detector):
    """S²F-Net, as the paper defines it or as its authors' code does (`variant="release"`).

    `lfa` names the attention branches that are on. With `fused=False` the same parameters run
    through the reference operators.
    """

    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    rich_descending = False

    def __init__(
        self,
        variant: str = "paper",
        groups: int = 8,
        size: int = 256,
        lfa: str = "both",
        fused: bool = True,
    ) -> None:
        super().__init__(size, fused)
        check_choice("variant", variant, VARIANTS)
        check_choice("lfa", lfa, LFA_CHOICES)
        self.variant, self.groups, self.lfa = variant, groups, lfa
        self.rich_stem = _stem(nn.ReLU(inplace=True), fused)
        self.poor_stem = _stem(nn.ReLU(inplace=True), fused)
        attention = FrequencyAttention if fused else _ReferenceAttention
        self.high, self.low = (
            attention(WIDTH, groups, size, band, variant) if lfa in ("both", band) else None
            for band in ("high", "low")
        )
        self.stages = _stages(2 * WIDTH)
        self.head = nn.Linear(WIDTH, 1)

    def _join(self, poor: Tensor, rich: Tensor) -> Tensor:
        rich, poor = self.rich_stem(rich), self.poor_stem(poor)
        rich = rich if self.high is None else self.high(rich)
        poor = poor if self.low is None else self.low(poor)
        return torch.cat([rich, poor], dim=1)

    def _wiring(self, mean: list[float], std: list[float]) -> Wiring:
        high, low = (
            None if lfa is None else Gate(lfa.mask, lfa.weight, lfa.variant)
            for lfa in (self.high, self.low)
        )
        branches = Branch(RICH, list(self.rich_stem), high), Branch(POOR, list(self.poor_stem), low)
        return Wiring(branches, list(self.stages), mean, std)  # type: ignore[arg-type]

    def _stems_fit(self) -> bool:
        gates_fit = all(m is None or type(m) is FrequencyAttention for m in (self.high, self.low))
        return gates_fit and _stem_fits(self.rich_stem) and _stem_fits(self.poor_stem)


class PatchCraft(Detector):
    """PatchCraft (arXiv 2311.12397): one stem for both views, and poor minus rich."""

    mean, std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    rich_descending = True

    def __init__(self, size: int = 256, fused: bool = True) -> None:
        super().__init__(size, fused)
        self.stem = _stem(nn.Hardtanh(-5, 5), fused)
        self.stages = _stages(WIDTH)
        self.head = nn.Linear(WIDTH, 1)

    def _join(self, poor: Tensor, rich: Tensor) -> Tensor:
        return self.stem(poor) - self.stem(rich)

    def _wiring(self, mean: list[float], std: list[float]) -> Wiring:
        branches = Branch(POOR, list(self.stem)), Branch(RICH, list(self.stem))
        return Wiring(branches, list(self.stages), mean, std, subtract=True)  # type: ignore[arg-type]

    def _stems_fit(self) -> bool:
        return _stem_fits(self.stem, nn.Hardtanh)


def _stem_fits(stem: nn.Module, activation: type = nn.ReLU) -> bool:
    layers = list(stem) if type(stem) is nn.Sequential else []
    return len(layers) == 3 and misfit(layers, activation) is None


def _views_of(index: int, image: ImageLike, transform: Smash) -> Tensor:
    name = f"images[{index}]"
    if isinstance(image, str | os.PathLike):
        name, image = os.fspath(image), read_image(image)
    elif not isinstance(image, Image):
        check_tensor(name, image, (3, "H", "W"), (torch.uint8,))
    try:
        return transform(image)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _check_pixel_range(views: Tensor) -> None:
    if not views.is_floating_point() or not views.numel():
        return
    message = "views must be pixels, uint8 or floating in [0, 1]: the model normalises them itself"
    low, high = torch.aminmax(views.detach())
    outside = (low < -0.25) | (high > 1.25)
    if not views.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(~outside, message)
    elif outside:
        raise ValueError(f"{message}; got values from {low:.3g} to {high:.3g}")
