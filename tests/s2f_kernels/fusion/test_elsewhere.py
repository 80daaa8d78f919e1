"""`fuse` under Lightning, across processes, and on the GPU's launchers."""

import copy
import ctypes
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch

from examples.public_models import HighPass
from s2f_kernels import reference
from s2f_kernels.fusion.rules import bank
from s2f_kernels.fusion.rules.synchronised import shared_batch_norm
from s2f_kernels.nn import Smash
from s2fnet import fuse
from tests.agreement import assert_same_state, loss_of, random_views
from tests.backends import CUDA, on
from tests.s2f_kernels.fusion.fusing import release, steps_of


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(release())

    def training_step(self, views):
        return loss_of(self.network(views))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-5)


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_a_whole_lightning_module(tmp_path):
    plain, views = Task(), torch.randn(2, 2, 3, 32, 32)
    fused = fuse(copy.deepcopy(plain))
    for task in (plain, fused):
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **options)
        steps = steps_of(trainer.fit, task, torch.utils.data.DataLoader(views, batch_size=2))
    assert steps.count("stem_backward") == 2
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_same_state(
        Task.load_from_checkpoint(tmp_path / "last.ckpt"), plain, rtol=1e-4, atol=1e-5
    )


def test_the_poor_view_of_a_grid_of_one_is_the_simplest_patch():
    image, origins = random_views(1, 80)[0, 0], reference.sample_origins(80, 80, 64, seed=1)
    top, left = origins[reference.texture_diversity(image[None], origins[None])[0].argmin()]
    patch = Smash(grid=1, count=64, seed=1)(image)[0]
    assert torch.equal(patch, image[:, top : top + 32, left : left + 32])


def test_the_stock_form_of_a_shared_batch_norm(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        leaves = [torch.randn(shape, requires_grad=True) for shape in ((3, 4, 5, 5), 4, 4)]
        grad, results = torch.randn(3, 4, 5, 5), []
        group = torch.distributed.group.WORLD.group_name
        for norm, rest in ((torch.nn.functional.batch_norm, ()), (shared_batch_norm, (group,))):
            running = torch.zeros(4), torch.ones(4)
            y = norm(leaves[0], *running, *leaves[1:], True, 0.1, 1e-5, *rest)
            results.append((y, running, torch.autograd.grad(y, leaves, grad)))
        torch.testing.assert_close(*results)
    finally:
        torch.distributed.destroy_process_group()


@on([CUDA, "emulated"])
def test_a_gpu_s_bank_is_read_again_only_after_a_change(device):
    model, x = fuse(HighPass().to(device)), torch.randn(1, 1, 8, 8, device=device)
    weight = model.hpf.weight
    changes = [
        (lambda: None, True),
        (lambda: weight.data.mul_(2), False),
        (lambda: weight.div_(2), True),
        (lambda: setattr(weight, "data", weight.data.mT), False),
        (lambda: setattr(weight, "data", reference.SRM_WEIGHT.to(device, copy=True)), True),
    ]
    for change, is_standard in changes:
        change()
        with mock.patch.object(bank, "_read", wraps=bank._read) as read:
            results = [model(x) for _ in range(3)]
            assert bank.holds_bank(weight) == is_standard
        assert read.call_count == 1
        torch.testing.assert_close(results[-1], torch.conv2d(x, weight, padding=2))


@on(["emulated"])
def test_a_write_through_an_address_taken_earlier_is_an_error(device):
    """As by a CUDA graph that is replayed."""
    model, x = fuse(HighPass()), torch.randn(1, 1, 8, 8)
    model(x)
    address = model.hpf.weight.data_ptr()
    model(x)
    ctypes.c_float.from_address(address).value = 3
    with mock.patch("s2f_kernels.fusion.rules.bank.assert_async") as on_the_device:
        model(x)
    holds, message = on_the_device.call_args.args
    assert not holds
    assert "the SRM bank changed" in message


def test_the_public_models_keep_the_launch_budgets():
    pytest.importorskip("triton")
    command = sys.executable, "-m", "bench.fuse_launches"
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    counts = json.loads(output)
    assert len(counts) == 4
    for name, (inference, training) in counts.items():
        assert 25 < inference <= 40, name
        assert 100 < training <= 160, name
