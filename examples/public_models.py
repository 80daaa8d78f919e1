"""Stand-ins for the authors' S²F-Net and PatchCraft: their attribute names, in plain PyTorch."""

import torch
from torch import Tensor, nn

from s2f_kernels.nn import initial_mask
from s2f_kernels.reference import SRM_WEIGHT

MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def block(channels: int, depth: int, *tail: nn.Module) -> nn.Sequential:
    layers = []
    for index in range(depth):
        conv = nn.Conv2d(32 if index else channels, 32, 3, padding=1)
        layers += [conv, nn.BatchNorm2d(32), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *tail)


class HighPass(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hpf = nn.Conv2d(1, 30, 5, padding=2, bias=False)
        self.hpf.weight = nn.Parameter(SRM_WEIGHT.clone(), requires_grad=False)

    def forward(self, planes: Tensor) -> Tensor:
        return self.hpf(planes)


def residuals(high_pass: nn.Module, view: Tensor) -> Tensor:
    batch, _, height, width = view.shape
    return high_pass(view.reshape(-1, 1, height, width)).reshape(batch, 90, height, width)


class Attention(nn.Module):
    def __init__(self, size: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        for band in ("high", "low"):
            mask = initial_mask(size, band, "release").repeat(groups, 1, 1)
            setattr(self, f"{band}_freq_mask", nn.Parameter(mask))
        for band in ("high", "low"):
            weights = nn.init.xavier_uniform_(torch.empty(groups, 32 // groups))
            setattr(self, f"{band}_freq_weights", nn.Parameter(weights))

    def magnitude(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return torch.fft.fftshift(torch.fft.fft2(wide, norm="ortho"), dim=(-2, -1)).abs()

    def weighting(self, mask: Tensor) -> Tensor:
        return mask.sigmoid()

    def gain(self, energy: Tensor, weights: Tensor) -> Tensor:
        return torch.sigmoid(energy * weights)

    def attend(self, x: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
        magnitude = self.magnitude(x).unflatten(1, (self.groups, -1))
        energy = (magnitude * self.weighting(mask)[:, None]).sum((-2, -1))
        return x * self.gain(energy, weights).flatten(1)[..., None, None].to(x.dtype)

    def forward(self, rich: Tensor, poor: Tensor) -> tuple[Tensor, Tensor]:
        return (
            self.attend(rich, self.high_freq_mask, self.high_freq_weights),
            self.attend(poor, self.low_freq_mask, self.low_freq_weights),
        )


class Discriminator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_blocks0 = block(64, 4)
        self.conv_blocks1, self.conv_blocks2, self.conv_blocks3 = (block(32, 2) for _ in range(3))
        self.pool = nn.AvgPool2d(3, stride=2, padding=1)
        self.mean = nn.AdaptiveAvgPool2d(1)
        self.unused = nn.Dropout(0.5)
        self.fc = nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_blocks0(x)
        for stage in (self.conv_blocks1, self.conv_blocks2, self.conv_blocks3):
            x = stage(self.pool(x))
        return self.fc(self.mean(x).flatten(1))


class Release(nn.Module):
    def __init__(self, size: int = 256, groups: int = 8) -> None:
        super().__init__()
        self.hpf = HighPass()
        self.rich_fexture, self.poor_fexture = block(90, 1), block(90, 1)
        self.freAttent = Attention(size, groups)
        self.fc = Discriminator()

    @staticmethod
    def prepare(pixels: Tensor) -> Tensor:
        """What the authors' loader makes of uint8 views."""
        return (pixels / 255 - MEAN) / STD

    def forward(self, x: Tensor) -> Tensor:
        poor = self.poor_fexture(residuals(self.hpf, x[:, 0]))
        rich = self.rich_fexture(residuals(self.hpf, x[:, 1]))
        return self.fc(torch.cat(self.freAttent(rich, poor), dim=1))


class PatchCraft(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.group1 = HighPass()
        self.group1_b = block(90, 1)
        self.group1_b[2] = nn.Hardtanh(-5, 5)
        self.group2, self.group3, self.group4 = (
            block(32, depth, nn.AvgPool2d(3, stride=2, padding=1)) for depth in (4, 2, 2)
        )
        self.group5 = block(32, 2)
        self.mean = nn.AdaptiveAvgPool2d(1)
        self.unused = nn.Sigmoid()
        self.fc2 = nn.Linear(32, 1)

    @staticmethod
    def prepare(pixels: Tensor) -> Tensor:
        return pixels / 255

    def forward(self, x: Tensor) -> Tensor:
        poor = self.group1_b(residuals(self.group1, x[:, 0]))
        rich = self.group1_b(residuals(self.group1, x[:, 1]))
        x = self.group5(self.group4(self.group3(self.group2(poor - rich))))
        return self.fc2(self.mean(x).flatten(1))
