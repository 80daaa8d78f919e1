"""Against what the authors' own code computes from the same checkpoints and images."""

import csv
import hashlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from examples import public_models
from s2f_kernels.cases import relative_error
from s2f_kernels.nn import Smash
from s2fnet import fuse, load, read_image
from s2fnet.models.layouts import RELEASE
from tests.agreement import assert_gradients_close, gradients_of


@pytest.fixture(scope="module")
def rows(test_data):
    with (test_data / "golden/logits.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 68
    return [row | {"pixels": read_image(test_data / "images" / row["image"])} for row in rows]


def assert_logits(model, transform, rows, column):
    with torch.no_grad():
        logits = [model(transform(row["pixels"])[None]).item() for row in rows]
    assert logits == pytest.approx([float(row[column]) for row in rows], abs=1e-3)


def test_views(rows):
    for row in rows:
        views = Smash(seed=25)(row["pixels"]).contiguous().numpy()
        assert hashlib.sha256(views).hexdigest()[:16] == row["views_sha256"], row["image"]


@pytest.mark.parametrize("column", ["release_layout", "patchcraft"])
@pytest.mark.parametrize("fused", [True, False])
def test_logits(test_data, rows, column, fused):
    model = load(test_data / f"golden/{column}.pth", fused)
    assert_logits(model, model.transform(25), rows if fused else rows[::20], column)


@pytest.mark.parametrize(
    ("make", "column", "entry"),
    [
        (public_models.Release, "release_layout", "model"),
        (public_models.PatchCraft, "patchcraft", "netC"),
    ],
)
def test_logits_of_the_stand_ins_before_and_after_fuse(test_data, rows, make, column, entry):
    state = torch.load(test_data / f"golden/{column}.pth", "cpu", weights_only=True)[entry]
    model, transform = make().eval(), Smash(rich_descending=column == "patchcraft", seed=25)
    model.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
    assert_logits(lambda views: model(model.prepare(views)), transform, rows[::30], column)
    assert_logits(fuse(model), transform, rows[::10], column)


@pytest.mark.parametrize(
    ("fused", "dtype", "logit_tolerance", "gradient_tolerance"),
    [(True, torch.float32, 1e-3, 2e-2), (False, torch.float64, 1e-6, 1e-6)],
)
def test_training_step(test_data, fused, dtype, logit_tolerance, gradient_tolerance):
    with np.load(test_data / "golden/train_step.npz") as stored:
        golden = {key: torch.from_numpy(stored[key]) for key in stored}
    model = load(test_data / "golden/release_layout.pth", fused).to(dtype).train()
    logits = model(golden["views"])[:, 0]
    loss = F.binary_cross_entropy_with_logits(logits, golden["labels"].to(dtype))
    loss.backward()

    def section(prefix):
        return {k.removeprefix(prefix): v for k, v in golden.items() if k.startswith(prefix)}

    assert (logits - golden["logits"]).abs().max() <= logit_tolerance
    assert (loss - golden["loss"]).abs() <= logit_tolerance
    gradients = {RELEASE.their_key(key): value for key, value in gradients_of(model).items()}
    assert_gradients_close(gradients, section("grad/"), gradient_tolerance)
    buffers = {RELEASE.their_key(key): value for key, value in model.named_buffers()}
    assert len(section("after/")) == 24
    for key, value in section("after/").items():
        assert relative_error(buffers[key], value) <= 1e-5, key
