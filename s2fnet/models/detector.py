"""What both networks share: the forward pass, fused or layer by layer, and `predict`."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from s2f_kernels import reference
from s2f_kernels._torch import assert_async, has_global_hooks
from s2f_kernels.checks import PIXELS, check_tensor
from s2f_kernels.fused import Branch, SelfFusing, Wiring, fused_features
from s2f_kernels.modules import unwrapped
from s2f_kernels.nn import FrequencyAttention, Smash, SRMConv2d
from s2f_kernels.patterns import family, is_block, is_hooked, serves
from s2fnet.data.loading.batch import Checker, repeated
from s2fnet.data.loading.in_memory import ImageLike, as_many, batches_of
from s2fnet.models.config import ModelConfig
from s2fnet.models.edits import Outline, first_edit, outline_of
from s2fnet.models.inference import device_of, infer
from s2fnet.runtime.devices import protect_forked_children
from s2fnet.runtime.settings import SEED
from s2fnet.verdicts.calibration import Calibration
from s2fnet.verdicts.judge import Judge, Verdict

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_PREDICT_BATCH = 16
_ROUNDINGS = (torch.float32, torch.float16, torch.bfloat16)

Images = ImageLike | Iterable[ImageLike]


class _Fitted(NamedTuple):
    """A calibration, with the model that it holds for."""

    calibration: Calibration
    config: ModelConfig
    weights: Tensor
    outline: Outline | None = None  # a pickled model may have none

    def change_in(self, model: "Detector") -> str | None:
        """What keeps the calibration from holding for the model as it is now."""
        if replace(model.config, draws=1) != self.config:
            return "it has other patch settings"
        now = _all_weights(model)
        if not any(torch.equal(now, self.weights.to(dtype).float()) for dtype in _ROUNDINGS):
            return "it has other weights"
        return first_edit(model, self.outline) if self.outline else None


def _from_config(name: str) -> Any:
    return property(lambda model: getattr(model.config, name), doc=f"`config.{name}`.")


class Detector(SelfFusing):
    """Views [B,2,3,S,S] (poor, rich) in, logits [B,1] out. Fake is 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    rich_descending: bool
    subtracts: bool  # its second branch from its first, instead of concatenating them
    stem_activation: type[nn.Module]
    stages: nn.ModuleList
    head: nn.Linear
    _fitted: _Fitted | None = None

    variant, groups, lfa, size = map(_from_config, ("variant", "groups", "lfa", "size"))

    def __init__(self, config: ModelConfig, fused: bool) -> None:
        super().__init__()
        protect_forked_children()
        self.config, self.fused = config, fused

    def forward(self, views: Tensor) -> Tensor:
        features = self.features(views)
        if self.training or family(features.device) != "cpu" or not self._head_may_run_by_rows():
            return self.head(features)
        # A matrix product rounds a row differently in another batch, and a score must not.
        return torch.cat([self.head(row) for row in features.split(1)])

    def features(self, views: Tensor) -> Tensor:
        """The [B,C] input of the last layer. Views are pixels: uint8, or floating in [0, 1]."""
        size = self.config.size
        check_tensor("views", views, ("B", 2, 3, size, size), PIXELS)
        _check_pixel_range(views)
        mean, std = normalisation_of(self, views)
        branches = self._branches()
        if self.runs_fused(views.device):
            _check_device(views, branches[0].stem[0].weight)
            wiring = Wiring(branches, list(self.stages), mean, std, self.subtracts)
            return fused_features(wiring, views)
        weight = next(chain(self.parameters(), self.buffers()))  # a replica has only buffers
        _check_device(views, weight)
        pixels = reference.normalise(views, mean, std, weight.dtype).unbind(1)
        stems = [(stem(pixels[view]), gate) for view, stem, gate in branches]
        first, second = (x if gate is None else gate(x) for x, gate in stems)
        x = first - second if self.subtracts else torch.cat([first, second], dim=1)
        for index, stage in enumerate(self.stages):
            x = stage(reference.average_pool(x) if index else x)
        return x.mean((2, 3))

    def runs_fused(self, device: torch.device | None) -> bool:
        """Whether a call there takes the fused pass. If not, each layer is called in turn."""
        branches, stages = self._branches(), list(self.stages)
        if not (self.fused and stages) or has_global_hooks():
            return False
        for _, stem, gate in branches:
            plain_gate = gate is None or (type(gate) is FrequencyAttention and not is_hooked(gate))
            if not (plain_gate and is_block(stem, self.stem_activation, SRMConv2d)):
                return False
        first, second = (branch.stem[0] for branch in branches)
        served = device is None or serves(device, first.weight.dtype)
        return served and first.out_channels == second.out_channels and all(map(is_block, stages))

    def transform(self, seed: int | None = None) -> Smash:
        """The transform that makes this model's views from an image."""
        config = self.config
        return Smash(config.patch, config.grid, config.count, self.rich_descending, seed)

    @property
    def calibration(self) -> Calibration | None:
        """None while the weights, layers or patch settings are not those that it was set for."""
        fitted = self._fitted
        return fitted.calibration if fitted and not fitted.change_in(self) else None

    @calibration.setter
    def calibration(self, calibration: Calibration | None) -> None:
        config, self._fitted = replace(self.config, draws=1), None
        if calibration:
            self._fitted = _Fitted(calibration, config, _all_weights(self), outline_of(self))

    def judge(self, threshold: float | None = None) -> Judge:
        """How this model's scores become verdicts. It warns if a calibration no longer holds."""
        fitted = self._fitted
        if fitted and (change := fitted.change_in(self)):
            fitted = None
            warnings.warn(
                f"the model has changed since it was calibrated ({change}), so its calibration and "
                "thresholds are not used. Calibrate it again, or set model.calibration = None",
                skip_file_prefixes=(_PACKAGE,),
            )
        calibration = fitted.calibration if fitted else None
        return Judge.of(calibration, self.config.draws, self.config.patch, threshold)

    def predict(self, images: Images, seed: int | None = SEED) -> Tensor:
        """Fake probabilities [B], as in eval mode, and calibrated if the model is.

        An image is a path, encoded bytes, a binary file, a PIL image, or uint8 RGB pixels: a
        [3,H,W] tensor or an H×W×3 array.
        """
        judge = self.judge()
        logits = [judge.logit(score) for score, _ in self._scores(images, seed)]
        scores = torch.tensor(logits, dtype=torch.float64, device="cpu").sigmoid()
        return scores.to(device_of(self), torch.float32)

    def verdicts(
        self, images: Images, seed: int | None = SEED, threshold: float | None = None
    ) -> list[Verdict]:
        """What `s2fnet predict` says of each image: its probability, the answer, and why."""
        judge = self.judge(threshold)
        scores = self._scores(images, seed, judge.failed_check)
        return [judge.verdict(judge.logit(score), failed) for score, failed in scores]

    def _scores(
        self, images: Images, seed: int | None, check: Checker | None = None
    ) -> Iterator[tuple[float, str | None]]:
        draws, size = self.config.draws, self.config.images_per_batch(_PREDICT_BATCH)
        batches = batches_of(as_many(images), repeated(self.transform(seed), draws), size, check)
        for batch in infer(self, batches, "images[{}]".format, draws=draws):
            yield from zip(batch.data.tolist(), batch.failed_checks, strict=True)

    def _head_may_run_by_rows(self) -> bool:
        """A graph must serve every batch size, and a hook expects the whole batch."""
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # ONNX's older exporter
        return not traced and not any(map(is_hooked, self.head.modules()))

    def _branches(self) -> tuple[Branch, Branch]:
        raise NotImplementedError


