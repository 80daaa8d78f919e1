"""`fuse` and its report, with what is particular to our own models and the two public ones."""

from typing import Any

from torch import nn

from s2f_kernels.fusion.fuse import Adapter, fuse_with
from s2f_kernels.fusion.report import FusionReport, report_with
from s2fnet.models.detector import Detector
from s2fnet.models.layouts import layout_of
from s2fnet.models.pixels import with_pixels
from s2fnet.models.unfused import WITH_KERNELS
from s2fnet.runtime.devices import protect_forked_children


def fuse[Model: nn.Module](model: Model) -> Model:
    """`s2f_kernels.fuse`. A public model then takes uint8 views too, and ours get `fused=True`."""
    protect_forked_children()
    for detector in fuse_with(model, _adapter_for).modules():
        if isinstance(detector, Detector):
            detector.fused = True
            for module in detector.modules():
                module.__class__ = WITH_KERNELS.get(type(module), type(module))
    return model


def fusion_report(model: nn.Module, example: Any) -> FusionReport:
    """`s2f_kernels.fusion_report`, where a public model takes uint8 views too."""
    return report_with(model, example, _adapter_for)


def _adapter_for(module: nn.Module) -> Adapter | None:
    return with_pixels if layout_of(module) else None
