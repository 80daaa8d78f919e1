"""On a GPU, a job first compares a few of its images with the reference operators."""

import copy

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import s2fnet
from s2f_kernels.ops import dispatch
from s2f_kernels.selftest import KernelMismatchError
from s2fnet.cli import app
from s2fnet.models import inference
from s2fnet.models.inference import verify_kernels
from tests.agreement import assert_same_state, random_views
from tests.backends import CUDA, on

SIZE = 16


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """The C++ kernels stand in for a card's, since the interpreter would take minutes."""
    monkeypatch.setattr(inference, "runs_gpu_kernels", lambda device: True)


@pytest.fixture
def spoil(monkeypatch):
    """Makes one launcher's first tensor 5% too large."""

    def apply(operator, launcher, pick):
        module = dispatch.kernels(f"s2f_kernels.ops.{operator}", torch.empty(0))
        correct = getattr(module, launcher)

        def wrong(*arguments):
            result = correct(*arguments)
            pick(result, arguments).mul_(1.05)
            return result

        monkeypatch.setattr(module, launcher, wrong)

    return apply


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (f"data/{label}/{i}.png" for label in ("0_real", "1_fake") for i in range(2)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.randint(256, (24, 24, 3), dtype=torch.uint8).numpy()).save(name)
    s2fnet.save(s2fnet.S2FNet(size=SIZE), "model.safetensors")
    return tmp_path


TRAIN = f"train --train-root data --output-dir run --epochs 1 --image-size {SIZE}"
COMMANDS = [
    "predict data --weights model.safetensors",
    "eval --data-root data --weights model.safetensors",
    TRAIN,
]


def invoke(command):
    return CliRunner().invoke(app, f"{command} --device cpu --num-workers 0".split())


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_kernel_stops_the_command_and_no_fused_avoids_it(folder, spoil, command):
    spoil("norm_conv", "forward", lambda result, _: result[0])
    result = invoke(command)
    assert result.exit_code == 1
    assert "the operator norm_conv is off" in result.output
    assert "--no-fused" in result.output
    assert invoke(f"{command} --no-fused {'--resume' * (command == TRAIN)}").exit_code == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("step", "fault"),
    [
        ("stem_backward", ("srm_conv", "grad_weight", lambda _, arguments: arguments[-1])),
        ("norm_conv_backward", ("norm_conv", "backward", lambda result, _: result[0][0])),
        ("gate_backward", ("gate", "backward", lambda _, arguments: arguments[-1])),
        ("batch_norm", ("batch_norm", "forward", lambda _, arguments: arguments[0].running_var)),
        ("activated_energy", ("spectral_energy", "forward", lambda _, arguments: arguments[-1])),
    ],
)
def test_each_wrong_operator_is_named(spoil, step, fault, precision):
    spoil(*fault)
    with pytest.raises(KernelMismatchError, match=f"operator {step} is off"):
        verify_kernels(s2fnet.S2FNet(size=64), random_views(2, 64), precision, training=True)


def odd_views(size):
    ramp = torch.arange(size).expand(2, 3, size, size)
    speck = torch.full_like(ramp, 200)
    speck[..., 9, 9] = 0
    kinds = {"black": ramp * 0, "grey": ramp * 0 + 124, "ramp": ramp, "speck": speck}
    return {name: views.byte().expand(2, -1, -1, -1, -1) for name, views in kinds.items()}


@on(["cpu", CUDA])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("kind", odd_views(64))
def test_plain_images_raise_no_false_alarm(device, precision, kind):
    model = s2fnet.S2FNet("release" if kind == "speck" else "paper", size=64, channels=8).to(device)
    for training in (True, False):
        verify_kernels(model, odd_views(64)[kind], precision, training)


@on(["emulated"])
@pytest.mark.parametrize(("precision", "kind"), [("bf16", "grey"), ("tf32", "ramp")])
def test_nor_do_they_with_the_gpus_rounding(device, precision, kind):
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # `device` restores it
    model = s2fnet.S2FNet(size=SIZE, channels=8)
    model.stages = model.stages[:1]
    verify_kernels(model, odd_views(SIZE)[kind], precision, training=True)


@on(["cpu", CUDA])
def test_it_leaves_the_model_and_the_random_state_alone(device):
    model, views = s2fnet.S2FNet(size=SIZE).to(device), random_views(4, SIZE)
    model.head = torch.nn.Sequential(torch.nn.Dropout(), model.head)
    before, generator = copy.deepcopy(model), torch.cuda if device == "cuda" else torch
    state = generator.get_rng_state()
    verify_kernels(model, views, "fp32", training=True)
    assert torch.equal(generator.get_rng_state(), state)
    assert_same_state(model, before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_run_ends_the_same_with_and_without_it(folder, monkeypatch):
    settings = {"train_root": "data", "val_root": "data", "epochs": 2, "image_size": SIZE}
    s2fnet.train("checked", num_workers=0, device="cpu", **settings)
    monkeypatch.setattr(inference, "runs_gpu_kernels", lambda device: False)
    s2fnet.train("plain", num_workers=0, device="cpu", **settings)
    assert_same_state(
        *(s2fnet.load(f"{run}/model_latest.safetensors") for run in ("checked", "plain"))
    )
