"""The whole model with the rest of PyTorch, against the reference model."""

import copy
import os
import subprocess
import sys
import zlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from s2f_kernels.cases import relative_error
from s2fnet import PatchCraft, S2FNet
from tests.agreement import (
    assert_gradients_close,
    assert_same_state,
    gradients_of,
    loss_of,
    random_views,
    step_like,
)
from tests.backends import REAL, on
from tests.kinks import Kinks

SIZE = 64


def pair_of(make):
    fused, reference = make(size=SIZE), make(size=SIZE, fused=False)
    reference.load_state_dict(fused.state_dict())
    return fused, reference


@pytest.fixture(params=[S2FNet, PatchCraft])
def pair(request):
    return pair_of(request.param)


@pytest.fixture
def views():
    return random_views(4, SIZE)


def assert_same_training(fused, reference):
    assert_gradients_close(gradients_of(fused), gradients_of(reference))
    assert_same_state(fused, reference, rtol=1e-4, atol=1e-5)


def test_inductor_with_one_graph(views):
    fused, reference = pair_of(S2FNet)
    compiled, pixels = torch.compile(fused, fullgraph=True), views / 255
    loss_of(logits := compiled(pixels)).backward()
    torch.testing.assert_close(logits, step_like(fused, reference, pixels), rtol=0, atol=1e-4)
    assert_same_training(fused, reference)
    for wrong in (pixels * 255, pixels - 0.5):
        with pytest.raises(RuntimeError, match="views must be pixels"):
            compiled(wrong)


def test_a_new_layout_of_the_fused_pass_gets_a_new_number(views):
    """Or a graph that torch cached under an earlier release would expect the old strides."""
    graph = make_fx(S2FNet(size=SIZE), tracing_mode="fake", _allow_non_fake_inputs=True)(
        views
    ).graph
    first, *_ = graph.find_nodes(
        op="call_function", target=torch.ops.s2f_kernels.fused_pass.default
    )
    layouts = [(tuple(out.shape), out.stride()) for out in first.meta["val"]]
    assert ((4, 32, 64, 64), (136192, 4256, 64, 1)) in layouts
    assert (first.args[-1], zlib.crc32(repr(layouts).encode())) == (1, 4076562657)


@pytest.mark.parametrize("training", [False, True])
def test_one_compiled_graph_serves_every_batch_size(pair, training):
    fused, reference = (model.train(training) for model in pair)
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=counter)
    with torch.inference_mode(not training):
        for batch in (5, 2, 3, 9):
            views = random_views(batch, SIZE)
            torch._dynamo.mark_dynamic(views, 0)
            torch.testing.assert_close(compiled(views), reference(views), rtol=0, atol=1e-4)
    assert counter.frame_count == 1


@on(REAL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_gradient_scaler(device, dtype, views):
    fused, reference = (model.to(device) for model in pair_of(S2FNet))
    views, start = views.to(device), copy.deepcopy(fused)
    optimiser = torch.optim.SGD(fused.parameters(), 1e-2)

    def step(scale):
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        optimiser.zero_grad()
        with torch.autocast(device, dtype):
            logits = fused(views)
        scaler.scale(loss_of(logits)).backward()
        scaler.step(optimiser)
        scaler.update()
        return logits, scaler.get_scale()

    if dtype == torch.float16:  # an overflow must reach the scaler, which then skips the step
        assert step(2.0**40)[1] == 2.0**39
        torch.testing.assert_close(list(fused.parameters()), list(start.parameters()))
    logits, scale = step(1024.0)
    expected = reference(views)
    loss_of(expected).backward()
    assert (logits.dtype, scale) == (dtype, 1024.0)
    torch.testing.assert_close(logits.float(), expected, rtol=0, atol=1e-2)
    got, wanted = (
        torch.cat([g.flatten() for g in gradients_of(m).values()]) for m in (fused, reference)
    )
    # Rounding flips ReLUs, so the yardstick is stock PyTorch under the same autocast.
    reference.zero_grad()
    with torch.autocast(device, dtype):
        stock_logits = reference(views)
    (loss_of(stock_logits) * 1024).backward()
    stock = torch.cat([g.flatten() for g in gradients_of(reference).values()]) / 1024
    assert relative_error(got, wanted) <= 1.5 * relative_error(stock, wanted)
    assert not torch.equal(fused.head.weight, start.head.weight)


def test_gradient_accumulation(pair, views):
    for half in views.split(2):
        loss_of(pair[0](half)).backward()
    step_like(*pair, *views.split(2))
    assert_same_training(*pair)


def test_two_forward_passes_before_one_backward(pair, views):
    fused, reference = pair
    (loss_of(fused.eval()(views[:2])) + loss_of(fused.train()(views[2:]))).backward()
    # torch's layers would go back through the statistics that the second pass leaves.
    statistics = copy.deepcopy(dict(reference.named_buffers()))
    with Kinks() as kinks:
        loss = loss_of(torch.func.functional_call(reference.eval(), statistics, views[:2]))
        loss = loss + loss_of(reference.train()(views[2:]))
    kinks.backward(loss, reference, gradients_of(fused))
    assert_same_training(fused, reference)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pair, views, reentrant):
    loss_of((plain := copy.deepcopy(pair[0]))(views / 255)).backward()
    for model in pair:
        pixels = (views / 255).requires_grad_(reentrant)
        loss_of(checkpoint(model, pixels, use_reentrant=reentrant)).backward()
    torch.testing.assert_close(gradients_of(pair[0]), gradients_of(plain), rtol=0, atol=0)
    assert_same_state(*pair, rtol=1e-4, atol=1e-5)


def test_deterministic_mode_repeats_bit_for_bit(pair, views):
    runs = [copy.deepcopy(pair[0]) for _ in range(2)]
    torch.use_deterministic_algorithms(True)
    try:
        for model in runs:
            loss_of(model(views)).backward()
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*(gradients_of(model) for model in runs), rtol=0, atol=0)
    assert_same_state(*runs)


@pytest.mark.parametrize("frozen", [False, True])
def test_saliency_reaches_the_image_s_pixels(pair, frozen):
    fused, reference = (model.eval().requires_grad_(not frozen) for model in pair)
    image, transform = torch.rand(3, 80, 100, requires_grad=True), fused.transform(25)
    (saliency,) = torch.autograd.grad(fused(transform(image)[None]).sum(), image)
    with Kinks() as kinks:
        score = reference(transform(image)[None]).sum()
    kinks.backward(score, reference, {"image": saliency}, image=image)
    assert image.grad.any()
    assert relative_error(saliency, image.grad) < 2e-2


def test_two_processes_under_torchrun(request, tmp_path):
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [sys.executable, "-m", *launch, "-m", "tests.s2fnet.two_ranks", tmp_path],
        cwd=request.config.rootpath,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pth") for rank in (0, 1))
    for ours, theirs in [
        ("ddp fused", "ddp reference"),
        ("synchronised ours", "whole batch ours"),
        ("synchronised public", "whole batch public"),
        ("uneven fused", "uneven whole batch"),
    ]:
        for results in (first, second):
            assert_gradients_close(results[ours]["gradients"], results[theirs]["gradients"])
            torch.testing.assert_close(
                results[ours]["state"], results[theirs]["state"], rtol=1e-4, atol=1e-5
            )
        torch.testing.assert_close(first[ours]["gradients"], second[ours]["gradients"])
