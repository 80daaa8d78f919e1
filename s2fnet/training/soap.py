"""SOAP (Vyas et al., arXiv 2409.11321): AdamW in the axes along which a layer's gradients vary.

The 90 residuals of a view are nearly copies of each other, and the traces of a generator lie in
their faint differences. Adam moves slowly along those; in these axes it moves along all alike.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from s2f_kernels._torch import foreach_mul_, foreach_sub_

_MOMENTUM, _MEMORY, _EPSILON = 0.95, 0.99, 1e-8
_STEPS_PER_TURN = 64  # new axes cost a QR decomposition per side, about a small model's step
_LONGEST_SIDE = 2048  # its axes take 32 MB; a larger layer gets plain AdamW


State = dict[str, Any]


class Soap(torch.optim.Optimizer):
    """Turns the axes of convolutions' weights, and decays only those. The rest gets Adam.

    A GPU would mostly wait for launches, so weights that are alike take their step as one bundle.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self._bundles: dict[tuple[int, ...], _Bundle] = {}

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self._bundles = {}  # they hold the state that was just replaced

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        earlier, self._bundles = self._bundles, {}
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if convs := [weight for weight in weights if weight.ndim == 4]:
                foreach_mul_(convs, 1 - group["lr"] * group["weight_decay"])
            for alike in self._by_kind(weights):
                key = tuple(map(id, alike))
                bundle = earlier.get(key) or _Bundle(alike, [self.state[w] for w in alike])
                self._bundles[key] = bundle
                bundle.step(group["lr"])

    def _by_kind(self, weights: list[Tensor]) -> Iterable[list[Tensor]]:
        kinds = defaultdict(list)
        for weight in weights:
            steps = self.state[weight].setdefault("steps", 0)
            shape = weight.shape if _turns(weight) else None
            kinds[shape, weight.dtype, weight.device, steps].append(weight)
        return kinds.values()


def _turns(weight: Tensor) -> bool:
    return weight.ndim == 4 and max(len(weight), weight.shape[1:].numel()) <= _LONGEST_SIDE


class _Bundle:
    """Convs of one shape as a stack of matrices, or any other weights end to end.

    Each weight's own state, which is what gets stored, becomes views of the bundle's.
    """

    def __init__(self, weights: list[Tensor], states: list[State]) -> None:
        self.weights, self.states, self.turns = weights, states, _turns(weights[0])
        for weight, state in zip(weights, states, strict=True):
            if not state["steps"]:
                state.update(_first_state(weight))
        self.mean, self.square = map(self._join, ("mean", "square"))
        if self.turns:
            self.covariances, self.axes = map(self._join_sides, ("covariances", "axes"))

    def _joined(self, parts: list[Tensor]) -> Tensor:
        """Always a copy."""
        if self.turns:
            return torch.stack(parts).flatten(2)
        return torch.cat([part.reshape(-1) for part in parts])

    def _join(self, name: str) -> Tensor:
        whole = self._joined(own := [state[name] for state in self.states])
        for state, part in zip(self.states, _parts(whole, own), strict=True):
            state[name] = part
        return whole

    def _join_sides(self, name: str) -> list[Tensor]:
        sides = [torch.stack([state[name][dim] for state in self.states]) for dim in (0, 1)]
        for index, state in enumerate(self.states):
            state[name] = [side[index] for side in sides]
        return sides

    def step(self, lr: float) -> None:
        for state in self.states:
            steps = state["steps"] = state["steps"] + 1
        gradient = self._joined([weight.grad for weight in self.weights])  # type: ignore[misc]
        if self.turns:
            for covariance, side in zip(self.covariances, (gradient, gradient.mT), strict=True):
                covariance.baddbmm_(side, side.mT, beta=_MEMORY, alpha=1 - _MEMORY)
            if steps % _STEPS_PER_TURN == 0 or steps.bit_count() == 1:  # more often at first
                self._turn_axes()
            rows, columns = self.axes
            direction = rows.bmm(self._adam(rows.mT.bmm(gradient).bmm(columns))).bmm(columns.mT)
        else:
            direction = self._adam(gradient)
        unbiased = (1 - _MEMORY**steps) ** 0.5 / (1 - _MOMENTUM**steps)
        foreach_sub_(self.weights, _parts(direction, self.weights), alpha=lr * unbiased)

    def _adam(self, gradient: Tensor) -> Tensor:
        """Overwrites the gradient."""
        self.mean.lerp_(gradient, 1 - _MOMENTUM)
        self.square.lerp_(gradient.square_(), 1 - _MEMORY)
        deviation = torch.sqrt(self.square, out=gradient).add_(_EPSILON)
        return torch.div(self.mean, deviation, out=gradient)

    def _turn_axes(self) -> None:
        """They are eigenvectors of the rows' and the columns' covariances, by power iteration."""
        for dim, (covariance, axes) in enumerate(zip(self.covariances, self.axes, strict=True)):
            stretched = covariance @ axes
            order = (stretched * axes).sum(1, True).argsort(descending=True, stable=True)
            new = torch.linalg.qr(stretched.gather(2, order.expand_as(axes))).Q
            change = axes.mT @ new
            axes.copy_(new)
            for moment, shares in ((self.mean, change), (self.square, change.square())):
                moment.copy_(moment @ shares if dim else shares.mT @ moment)


def _parts(whole: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = whole.view(-1).split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def _first_state(weight: Tensor) -> State:
    shape = weight.flatten(1).shape if _turns(weight) else weight.shape
    state: State = {name: weight.new_zeros(shape) for name in ("mean", "square")}
    if _turns(weight):
        state["covariances"] = [weight.new_zeros(side, side) for side in shape]
        state["axes"] = [weight.new_ones(side).diag() for side in shape]
    return state
