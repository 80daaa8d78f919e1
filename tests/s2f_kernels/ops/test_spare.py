"""The memory that the CPU's fused pass keeps between calls."""

import mmap
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from s2f_kernels import release_memory
from s2f_kernels.ops import spare
from s2fnet import S2FNet

MEGABYTE = 2**20


def block(megabytes):
    return spare.empty(torch.empty(0), (megabytes, MEGABYTE), (MEGABYTE, 1), torch.uint8)


def unused_megabytes():
    return sum(kept.nbytes for kept in spare._unused.values()) / MEGABYTE


@pytest.fixture(autouse=True)
def nothing_kept():
    release_memory()


@given(st.lists(st.integers(-3, 5), max_size=30))
def test_memory_in_use_is_never_handed_out_and_the_rest_is_bounded(actions):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spare, "MOST_BYTES", 4 * MEGABYTE)
        held = []
        for number, action in enumerate(actions):
            if action > 0:  # a view outlives its tensor
                held.append((number, block(action).fill_(number)[-1, :9].detach()))
            elif held:
                del held[action % len(held)]
            assert unused_megabytes() <= 4
            assert all((view == number).all() for number, view in held)
        held.clear()


def test_a_block_is_used_again_until_it_is_released():
    address = block(3).data_ptr()
    assert unused_megabytes() == 3
    assert block(3).data_ptr() == address
    release_memory()
    assert unused_megabytes() == 0


def test_two_graphs_alive_at_once_keep_their_own_tensors():
    torch.manual_seed(0)
    model, views = S2FNet(size=64), torch.randint(256, (2, 3, 2, 3, 64, 64), dtype=torch.uint8)
    with torch.inference_mode():  # blocks from here must serve training too
        model(views[0])

    def gradients(loss):
        return torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)

    apart = [gradients(model(batch).sum()) for batch in views]
    assert unused_megabytes() > 0
    losses = [model(batch).sum() for batch in views]
    torch.testing.assert_close([*map(gradients, losses * 2)], apart * 2, rtol=0, atol=0)


def test_released_blocks_of_varying_sizes_leave_the_process():
    def resident_megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / MEGABYTE

    torch.empty(31 * MEGABYTE, dtype=torch.uint8)  # once freed, glibc puts smaller ones on its heap
    before = resident_megabytes()
    # What is allocated after a block keeps the heap from shrinking by itself.
    pairs = [(block(size).fill_(1), torch.empty(MEGABYTE // 4)) for size in range(10, 20)]
    pairs = [neighbour for _, neighbour in pairs]
    assert unused_megabytes() == 145
    release_memory()
    assert resident_megabytes() < before + 40
