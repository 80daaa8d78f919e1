"""S²F-Net on fused kernels. Names load on first use, so the command line starts without torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from s2fnet.checkpoint import load as load
    from s2fnet.checkpoint import save as save
    from s2fnet.evaluation import evaluate as evaluate
    from s2fnet.images import read_image as read_image
    from s2fnet.model import PatchCraft as PatchCraft
    from s2fnet.model import S2FNet as S2FNet
    from s2fnet.monitor import Monitor as Monitor
    from s2fnet.prediction import predict_files as predict_files
    from s2fnet.scoring import Scoring as Scoring
    from s2fnet.swap.checks import FuseError as FuseError
    from s2fnet.swap.in_place import fuse as fuse
    from s2fnet.training import train as train

_HOMES = {
    "FuseError": "swap.checks",
    "Monitor": "monitor",
    "PatchCraft": "model",
    "S2FNet": "model",
    "Scoring": "scoring",
    "evaluate": "evaluation",
    "fuse": "swap.in_place",
    "load": "checkpoint",
    "predict_files": "prediction",
    "read_image": "images",
    "save": "checkpoint",
    "train": "training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 's2fnet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"s2fnet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
