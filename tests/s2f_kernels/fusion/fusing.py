"""Running a model and its fused twin side by side."""

import copy
from contextlib import nullcontext

import torch
from torch.utils._pytree import tree_leaves

from examples.public_models import Release
from s2f_kernels.ops.steps import observed
from s2fnet import fuse
from tests.agreement import assert_same_state
from tests.kinks import Kinks, gradient_errors


def lively(model, size):
    """With gates out of saturation and uneven masks and statistics, so that every part shows."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("_mask"):
                tensor.normal_()
            elif name.endswith("_weights"):
                tensor.normal_(0, 3 / size**2)
            elif name.endswith("running_var"):
                tensor.uniform_(0.1, 0.5)
    return model


def release(size=32, groups=8):
    return lively(Release(size, groups), size)


def with_twin(plain):
    return plain, fuse(copy.deepcopy(plain))


def steps_of(model, *args):
    steps = []
    with observed(lambda name, kernel, _, arguments: (steps.append(name), kernel(*arguments))[1]):
        model(*args)
    return steps


def outcome(model, x, seed, like=None, tolerance=2e-2):
    """The outputs of one step, the gradients, and the next random number.

    The reference takes the gradients that it will be compared with, as `like`.
    """
    torch.manual_seed(seed)
    model.zero_grad()
    x = x.detach().clone().requires_grad_(x.requires_grad)
    with Kinks() if like else nullcontext() as kinks:
        outputs = tree_leaves(model(x))
    loss = sum((y * torch.rand(y.shape).to(y.device)).mean() for y in outputs)
    if loss.requires_grad and like:
        kinks.backward(loss, model, like, tolerance, input=x)
    elif loss.requires_grad:
        loss.backward()
    gradients = {name: p.grad for name, p in (*model.named_parameters(), ("input", x))}
    return outputs, {name: g for name, g in gradients.items() if g is not None}, torch.rand(1)


def assert_same_calls(plain, fused, x, calls=2, seed=0, tolerance=2e-2):
    """More than one call, since later ones may be cut into other runs."""
    for call in range(calls):
        got, found, draw = outcome(fused, x, seed + call)
        expected, wanted, drawn = outcome(plain, x, seed + call, found, tolerance)
        assert draw == drawn
        for ours, theirs in zip(got, expected, strict=True):
            assert (ours.shape, ours.dtype, ours.requires_grad) == (
                theirs.shape,
                theirs.dtype,
                theirs.requires_grad,
            )
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-5
        assert found.keys() == wanted.keys()
        for name, error in gradient_errors(found, wanted, tolerance).items():
            assert error <= 1, f"the gradient of {name}"
        assert_same_state(fused, plain, rtol=1e-4, atol=1e-5)
