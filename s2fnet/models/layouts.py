"""Where the two public models keep each part: their attribute names, and so their keys."""

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from torch import nn

from s2f_kernels._torch import CHILDREN
from s2fnet.models import config, networks
from s2fnet.models.detector import Detector

PUBLIC_SIZE = 256  # of the views, where no mask tells


class Layout(NamedTuple):
    ours: type[Detector]
    variant: str
    lfa: str
    entry: str  # the key of the state dict in the authors' own files
    bank_key: str
    stem_key: str  # by which a state dict is known to have this layout
    paths: Mapping[str, str]  # a module or parameter of ours -> theirs

    def their_key(self, key: str) -> str:
        for ours, theirs in self.paths.items():
            if f"{key}.".startswith(f"{ours}."):
                return theirs + key.removeprefix(ours)
        return key


RELEASE = Layout(
    ours=networks.S2FNet,
    variant="release",
    lfa="both",
    entry="model",
    bank_key="hpf.hpf.weight",
    stem_key="rich_fexture.0.weight",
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
)
PATCHCRAFT = Layout(
    ours=networks.PatchCraft,
    variant=config.PATCHCRAFT,
    lfa="none",
    entry="netC",
    bank_key="group1.hpf.weight",
    stem_key="group1_b.0.weight",
    paths={
        "stem": "group1_b",
        **{f"stages.{index}": f"group{index + 2}" for index in range(4)},
        "head": "fc2",
    },
)
LAYOUTS = (RELEASE, PATCHCRAFT)


def layout_of(module: nn.Module) -> Layout | None:
    """The layout whose keys this very module has, and not one that it wraps."""
    for layout in LAYOUTS:
        if layout.stem_key.partition(".")[0] in vars(module)[CHILDREN]:
            # By attribute, since a replica has no parameters and pruning renames them.
            with suppress(AttributeError):
                attrgetter(layout.bank_key, layout.stem_key, *layout.paths.values())(module)
                return layout
    return None
