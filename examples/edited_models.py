"""The authors' S²F-Net with the edits that researchers make. `EDITS` builds each by its name."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.public_models import Attention, Discriminator, HighPass, Release, block, residuals


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(channels, 8), nn.ReLU(), nn.Linear(8, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3))).sigmoid()[..., None, None]


class ThirdBranch(Release):
    """A third stem filters the difference of the two views."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.contrast = block(90, 1)
        self.fc.conv_blocks0 = block(96, 4)

    def forward(self, x: Tensor) -> Tensor:
        poor = self.poor_fexture(residuals(self.hpf, x[:, 0]))
        rich = self.rich_fexture(residuals(self.hpf, x[:, 1]))
        contrast = self.contrast(residuals(self.hpf, x[:, 1] - x[:, 0]))
        return self.fc(torch.cat([*self.freAttent(rich, poor), contrast], dim=1))


class ExtraOutputs(Release):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        poor = self.poor_fexture(residuals(self.hpf, x[:, 0]))
        rich = self.rich_fexture(residuals(self.hpf, x[:, 1]))
        x = self.fc.conv_blocks0(torch.cat(self.freAttent(rich, poor), dim=1))
        maps = []
        for stage in (self.fc.conv_blocks1, self.fc.conv_blocks2, self.fc.conv_blocks3):
            maps.append(x := stage(F.avg_pool2d(x, 3, 2, 1)))
        features = x.mean((2, 3))
        return self.fc.fc(features), features, *maps


class Renamed(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.filters, self.spectral, self.tail = HighPass(), Attention(size, 8), Discriminator()
        self.stems = nn.ModuleList([block(90, 1), block(90, 1)])

    def forward(self, x: Tensor) -> Tensor:
        flat, busy = (stem(residuals(self.filters, x[:, i])) for i, stem in enumerate(self.stems))
        return self.tail(torch.cat(self.spectral(busy, flat), dim=1))


def replacing(path: str, layer: Callable[[nn.Module], nn.Module]) -> Callable[[int], nn.Module]:
    def build(size: int) -> nn.Module:
        model = Release(size)
        model.set_submodule(path, layer(model.get_submodule(path)))
        return model

    return build


EDITS: dict[str, Callable[[int], nn.Module]] = {
    "an attention block": replacing("fc.conv_blocks0", lambda old: old.append(SqueezeExcite())),
    "another norm": replacing("fc.conv_blocks0.4", lambda _: nn.GroupNorm(4, 32)),
    "another norm in a stem": replacing("rich_fexture.1", lambda _: nn.GroupNorm(4, 32)),
    "another activation": replacing("fc.conv_blocks0.5", lambda _: nn.GELU()),
    "another pool": replacing("fc.pool", lambda _: nn.MaxPool2d(3, 2, 1)),
    "another head": replacing(
        "fc.fc", lambda old: nn.Sequential(nn.Linear(32, 32), nn.GELU(), old)
    ),
    "a third branch": ThirdBranch,
    "extra outputs": ExtraOutputs,
    "dropout": replacing("fc.conv_blocks1", lambda old: old.append(nn.Dropout(0.1))),
    "all names changed": Renamed,
}
