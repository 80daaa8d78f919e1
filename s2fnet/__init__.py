"""S²F-Net on fused kernels. Names load on first use, so the command line starts without torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from s2fnet.checkpoint import load as load
    from s2fnet.checkpoint import save as save
    from s2fnet.images import read_image as read_image
    from s2fnet.model import PatchCraft as PatchCraft
    from s2fnet.model import S2FNet as S2FNet

_HOMES = {
    "PatchCraft": "model",
    "S2FNet": "model",
    "load": "checkpoint",
    "read_image": "images",
    "save": "checkpoint",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 's2fnet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"s2fnet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
