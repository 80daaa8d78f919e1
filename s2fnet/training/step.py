"""One step of the paper's training: Adam on binary cross-entropy."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s2fnet.data.batch import Transform
from s2fnet.data.degrade import augment
from s2fnet.data.folders import Paths
from s2fnet.data.loader import Batches
from s2fnet.models.detector import Detector
from s2fnet.models.first_batch import check_first_batch
from s2fnet.runtime.precision import autocast, float32_mode
from s2fnet.runtime.ranks import ALONE, Ranks
from s2fnet.training.recipe import Recipe


class Trainer:
    """A model, on its device, with its optimiser."""

    def __init__(self, model: Detector, recipe: Recipe, ranks: Ranks = ALONE) -> None:
        self.model, self.recipe, self.ranks = model.train(), recipe, ranks
        self.parameters: list[Tensor] = list(model.parameters())
        self.device = self.parameters[0].device
        self.optimizer = torch.optim.Adam(
            self.parameters, recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )
        self.scaler = torch.GradScaler(self.device.type, enabled=recipe.precision == "fp16")
        self._checked = False

    def batches(self, paths: Paths, epoch: int) -> Batches:
        """This process's share of an epoch. It depends on the seed and the epoch alone."""
        recipe, ranks = self.recipe, self.ranks
        order = np.random.RandomState([recipe.seed, epoch]).permutation(len(paths))
        transforms: list[Transform] = [augment] if recipe.augment else []
        transforms.append(self.model.transform())
        seed = recipe.seed, epoch, ranks.rank
        return Batches(paths, order, recipe.batch_size, transforms, seed, ranks.share)

    def step(self, views: Tensor, labels: np.ndarray, total: int) -> Tensor:
        """Learns from this process's part, perhaps empty, of `total` images.

        Returns their mean loss, on the device, without waiting for it.
        """
        self.optimizer.zero_grad()
        if len(labels):
            if not self._checked:
                check_first_batch(self.model, views, self.recipe.precision, training=True)
                self._checked = True
            loss = self._backward(views.to(self.device, non_blocking=True), labels, total)
        else:
            loss = torch.zeros((), device=self.device)
            self.scaler.scale(loss)  # it sets itself up on its first call
        loss = self.ranks.sum_gradients(self.parameters, loss)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def _backward(self, views: Tensor, labels: np.ndarray, total: int) -> Tensor:
        """An image's cross-entropy is softplus(∓logit), in far fewer launches than torch's loss."""
        terms = np.array([np.where(labels, -1, 1), np.full(len(labels), 1 / total)], np.float32)
        signs, shares = torch.from_numpy(terms).to(self.device, non_blocking=True)
        precision = self.recipe.precision
        fused = precision == "fp32" and self.model.runs_fused(self.device)  # no other mode asks
        with float32_mode(precision, self.device, fused):
            with autocast(precision, self.device):
                logits = self.model(views)
            losses = F.softplus(logits.squeeze(1) * signs)
            losses.backward(self.scaler.scale(shares))
        return losses.detach().dot(shares)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scaler")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in state.items():
            getattr(self, name).load_state_dict(part)
