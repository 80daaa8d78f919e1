"""Adam for weights in any layout, and a moving average of the weights. SOAP has its own file."""

from typing import Any

import torch
from torch import Tensor

from s2f_kernels._torch import foreach_copy_, foreach_lerp_

_MOST_OF_THE_RUN = 0.1  # early on, the first weights would outweigh what has been learned


class Adam(torch.optim.Adam):
    """torch's fused kernel reads a weight, its gradient and its moments as flat memory, and on the
    CPU nothing checks that they lie alike.
    """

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
    axes = sorted(range(weight.ndim), key=weight.stride, reverse=True)
    return weight.permute(axes).is_contiguous()


class Average:
    """Over about the last `span` steps. The model holds one set of weights, and this the other.

    A state is stored and loaded while the model holds the average, so that `load` finds it there.
    """

    def __init__(self, parameters: list[Tensor], span: int) -> None:
        self.held, self.span = [parameter.detach() for parameter in parameters], span
        self.others: list[Tensor] = []
        self.steps, self.is_shown = 0, True

    def show(self, average: bool) -> None:
        """Puts the average into the model, or else the weights that training goes on from."""
        self.others = self.others or [weight.clone() for weight in self.held]
        if average != self.is_shown:
            before = [weight.clone() for weight in self.held]
            foreach_copy_(self.held, self.others)
            self.others, self.is_shown = before, average

    def update(self) -> None:
        self.steps += 1
        span = min(self.span, max(self.steps * _MOST_OF_THE_RUN, 1))
        foreach_lerp_(self.others, self.held, 1 / span)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "weights": self.others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.others = [weight.to(self.held[0].device) for weight in state["weights"]]
