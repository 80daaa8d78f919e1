"""Launches csrc/cpu/smash.cpp."""

import torch
from torch import Tensor

from s2f_kernels.native import library


def texture_diversity(batches: list[Tensor], origins: Tensor, patch: int, scores: Tensor) -> None:
    library().texture_diversity(batches, origins, patch, scores, torch.get_num_threads())


def smash(
    batches: list[Tensor], origins: Tensor, patch: int, descend: bool, views: Tensor, chosen: Tensor
) -> None:
    library().smash(batches, origins, patch, descend, views, chosen, torch.get_num_threads())
