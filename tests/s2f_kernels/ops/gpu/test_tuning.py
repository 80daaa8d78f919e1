"""The choice among candidates, with stand-ins for the card, its kernels and its clock."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
import triton
from hypothesis import given
from hypothesis import strategies as st

from s2f_kernels import choices, spectral_energy
from s2f_kernels.cases import Size
from s2f_kernels.ops import tuning
from s2f_kernels.ops.norm_conv import tunings as conv_tunings
from s2f_kernels.ops.norm_conv.op import norm_conv, norm_conv_backward, norm_conv_pooled
from s2f_kernels.ops.spectral_energy.op import activated_energy, activated_energy_backward
from s2f_kernels.ops.srm_conv.op import stem, stem_backward
from s2f_kernels.ops.steps import step
from s2f_kernels.ops.tuning import Trial, Work
from tests.backends import CUDA, on
from tests.s2f_kernels.ops.operands import activated, every_step_checked, output_gradient

CPU = torch.device("cpu")
WORK = Work("double", torch.float32, "", (("width", 4),), ())


class Card:
    """A step that doubles, in ways that are named for their faults, and take the given times."""

    def __init__(self, **times):
        self.times, self.timed, self.ran = times, [], None

        @step(lambda x: 2 * x)
        def double(x):
            trial = Trial(list(self.times), lambda like: partial(double, like.image(x)))
            self.ran = tuning.chosen(WORK, x, lambda: trial)
            faults = {
                "broken": RuntimeError("illegal instruction"),
                "large": triton.OutOfResources(2, 1, "shared memory"),
                "hungry": torch.OutOfMemoryError(),
            }
            if self.ran in faults:
                raise faults[self.ran]
            return x * {"wrong": 2.001, "nan": torch.nan}.get(self.ran, 2)

        self.double = double

    def clock(self, call):
        self.timed.append(call().shape)
        return self.times[self.ran]

    def choice(self, batch=1):
        """As a new process would make it."""
        choices.in_use.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tuning, "clock", self.clock)
            x = torch.ones(batch, 1, 4, 4)
            assert torch.equal(self.double(x), 2 * x)
        return self.ran


@contextmanager
def stand_in(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choices, "in_use", {})
        patch.setattr(choices, "cache_folder", lambda: folder)
        patch.setattr(choices, "card_and_versions", lambda device: "a card")
        patch.setattr(tuning, "has_clock", lambda on: True)
        patch.setattr(tuning, "_CHECKED_PIXELS", 48)
        patch.setattr(tuning, "_TIMED_PIXELS", 256)
        choices._file_name.cache_clear()
        yield
        choices._file_name.cache_clear()


@pytest.fixture
def cache(tmp_path):
    (folder := tmp_path / "cache").mkdir()
    with stand_in(folder):
        yield folder


@given(st.lists(st.floats(0.01, 10), min_size=2, max_size=5))
def test_the_fastest_wins_unless_an_earlier_one_is_within_the_noise(cache, times):
    choices.forget(CPU)
    winner = int(Card(**{str(place): time for place, time in enumerate(times)}).choice())
    assert times[winner] <= 1.04 * min(times)
    assert all(time > 1.03 * min(times) for time in times[:winner])


def test_a_choice_is_kept_with_its_times_whatever_the_batch(cache):
    first, later = Card(a=2, b=1), Card(a=1, b=2)
    assert (first.choice(batch=3), later.choice(batch=40)) == ("b", "b")
    assert first.timed == [(16, 1, 4, 4)] * 2
    assert not later.timed
    (choice,) = choices.stored(CPU).values()
    assert choice.lines() == ["1.000 ms  b  (chosen)", "2.000 ms  a"]


def test_another_card_or_version_chooses_for_itself(cache, monkeypatch):
    Card(a=2, b=1).choice()
    monkeypatch.setattr(choices, "card_and_versions", lambda device: "another")
    choices._file_name.cache_clear()
    assert Card(a=1, b=2).choice() == "a"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("wrong", "off from the reference"), ("nan", "by inf"), ("broken", "illegal instruction")],
)
def test_a_faulty_candidate_cannot_win_and_is_named(cache, fault, cause):
    with pytest.warns(UserWarning, match=rf"double, float32, width 4: \[{fault}\] .*{cause}"):
        assert Card(**{fault: 0.1, "slow": 9}).choice() == "slow"
    assert choices.stored(CPU)[str(WORK)].lines()[-1].startswith(f"FAILED    {fault}: ")


def test_one_that_is_too_large_for_the_card_is_no_fault(cache):
    assert Card(large=0.1, slow=9).choice() == "slow"
    assert not choices.stored(CPU)[str(WORK)].failures


def test_where_none_works_nothing_runs(cache):
    with pytest.raises(RuntimeError, match=r"no kernel works .*\[wrong\].*\[broken\]"):
        Card(wrong=1, broken=1).choice()
    assert not choices.stored(CPU)


def test_a_full_card_takes_the_first_and_chooses_another_time(cache):
    assert Card(a=2, hungry=1).choice() == "a"
    assert not choices.stored(CPU)


@pytest.mark.parametrize(
    "state",
    [
        ["torch.are_deterministic_algorithms_enabled"],
        ["torch.compiler.is_compiling"],
        ["torch.cuda.is_initialized", "torch.cuda.is_current_stream_capturing"],
    ],
    ids=lambda names: names[-1],
)
def test_where_nothing_may_be_timed_it_is_the_stored_choice_or_the_first(cache, state):
    def choice():
        with pytest.MonkeyPatch.context() as patch:
            for name in state:
                patch.setattr(name, lambda: True)
            return card.choice()

    card = Card(a=2, b=1)
    assert (choice(), card.timed, choices.stored(CPU)) == ("a", [], {})
    assert (card.choice(), choice()) == ("b", "b")


def test_it_says_once_that_it_is_timing_and_draws_no_random_number(cache, capsys):
    tuning._announce.cache_clear()
    state = torch.get_rng_state()
    for _ in range(2):
        choices.forget(CPU)
        Card(a=2, b=1).choice()
    assert capsys.readouterr().err.count("timing kernels") == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("damage", [b"", b'{"double', b"[1]", b'{"x": {"y": 1}}', b"\xff\xfe\x00"])
def test_a_damaged_file_is_made_again(cache, damage):
    Card(a=2, b=1).choice()
    (path,) = cache.glob("*.json")
    path.write_bytes(damage)
    assert (Card(a=1, b=2).choice(), Card(a=2, b=1).choice()) == ("a", "a")


def test_a_job_keeps_its_choices_where_the_cache_is_lost(cache, tmp_path):
    Card(a=2, b=1).choice()
    with choices.kept_in(tmp_path):
        assert Card(a=2, b=1).choice() == "b"
    choices.forget(CPU)
    assert Card(a=1, b=2).choice() == "a"
    with choices.kept_in(tmp_path):
        assert Card(a=1, b=2).choice() == "b"


def test_ranks_with_caches_of_their_own_agree(cache):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert Card(a=2, b=1).choice() == "b"
        choices.forget(CPU)
        assert Card(a=1, b=2).choice() == "b"
    finally:
        dist.destroy_process_group()


def test_processes_agree_and_one_that_is_killed_while_it_times_blocks_none(cache):
    def process(card):
        if (pid := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                os._exit(ord(card.choice()))
            finally:
                os._exit(1)
        return pid

    def outcome(pid):
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    doomed = Card(a=1, b=2)
    doomed.clock = lambda call: os.kill(os.getpid(), signal.SIGKILL)
    assert outcome(process(doomed)) == -signal.SIGKILL
    others = [process(Card(a=1 + n % 2, b=2 - n % 2)) for n in range(4)]
    assert {chr(outcome(pid)) for pid in others} == {choices.stored(CPU)[str(WORK)].winner}


def test_a_home_that_cannot_be_written_gets_a_cache_that_can(tmp_path):
    """Permissions do not hold root back, so the home is a file."""
    (home := tmp_path / "home").touch()
    program = """
