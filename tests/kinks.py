"""A reference's gradients, where rounding decides whether a ReLU is on.

Two right forward passes differ by rounding, so a value next to zero may pass one's ReLU and not the
other's. On small planes that moves a gradient by several percent. So the reference may take either
side for such a value, and for no other. The model under test runs once, and is never looked into.
"""

import math
from contextlib import ExitStack
from itertools import compress

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from s2fnet.models.eval_mode import buffers_kept

aten = torch.ops.aten

ROUNDING = 1e-4  # of a layer's typical value: as much as the models' outputs may differ


def gradient_errors(found, wanted, tolerance):
    """Each tensor's error, as a share of what is allowed."""
    allowed = _allowances(wanted, tolerance)
    return {name: float((found[name] - wanted[name]).norm()) / allowed[name] for name in wanted}


def _allowances(gradients, tolerance):
    def owner(name):
        return name.rpartition(".")[0].partition(".parametrizations")[0]

    def noise(name):
        """All that the gradient of a bias is, before a BatchNorm."""
        beside = (norms[key] for key in norms if key != name and owner(key) == owner(name))
        return 1e-3 * sum(beside) if "bias" in name else 0

    norms = {name: float(gradient.norm()) for name, gradient in gradients.items()}
    return {name: tolerance * norm + noise(name) + 1e-7 for name, norm in norms.items()}


class Kinks(TorchDispatchMode):
    """Run the reference's forward pass inside, and then call `backward` or `nearest`."""

    def __init__(self):
        super().__init__()
        self.inputs = {}  # of each ReLU, by the address of its output
        self.unsure = {}  # how far from its kink each value within rounding of one is
        self.flipped = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = args[0].clone() if func.overloadpacket in (aten.relu, aten.relu_) else None
        result = func(*args, **kwargs or {})
        if before is not None:
            self.inputs[result.data_ptr()] = before, result  # kept, so that the address stays its
        elif func is aten.threshold_backward.default and args[1].data_ptr() in self.inputs:
            self._flip(result, args[0], self.inputs[args[1].data_ptr()][0], 0, math.inf)
        elif func is aten.hardtanh_backward.default:
            self._flip(result, *args)
        return result

    def _flip(self, passed, grad, x, low, high):
        distance = torch.minimum((x - low).abs(), (x - high).abs()) / x.square().mean().sqrt()
        for index in map(tuple, ((distance <= ROUNDING) & (grad != 0)).nonzero().tolist()):
            unit = index, float(x[index])  # the same when a checkpoint computes x again
            self.unsure[unit] = float(distance[index])
            if unit in self.flipped:
                passed[index] = grad[index] - passed[index]

    def backward(self, loss, model, like, tolerance=2e-2, **inputs):
        """Sets the gradients of `model` and `inputs`, on the side of each kink that `like` took."""
        leaves = dict(model.named_parameters()) | inputs

        def gradients():
            for leaf in leaves.values():
                leaf.grad = None
            loss.backward(retain_graph=True)
            kept.enter_context(buffers_kept(model))  # from a checkpoint's further forward passes
            found = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
            return {name: grad for name, grad in found.items() if like.get(name) is not None}

        with ExitStack() as kept:
            self.nearest(gradients, like, tolerance)

    def nearest(self, gradients, like, tolerance):
        """The last result of `gradients()`, tensors by name, after the flips that `like` shows."""

        def after(flipped):
            self.flipped = flipped
            with self:
                return gradients()

        def change(others):
            """From the gradients without a flip, as one vector in units of what is allowed."""
            parts = [(others[k].to(start[k]) - start[k]).flatten() / allowed[k] for k in start]
            return torch.cat(parts).cpu().double()

        if not (start := after(set())):
            return start
        allowed = _allowances(start, tolerance)
        rest = gap = change(like)
        units, effects, flipped = [], [], set()
        # Flips add up, so least squares tells which were made. The nearest are the likeliest.
        for unit in sorted(self.unsure, key=self.unsure.get):
            if not rest.norm() > 0.5:
                break
            units.append(unit)
            effects.append(change(after({unit})))
            table = torch.stack(effects)
            made = (table @ table.T).pinverse() @ (table @ gap) > 0.5
            flipped, rest = set(compress(units, made)), gap - table[made].sum(0)
        return after(flipped) if units else start
