"""Steps of the optimiser, each on one batch's binary cross-entropy."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s2f_kernels.modules import out_of_compile
from s2fnet.data.loading.batch import Transform
from s2fnet.models.detector import detector_in
from s2fnet.models.inference import logits_of, runs_fused, verify_kernels
from s2fnet.runtime.precision import autocast, float32_mode
from s2fnet.runtime.ranks import ALONE, Ranks
from s2fnet.scoring.scorer import transform_for
from s2fnet.training.medians import learning_norms, set_median_statistics
from s2fnet.training.optimizers import Adam, Average
from s2fnet.training.recipe import Recipe
from s2fnet.training.soap import Soap

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {"adam": Adam, "soap": Soap}


class Trainer:
    """A model, on its device, with its optimiser."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        ranks: Ranks = ALONE,
        transform: Transform | None = None,
    ) -> None:
        self.model = model if model.training else model.train()
        self.recipe, self.ranks, self.transform = recipe, ranks, transform
        self.views = transform_for(model, transform)
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        optimizer = _OPTIMIZERS[recipe.optimizer]
        self.optimizer = optimizer(self.parameters, recipe.lr, weight_decay=recipe.weight_decay)
        self.average = Average(self.parameters, recipe.average) if recipe.average else None
        self.scaler = torch.GradScaler(self.device.type, enabled=recipe.precision == "fp16")
        self._checked = False
        norms = learning_norms(model)
        # SyncBatchNorm waits for every process, so none may sit a step out.
        self.needs_all = ranks.size > 1 and any(isinstance(n, nn.SyncBatchNorm) for n in norms)
        # Over features, or a 1×1 map, BatchNorm refuses a batch of one.
        may_be_flat = transform is not None or any(isinstance(n, nn.BatchNorm1d) for n in norms)
        self._needs_two = bool(norms) and (may_be_flat or _ends_in_a_pixel(model))

    def step(self, views: Tensor, labels: np.ndarray, total: int, pace: float = 1.0) -> Tensor:
        """Learns from this process's part, perhaps empty, of `total` images, at `pace` × lr.

        Returns their mean loss, on the device, without waiting for it.
        """
        if self.average:
            self.average.show(False)
        self.optimizer.param_groups[0]["lr"] = self.recipe.lr * pace
        self.optimizer.zero_grad()
        if len(labels) == 1 and self._needs_two:
            views, labels, total = torch.cat([views, views]), labels.repeat(2), 2 * total
        if len(labels):
            if not self._checked:
                verify_kernels(self.model, views, self.recipe.precision, training=True)
                self._checked = True
            loss = self._backward(views.to(self.device, non_blocking=True), labels, total)
        else:
            loss = torch.zeros((), device=self.device)
            self.scaler.scale(loss)  # it sets itself up on its first call
        loss = self.ranks.sum_gradients(self.parameters, loss)
        if self.recipe.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average:
            self.average.update()
        return loss

    def _backward(self, views: Tensor, labels: np.ndarray, total: int) -> Tensor:
        """An image's cross-entropy is softplus(∓logit), in far fewer launches than torch's loss."""
        terms = np.array([np.where(labels, -1, 1), np.full(len(labels), 1 / total)], np.float32)
        signs, shares = torch.from_numpy(terms).to(self.device, non_blocking=True)
        with self._float32_mode():
            losses = F.softplus(self._logits(views) * signs)
            losses.backward(self.scaler.scale(shares))
        return losses.detach().dot(shares)

    def _float32_mode(self) -> Any:
        precision = self.recipe.precision
        fused = precision == "fp32" and runs_fused(self.model, self.device)  # no other mode asks
        return float32_mode(precision, self.device, fused)

    def _logits(self, views: Tensor) -> Tensor:
        with autocast(self.recipe.precision, self.device):
            return logits_of(self.model, views)

    def settle(self, batches: Iterable[Tensor]) -> None:
        """Gives the model the weights and statistics that validation and saving need."""
        if self.average:
            self.average.show(True)

        def usable(views: Tensor) -> bool:
            enough = len(views) > self._needs_two
            return self.ranks.total(enough) == [self.ranks.size] if self.needs_all else enough

        views = (views.to(self.device, non_blocking=True) for views in filter(usable, batches))
        if learning_norms(self.model):
            with self._float32_mode():
                set_median_statistics(self.model, views, self._logits, self.ranks)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        model = out_of_compile(self.model)
        parts = {"model": model, "optimizer": self.optimizer, "scaler": self.scaler}
        return parts | ({"average": self.average} if self.average else {})


def _ends_in_a_pixel(model: nn.Module) -> bool:
    detector = detector_in(model)
    return detector.config.size <= 2 ** (len(detector.stages) - 1)