import os, triton
import s2f_kernels.ops.tiles
print(triton.runtime.cache.get_cache_manager("ab").put(b"", "kernel"), os.environ["CUPY_CACHE_DIR"])
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON", "CUPY"))}
    environment |= {"HOME": str(home), "TMPDIR": str(tmp_path)}
    paths = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert all(path.startswith(str(tmp_path / "s2f_kernels-")) for path in paths.split())
    assert list(tmp_path.iterdir()) == [home]


def test_a_read_only_cache_is_still_read(tmp_path, monkeypatch):
    (tmp_path / "s2f-choices-0.json").write_text("{}")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(choices, "_is_writable", lambda folder: False)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path)
        folder = choices.cache_folder.__wrapped__()
    assert folder != tmp_path
    assert (folder / "s2f-choices-0.json").read_text() == "{}"


@on(["emulated", CUDA])
def test_every_step_is_checked_and_timed_with_its_librarys_route(device, cache, monkeypatch):
    """The clock makes each list's last candidate the fastest."""
    ticks = iter(range(1000, 0, -1))
    monkeypatch.setattr(tuning, "clock", lambda call: 1.1 ** next(ticks))
    monkeypatch.setattr(tuning, "is_forbidden_to_time", lambda: False)
    size, dtype = Size(1, 4, 16, 16), torch.bfloat16
    source, weight = activated(size, dtype, device), torch.randn(4, 4, 3, 3, device=device)
    source.affine[:, 1].abs_()
    gradient, bins = output_gradient(size, dtype, device), torch.rand(2, 16, 16, device=device)
    pixels = torch.randint(256, (1, 3, 16, 16), device=device).byte(), (9.0,) * 3, (50.0,) * 3
    taps = torch.randn(4, 90, 3, 3, device=device)
    with every_step_checked() as comparisons:
        norm_conv([source], weight, dtype, True)
        norm_conv_pooled([source], weight, dtype, source[1:])
        norm_conv_backward([source], weight, gradient, True, True)
        stem(*pixels, taps, None, dtype, True)
        stem_backward(*pixels, taps, gradient, False, True)
        energy = activated_energy(source, bins)
        activated_energy_backward(source, bins, energy, source.x.clone(), True)
    found = choices.stored(source.x.device)
    assert len(comparisons) == len(found) == 7
    assert not any(choice.failures for choice in found.values())
    winners = [choice.winner for choice in found.values()]
    assert (winners[:3], winners[5:]) == ([conv_tunings.CUDNN] * 3, ["cuFFT"] * 2)


