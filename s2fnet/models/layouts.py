"""Where the two public models keep each part: their attribute names, and so their keys."""

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from s2f_kernels.reference import SRM_WEIGHT
from s2fnet.models import config, networks
from s2fnet.models.detector import Detector

PUBLIC_SIZE = 256  # of the views, where no mask tells


class BranchPaths(NamedTuple):
    stem: str  # our name for the part, a key of Layout.paths
    gate: str | None = None


class Layout(NamedTuple):
    name: str
    ours: type[Detector]
    variant: str
    lfa: str
    entry: str  # the key of the state dict in the authors' own files
    srm: str
    paths: Mapping[str, str]  # a module or parameter of ours -> theirs
    branches: tuple[BranchPaths, BranchPaths]

    @property
    def bank_key(self) -> str:
        return f"{self.srm}.weight"

    @property
    def stem_key(self) -> str:
        """The key by which a state dict is known to have this layout."""
        return f"{self.stems[0]}.0.weight"

    @property
    def stems(self) -> list[str]:
        return [self.paths[branch.stem] for branch in self.branches]

    @property
    def gates(self) -> list[tuple[str, str]]:
        """Each branch's mask and weights, or nothing."""
        gates = [branch.gate for branch in self.branches if branch.gate]
        return [(self.paths[f"{gate}.mask"], self.paths[f"{gate}.weight"]) for gate in gates]

    def their_key(self, key: str) -> str:
        for ours, theirs in self.paths.items():
            if f"{key}.".startswith(f"{ours}."):
                return theirs + key.removeprefix(ours)
        return key


RELEASE = Layout(
    name="S²F-Net",
    ours=networks.S2FNet,
    variant="release",
    lfa="both",
    entry="model",
    srm="hpf.hpf",
    paths={
        "rich_stem": "rich_fexture",
        "poor_stem": "poor_fexture",
        "high.mask": "freAttent.high_freq_mask",
        "high.weight": "freAttent.high_freq_weights",
        "low.mask": "freAttent.low_freq_mask",
        "low.weight": "freAttent.low_freq_weights",
        **{f"stages.{index}": f"fc.conv_blocks{index}" for index in range(4)},
        "head": "fc.fc",
    },
    branches=(BranchPaths("rich_stem", "high"), BranchPaths("poor_stem", "low")),
)
PATCHCRAFT = Layout(
    name="PatchCraft",
    ours=networks.PatchCraft,
    variant=config.PATCHCRAFT,
    lfa="none",
    entry="netC",
    srm="group1.hpf",
    paths={
        "stem": "group1_b",
        **{f"stages.{index}": f"group{index + 2}" for index in range(4)},
        "head": "fc2",
    },
    branches=(BranchPaths("stem"), BranchPaths("stem")),
)
LAYOUTS = (RELEASE, PATCHCRAFT)


def layout_of(module: nn.Module) -> Layout | None:
    """The layout whose keys this very module has, and not one that it wraps."""
    for layout in LAYOUTS:
        if layout.stems[0] in module._modules:
            # By attribute, since a replica has no parameters and pruning renames them.
            with suppress(AttributeError):
                attrgetter(layout.bank_key, layout.stem_key, *layout.paths.values())(module)
                return layout
    return None


with torch.inference_mode(False):
    _BANKS = torch.stack([SRM_WEIGHT, SRM_WEIGHT.half().float(), SRM_WEIGHT.bfloat16().float()])


def is_standard_bank(weight: Tensor) -> Tensor:
    """Whether these are the 30 SRM filters, perhaps rounded to half precision. No host sync."""
    if weight.shape != SRM_WEIGHT.shape:
        return torch.tensor(False)
    errors = weight.detach().float() - _BANKS.to(weight.device, non_blocking=True)
    return errors.abs().amin(0).amax() <= 1e-6
