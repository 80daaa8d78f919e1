"""Comparing two models by one training step."""

import torch
import torch.nn.functional as F

from s2f_kernels.cases import relative_error
from tests.kinks import Kinks


def random_views(batch=2, size=32):
    return torch.randint(0, 256, (batch, 2, 3, size, size), dtype=torch.uint8)


def loss_of(logits):
    labels = (torch.arange(len(logits)) % 2).to(logits.device, torch.float32)
    return F.binary_cross_entropy_with_logits(logits[:, 0].float(), labels)


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def step_like(other, reference, *batches):
    """The reference's logits, with the gradients of all batches, for comparing with `other`'s."""
    with Kinks() as kinks:
        logits = [reference(views) for views in batches]
    kinks.backward(sum(map(loss_of, logits)), reference, gradients_of(other))
    return torch.cat(logits)


def assert_gradients_close(got, expected, tolerance=2e-2):
    """Per tensor and relative. In train mode a conv bias's is zero, so that one is absolute."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        weight = expected.get(name.removesuffix("bias") + "weight")
        of_conv = name.endswith("bias") and weight is not None and weight.ndim == 4
        zero = 1e-3 * weight.abs().max() if of_conv else 0
        if value.abs().max() < zero:
            assert got[name].abs().max() < zero, name
        else:
            assert relative_error(got[name], value) <= tolerance, name


def assert_same_state(model, other, **tolerances):
    torch.testing.assert_close(
        model.state_dict(), other.state_dict(), **{"rtol": 0, "atol": 0, **tolerances}
    )