@on(["emulated", CUDA])
def test_the_choice_is_made_inside_an_operator_and_unseen(device, cache, monkeypatch):
    monkeypatch.setattr(tuning, "clock", lambda call: 1.0)
    monkeypatch.setattr(tuning, "is_forbidden_to_time", lambda: False)
    x, mask = (torch.randn(shape, device=device) for shape in ((1, 2, 16, 16), (1, 16, 16)))

    def saved():
        found = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: found.append(t) or t, lambda t: t):
            spectral_energy(x.requires_grad_(), mask).sum().backward()
        return len(found)

    assert saved() == saved()
    assert [len(choice.milliseconds) > 1 for choice in choices.stored(x.device).values()] == [
        True
    ] * 2
    assert not any(choice.failures for choice in choices.stored(x.device).values())


@on([CUDA])
@pytest.mark.streams
def test_a_first_call_may_be_captured(device, cache, monkeypatch):
    torch.use_deterministic_algorithms(False)  # `device` restores it
    monkeypatch.setattr(tuning, "clock", None)
    source, weight = activated(Size(2, 4, 8, 8), device=device), torch.randn(4, 4, 3, 3).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, _ = norm_conv([source], weight, torch.float32, False)
    graph.replay()
    assert torch.equal(y, norm_conv([source], weight, torch.float32, False)[0])
