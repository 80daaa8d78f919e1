"""The models' outputs on generated weights and pixels, which need no golden file.

The numbers come from the first release's reference model in float64, which matches the authors' own
code on the golden files.
"""

import zlib
from functools import partial

import numpy as np
import pytest
import torch

from s2fnet import PatchCraft, S2FNet
from tests.agreement import loss_of
from tests.backends import REAL, on

# Logits in eval mode, logits in train mode, and the norm of the first stem's weight gradient.
PINNED = {
    "paper": (partial(S2FNet, "paper"), [0.305956, 0.154435, 0.764952, -0.445196, 1.692189]),
    "release": (partial(S2FNet, "release"), [0.305545, 0.209492, 0.620235, -0.278566, 1.737225]),
    "patchcraft": (PatchCraft, [0.218116, 0.15058, 0.780916, -0.310027, 1.950591]),
}


def with_generated_weights(model):
    """NumPy promises that RandomState's streams never change, and torch does not."""
    for key, value in model.state_dict().items():
        draws = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, value.shape)
        if key.endswith("mask"):
            draws = value.numpy() + draws  # so that the initial masks count too
        elif key in ("high.weight", "low.weight") and value.ndim == 2:
            draws *= 2e-3  # out of saturation
        elif value.ndim > 1:
            draws *= (6 / value[0].numel()) ** 0.5
        else:
            draws = draws / 4 + key.endswith(("weight", "running_var"))
        if value.is_floating_point():
            value.copy_(torch.from_numpy(draws))
    return model


def generated_images():
    """Noise that grows from left to right, in one image much more than in the other."""
    noise = np.random.RandomState(0).uniform(-1, 1, (2, 3, 90, 120)) * np.linspace(0, 1, 120)
    return torch.from_numpy(128 + noise * np.reshape([120, 30], (2, 1, 1, 1))).byte()


def outputs_of(model, device):
    views = torch.stack([*map(model.transform(25), generated_images())]).to(device)
    scored, trained = model.eval()(views), model.train()(views)
    loss_of(trained).backward()
    gradient = next(model.parameters()).grad.norm()
    return [*scored.flatten().tolist(), *trained.flatten().tolist(), gradient.item()]


@on(REAL)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", PINNED)
def test_outputs(name, fused, device):
    make, (*logits, gradient) = PINNED[name]
    model = with_generated_weights(make(size=64, fused=fused)).to(device)
    scores = model.predict(generated_images())
    *found, found_gradient = outputs_of(model, device)
    assert scores.tolist() == pytest.approx(torch.tensor(logits[:2]).sigmoid().tolist(), abs=1e-4)
    assert found == pytest.approx(logits, abs=1e-4)
    assert found_gradient == pytest.approx(gradient, rel=2e-2)