def inside_wrappers(model: nn.Module) -> nn.Module:
    """One of our models, out of DDP, DataParallel or torch.compile. Any other stays as it is."""
    inner = unwrapped(model)
    if [name for name, _ in inner.named_children()] == ["module"]:  # as in AveragedModel
        inner = inside_wrappers(inner.get_submodule("module"))
    return inner if isinstance(inner, Detector) else model


def detector_in(model: nn.Module) -> Detector:
    if not isinstance(inner := inside_wrappers(model), Detector):
        raise TypeError(f"model must be one S2FNet or PatchCraft, got {type(inner).__name__}")
    return inner


def normalisation_of(network: Any, views: Tensor) -> tuple[list[float], list[float]]:
    """Its mean and deviation, which are of pixels in [0, 1], scaled to the views' dtype."""
    scale = 255 if views.dtype == torch.uint8 else 1
    return [value * scale for value in network.mean], [value * scale for value in network.std]


def _all_weights(model: nn.Module) -> Tensor:
    tensors = (value for value in model.state_dict().values() if isinstance(value, Tensor))
    return torch.cat([t.flatten().float() for t in tensors if t.is_floating_point()]).cpu()


def _check_device(views: Tensor, weight: Tensor) -> None:
    if views.device != weight.device:
        raise ValueError(
            f"views must be on the model's device, {weight.device}, got {views.device}"
        )


def _check_pixel_range(views: Tensor) -> None:
    if not views.is_floating_point() or not views.numel():
        return
    message = "views must be pixels, uint8 or floating in [0, 1]: the model normalises them itself"
    low, high = torch.aminmax(views.detach())
    outside = (low < -0.25) | (high > 1.25)
    if not views.is_cpu or torch.compiler.is_compiling():
        assert_async(~outside, message)
    elif outside:
        raise ValueError(f"{message}; got values from {low:.3g} to {high:.3g}")
