"""torch's fused Adam, for weights in any layout.

Its kernel reads a weight, its gradient and its moments as flat memory, and on the CPU nothing
checks that they lie alike.
"""

from typing import Any

import torch
from torch import Tensor


class Adam(torch.optim.Adam):
    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        fused = all(map(_has_no_gaps, parameters))
        super().__init__(parameters, lr, weight_decay=weight_decay, fused=fused)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The stored run may have had another layout."""
        own = {"fused": self.defaults["fused"]}
        groups = [group | own for group in state_dict["param_groups"]]
        super().load_state_dict(state_dict | {"param_groups": groups})
        for weight, state in self.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = torch.empty_like(weight).copy_(state[name])


def _has_no_gaps(weight: Tensor) -> bool:
    return weight.permute(
        sorted(range(weight.ndim), key=weight.stride, reverse=True)
    ).is_contiguous()
