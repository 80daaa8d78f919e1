"""SOAP in bundles, against its definition for one weight at a time."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bench.budget.optimiser import Counter, soap_launches
from s2fnet.training.soap import Soap


class Definition(torch.optim.Optimizer):
    """Its state is that of stored runs."""

    def __init__(self, parameters, lr, weight_decay):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is not None:
                weight *= 1 - group["lr"] * group["weight_decay"] * (weight.ndim == 4)
                weight -= group["lr"] * direction(weight.grad, self.state[weight])


def direction(gradient, state):
    turns = gradient.ndim == 4 and max(gradient.flatten(1).shape) <= 2048
    g = gradient.flatten(1) if turns else gradient
    if not state:
        state.update(steps=0, mean=torch.zeros_like(g), square=torch.zeros_like(g))
        if turns:
            state["covariances"] = [g.new_zeros(n, n) for n in g.shape]
            state["axes"] = [torch.eye(n, dtype=g.dtype) for n in g.shape]
    steps = state["steps"] = state["steps"] + 1
    if turns:
        for dim, side in enumerate((g, g.T)):
            covariance, old = (
                state["covariances"][dim].lerp_(side @ side.T, 0.01),
                state["axes"][dim],
            )
            if steps in (1, 2, 4, 8, 16, 32) or steps % 64 == 0:
                order = (old.T @ covariance @ old).diag().argsort(descending=True, stable=True)
                new = state["axes"][dim] = torch.linalg.qr(covariance @ old[:, order]).Q
                for name, shares in (("mean", old.T @ new), ("square", (old.T @ new) ** 2)):
                    state[name] = state[name] @ shares if dim else shares.T @ state[name]
        rows, columns = state["axes"]
        g = rows.T @ g @ columns
    mean, square = state["mean"].lerp_(g, 0.05), state["square"].lerp_(g**2, 0.01)
    step = mean / (square.sqrt() + 1e-8) * (1 - 0.99**steps) ** 0.5 / (1 - 0.95**steps)
    return (rows @ step @ columns.T).reshape(gradient.shape) if turns else step


# Until a covariance has full rank, rounding picks some axes. A square matrix gives it that at once.
SQUARE, WIDE = [(4, 1, 2, 2), (4, 4, 1, 1), (8, 2, 2, 2)], [(3, 2, 2, 2), (6, 2, 1, 1)]
OTHERS = [(), (5,), (2, 3), (2, 3, 3), (2, 513, 2, 2)]


def weights_of(shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [nn.Parameter(in_any_layout(torch.randn(shape, dtype=dtype))) for shape in shapes]


def in_any_layout(x):
    return x.to(memory_format=torch.channels_last) if x.ndim == 4 and torch.rand(()) < 0.5 else x


def advance(optimizer, steps, idle=0.0):
    """A weight has no gradient in the share `idle` of the steps."""
    weights = optimizer.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        for weight in weights:
            gradient = in_any_layout(torch.randn(weight.shape, dtype=weight.dtype))
            weight.grad = None if torch.rand(()) < idle else gradient
        optimizer.step()
    return weights


def resumed(optimizer):
    """From a file, into an optimiser that has a past of its own."""
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    weights = optimizer.param_groups[0]["params"]
    new = Soap(copy.deepcopy(weights), 1.0, 0.0)
    for own, weight in zip(advance(new, [99]), weights, strict=True):
        own.detach().copy_(weight)
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return new


def models(shapes):
    return st.lists(st.sampled_from(shapes), min_size=1, max_size=7)


@given(models(SQUARE + OTHERS), st.sampled_from([0.0, 0.3]))
def test_bundles_take_the_steps_of_the_definition(shapes, idle):
    found, expected = (
        advance(kind(weights_of(shapes), 0.01, 0.5), range(10), idle) for kind in (Soap, Definition)
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close([w.grad for w in found], [w.grad for w in expected], rtol=0, atol=0)


def test_a_stored_state_goes_on_as_it_would_have():
    stored = Definition(weights_of(2 * WIDE + SQUARE + OTHERS), 0.01, 0.5)
    advance(stored, range(60))
    loaded = resumed(stored)
    torch.testing.assert_close(advance(loaded, range(60, 130)), advance(stored, range(60, 130)))
    torch.testing.assert_close(loaded.state_dict(), stored.state_dict())


@given(models(SQUARE + WIDE + OTHERS), st.integers(0, 9), st.sampled_from([0.0, 0.3]))
def test_a_resumed_optimiser_repeats_every_bit(shapes, stop, idle):
    unbroken = Soap(weights_of(shapes, torch.float32), 0.01, 0.5)
    advance(unbroken, range(stop), idle)
    found = advance(resumed(unbroken), range(stop, 10), idle)
    torch.testing.assert_close(found, advance(unbroken, range(stop, 10), idle), rtol=0, atol=0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_step_keeps_to_its_budget_of_launches(memory_format):
    assert 0 < soap_launches(memory_format) <= 80


@pytest.mark.parametrize(
    ("partner", "launches"),
    [(torch.ones(2, 3), 1), (torch.ones(3, 2).T, 5), (torch.ones(2, 3, dtype=torch.half), 5)],
)
def test_a_foreach_on_mixed_tensors_counts_for_each(partner, launches):
    weights = [torch.ones(2, 3) for _ in range(5)]
    with Counter() as counter:
        torch._foreach_sub_(weights, [partner] * 5)
    assert counter.launches == launches
