"""The layers of S²F-Net, and of PatchCraft, which it extends."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from s2f_kernels.fused import Branch
from s2f_kernels.nn import FrequencyAttention, SRMConv2d
from s2fnet.models.config import PATCHCRAFT, ModelConfig, Variant
from s2fnet.models.detector import Detector
from s2fnet.models.unfused import ReferenceAttention, ReferenceSRMConv2d
from s2fnet.runtime.errors import require_choice

DEPTHS = (4, 2, 2, 2)
POOR, RICH = 0, 1


class S2FNet(Detector):
    """S²F-Net, as the paper defines it or as its authors' code does (`variant="release"`).

    The arguments are the fields of `ModelConfig`. With `fused=False` the same parameters run
    through the reference operators.
    """

    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    rich_descending, subtracts, stem_activation = False, False, nn.ReLU

    def __init__(
        self,
        variant: str = ModelConfig.variant,
        groups: int = ModelConfig.groups,
        size: int = ModelConfig.size,
        lfa: str = ModelConfig.lfa,
        fused: bool = True,
        *,
        channels: int = ModelConfig.channels,
        grid: int | None = None,
        count: int | None = None,
        draws: int = ModelConfig.draws,
    ) -> None:
        require_choice("variant", variant, Variant)
        network = {"variant": variant, "groups": groups, "lfa": lfa, "channels": channels}
        config = ModelConfig.for_size(size, grid, count, draws=draws, **network)
        super().__init__(config, fused)
        self.rich_stem = _stem(channels, nn.ReLU(inplace=True), fused)
        self.poor_stem = _stem(channels, nn.ReLU(inplace=True), fused)
        attention = FrequencyAttention if fused else ReferenceAttention
        self.high, self.low = (
            attention(channels, groups, size, band, variant) if lfa in ("both", band) else None
            for band in ("high", "low")
        )
        self.stages = _stages(2 * channels, channels)
        self.head = nn.Linear(channels, 1)

    def _branches(self) -> tuple[Branch, Branch]:
        return Branch(RICH, self.rich_stem, self.high), Branch(POOR, self.poor_stem, self.low)


class PatchCraft(Detector):
    """PatchCraft (arXiv 2311.12397): one stem for both views, and poor minus rich."""

    mean, std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    rich_descending, subtracts, stem_activation = True, True, nn.Hardtanh

    def __init__(
        self,
        size: int = ModelConfig.size,
        fused: bool = True,
        *,
        channels: int = ModelConfig.channels,
        grid: int | None = None,
        count: int | None = None,
        draws: int = ModelConfig.draws,
    ) -> None:
        config = ModelConfig.for_size(
            size, grid, count, variant=PATCHCRAFT, lfa="none", channels=channels, draws=draws
        )
        super().__init__(config, fused)
        self.stem = _stem(channels, nn.Hardtanh(-5, 5), fused)
        self.stages = _stages(channels, channels)
        self.head = nn.Linear(channels, 1)

    def _branches(self) -> tuple[Branch, Branch]:
        return Branch(POOR, self.stem), Branch(RICH, self.stem)


def build(config: ModelConfig, fused: bool = True, seed: int = 0) -> Detector:
    """A new model in float32 on the CPU. Its weights come from `seed`, not torch's generator."""
    with torch.device("cpu"), _DrawingFrom(seed):
        if config.variant != PATCHCRAFT:
            return S2FNet(**asdict(config), fused=fused).float()
        shape = {name: getattr(config, name) for name in ("channels", "grid", "count", "draws")}
        return PatchCraft(config.size, fused, **shape).float()


class _DrawingFrom(TorchFunctionMode):
    """Gives the layers' initialisers a generator of their own: other threads share torch's."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and "generator" in kwargs:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs or {})


def _stem(channels: int, activation: nn.Module, fused: bool) -> nn.Sequential:
    conv = (SRMConv2d if fused else ReferenceSRMConv2d)(3, channels)
    return nn.Sequential(conv, nn.BatchNorm2d(channels), activation)


def _stages(inputs: int, channels: int) -> nn.ModuleList:
    stages = nn.ModuleList()
    for depth in DEPTHS:
        stage = nn.Sequential()
        for _ in range(depth):
            conv = nn.Conv2d(inputs, channels, 3, padding=1)
            stage.extend([conv, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
            inputs = channels
        stages.append(stage)
    return stages
