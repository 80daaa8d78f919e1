"""The library as a guest in somebody's process: threads, forks, and settings that are not ours."""

import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from PIL import Image, PngImagePlugin
from torch import nn
from torch.overrides import TorchFunctionMode

import s2fnet
from examples.public_models import Release
from s2fnet.cli import options
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.loading.loader import Batches
from tests.agreement import assert_same_state
from tests.backends import REAL, on
from tests.s2fnet.pictures import lively_model, write_set


def settings():
    backends = torch.backends
    switches = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    return *(switch.fp32_precision for switch in switches), *limits, torch.get_num_threads()


def run_program(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, text=True, timeout=120)


@pytest.fixture
def images():
    return list(torch.randint(256, (9, 3, 30, 40), dtype=torch.uint8))


def test_importing_changes_nothing():
    program = """
import importlib, pkgutil, torch
from PIL import Image, PngImagePlugin

def state():
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    switches = torch.backends.cudnn.conv.fp32_precision, torch.get_num_threads()
    return limits, switches, torch.get_rng_state().tolist()

before = state()
import s2fnet
s2fnet.memory.keep_freed_memory, s2fnet.plots.save_figure
for module in pkgutil.walk_packages(s2fnet.__path__, "s2fnet."):
    importlib.import_module(module.name)
print(state() == before)
"""
    assert run_program(program) == "True\n"


@pytest.mark.parametrize("fused", [True, False])
def test_no_call_changes_a_setting_even_while_it_runs(tmp_path, fused):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(settings())
            return func(*args, **kwargs or {})

    data, public, seen = write_set(tmp_path / "data", 2, 2), Release(16), {settings()}
    drawn, small = torch.get_rng_state(), {"image_size": 16, "epochs": 1, "num_workers": 0}
    with Watching():
        s2fnet.train(tmp_path, train_root=data, precision="fp32", fused=fused, **small)
        model = s2fnet.load(tmp_path / "model_latest.safetensors", fused)
        model.predict(find_images(data))
        s2fnet.evaluate(model, data, scoring=s2fnet.Scoring(degrade="jpeg", num_workers=0))
        s2fnet.fuse(public)
    assert seen == {settings()}
    assert torch.equal(torch.get_rng_state(), drawn)


@on(REAL)
@pytest.mark.parametrize("fused", [True, False])
def test_four_threads_get_the_same_scores_from_a_model_in_training(images, device, fused):
    model = lively_model(32, fused=fused).to(device)
    expected, before = model.predict(images), copy.deepcopy(model.train())
    all_inside, modes = threading.Barrier(4, timeout=60), set()

    def meet(*_):
        all_inside.wait()
        modes.update(module.training for module in model.modules())

    model.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(model.predict, [images] * 8):
            assert torch.equal(scores, expected)
    assert modes == {True}
    assert_same_state(model, before)


def test_added_layers_run_as_in_eval_mode_too(images):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x) if self.training else x

    model = lively_model(16)
    expected = model.predict(images)
    model.stages[1].extend([Noisy(), torch.compile(nn.Dropout(), backend="eager")])
    model.compile(backend="eager")
    torch.testing.assert_close(model.train().predict(images), expected)


def test_a_forward_that_could_reach_the_training_mode_needs_eval_first(images):
    model = lively_model(16)
    expected, norm = model.predict(images), model.stages[0][1]
    norm.forward = lambda x, own=norm.forward: own(x)
    torch.testing.assert_close(model.predict(images), expected)
    with pytest.raises(ValueError, match=r"BatchNorm2d.*call model\.eval\(\) first"):
        model.train().predict(images)


def test_a_forked_pool_predicts_after_its_parent(tmp_path):
    program = """
import multiprocessing, sys, torch, s2fnet

def work(how):
    if how == "files":
        scoring = s2fnet.Scoring(batch_size=1)
        return [p.fake_probability for p in s2fnet.predict_files(model, folder, scoring=scoring)][0]
    used = model if how == "inherited" else s2fnet.load(weights, fused=how == "loaded")
    return used.predict(folder + "/0_real/00.png").item()

torch.set_num_threads(2)
weights, folder = sys.argv[1:]
model = s2fnet.load(weights)
scores = [work("inherited")]
with multiprocessing.get_context("fork").Pool(2) as pool:
    scores += pool.map_async(work, ["inherited", "loaded", "reference", "files"]).get(60)
print(torch.get_num_threads(), *scores)
"""
    s2fnet.save(lively_model(128), weights := tmp_path / "m.safetensors")
    threads, *scores = map(float, run_program(program, weights, write_set(tmp_path, 1, 1)).split())
    assert threads == 2
    assert scores == pytest.approx([scores[0]] * 5, abs=1e-5)


@pytest.fixture
def cards(monkeypatch):
    """Two pretended GPUs. `current` is the one that pinned memory would open a context on."""
    cards = SimpleNamespace(current=0, pinned_on=[])

    @contextmanager
    def make_current(device):
        before, cards.current = cards.current, device.index
        try:
            yield
        finally:
            cards.current = before

    def empty(*shape, pin_memory=False, unpinned=torch.empty, **options):
        cards.pinned_on += [cards.current] * pin_memory
        return unpinned(*shape, **options)

    monkeypatch.setattr(torch.cuda, "device", make_current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "empty", empty)
    return cards


def test_memory_is_pinned_for_the_job_s_card(cards, tmp_path):
    paths, second = find_images(write_set(tmp_path, 3, 3)), torch.device("cuda:1")
    batches = Batches(paths, range(6), 2, [])
    pinned, plain = list(batches.load(2, second)), list(batches.load(0))
    assert (cards.pinned_on, cards.current) == ([1, 1, 1], 0)
    assert torch.equal(*(torch.cat([batch.data for batch in each]) for each in (pinned, plain)))


def test_a_command_and_a_training_run_make_their_card_current(cards, tmp_path, monkeypatch):
    def stop(device):
        raise InterruptedError(cards.current)

    with options.process_on("cuda:1", "fp32"):
        assert (cards.current, torch.backends.cudnn.conv.fp32_precision) == (1, "ieee")
    monkeypatch.setattr("s2fnet.training.train.join_ranks", stop)
    with pytest.raises(InterruptedError, match="1"):
        s2fnet.train(tmp_path, device="cuda:1")
    assert cards.current == 0
