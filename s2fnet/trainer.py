"""One step of the paper's training: Adam on binary cross-entropy."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s2fnet.degrade import augment
from s2fnet.devices import autocast, float32_mode
from s2fnet.folders import Paths
from s2fnet.loader import Batches, Transform
from s2fnet.model import Detector
from s2fnet.ranks import ALONE, Ranks
from s2fnet.settings import Recipe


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
        loss = torch.zeros((), device=self.device)
        if len(labels):
            targets = torch.from_numpy(labels).float().to(self.device, non_blocking=True)
            with float32_mode(self.recipe.precision):
                with autocast(self.recipe.precision, self.device):
                    logits = self.model(views.to(self.device, non_blocking=True))[:, 0].float()
                loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / total
                self.scaler.scale(loss).backward()
        else:
            self.scaler.scale(loss)  # it sets itself up on its first call
        loss = self.ranks.sum_gradients(self.parameters, loss.detach())
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scaler")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in state.items():
            getattr(self, name).load_state_dict(part)
