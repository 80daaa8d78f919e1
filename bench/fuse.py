"""`s2fnet.fuse` on public, edited and other models: python -m bench.fuse [part of a name ...]"""

import copy
import statistics
import sys
import warnings

import torch
import torchvision
from torch import nn

import s2fnet
from bench.measure import DEVICE, seconds, step
from examples.edited_models import EDITS
from examples.public_models import PatchCraft, Release

BATCH, SIZE = 4, 256
_SECONDS, _FEWEST_ROUNDS = 2.5, 3


class FirstOutput(nn.Module):
    """One logit for the loss, whatever the model returns."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        output = self.model(x)
        return (output[0] if isinstance(output, tuple) else output).flatten(1)[:, :1]


def many_small_layers():
    layers = [layer for _ in range(600) for layer in (nn.Linear(32, 32), nn.Tanh())]
    return nn.Sequential(
        nn.Conv2d(16, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.AdaptiveAvgPool2d((2, 1)),
        nn.Flatten(),
        *layers,
    )


def cases():
    """A name, the model, its input, and the baseline with its input, or None for itself unfused."""
    for batch in (1, 8, BATCH):  # watching a call costs the same at any size
        pixels = torch.randint(256, (batch, 2, 3, SIZE, SIZE), dtype=torch.uint8)
        views, ours = Release.prepare(pixels), (lambda: s2fnet.S2FNet("release"), pixels)
        yield f"the authors' S²F-Net, batch {batch}", Release, views, ours
        own = s2fnet.PatchCraft, pixels
        yield f"PatchCraft, batch {batch}", PatchCraft, PatchCraft.prepare(pixels), own
    yield "the authors' S²F-Net", Release, views, None
    yield "PatchCraft", PatchCraft, PatchCraft.prepare(pixels), None
    images = torch.randn(BATCH, 3, 224, 224)
    yield "the authors' S²F-Net, both compiled", Release, views, ours
    for name, build in EDITS.items():
        yield name, lambda build=build: build(SIZE), views, None
    yield "ResNet-18", torchvision.models.resnet18, images, None
    yield "ResNet-18, batch 1", torchvision.models.resnet18, images[:1], None
    yield "ResNet-50, batch 1", torchvision.models.resnet50, images[:1], None
    yield "MobileNetV3, batch 1", torchvision.models.mobilenet_v3_large, images[:1], None
    yield "1,200 small layers", many_small_layers, torch.randn(64, 16, 16, 16), None


def in_turn(works):
    """Medians of warm calls, taken in turn."""
    for _ in range(2):
        once = sum(map(seconds, works))
    rounds = [[seconds(w) for w in works] for _ in range(max(int(_SECONDS / once), _FEWEST_ROUNDS))]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main(names):
    warnings.filterwarnings("ignore", "fuse found nothing")
    print("| model | baseline | inference | training step |\n| --- | --- | --- | --- |")
    for name, build, x, ours in cases():
        if names and not any(part in name for part in names):
            continue
        torch.manual_seed(0)
        plain, cells = build(), []
        sides = (s2fnet.fuse(copy.deepcopy(plain)), x), (ours[0](), ours[1]) if ours else (plain, x)
        for model, _ in sides if "compiled" in name else ():
            model.compile(fullgraph=True)
        for training in (False, True):
            fused, baseline = in_turn(
                [step(FirstOutput(m), v.to(DEVICE), training, False) for m, v in sides]
            )
            cells.append(f"{baseline / fused:.2f}× ({fused * 1e3:.0f} ms)")
        print(f"| {name} | {'our own' if ours else 'unfused'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
