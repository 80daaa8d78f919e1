import multiprocessing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from s2f_kernels import nn, reference, sample_origins, smash, texture_diversity
from tests.backends import ALL, KERNELS, LOWER_LEVELS, on


def noise(*shape, levels=256):
    return torch.randint(levels, shape, dtype=torch.uint8)


LAYOUTS = {
    "planar": lambda c, h, w, levels: noise(c, h, w, levels=levels),
    "interleaved": lambda c, h, w, levels: noise(h, w, c, levels=levels).permute(2, 0, 1),
    "padded": lambda c, h, w, levels: noise(h, w, c + 1, levels=levels).permute(2, 0, 1)[:c],
    "transposed": lambda c, h, w, levels: noise(c, w, h, levels=levels).mT,
}


@pytest.mark.parametrize(
    ("size", "first"),
    [
        ((256, 256), [[92, 206], [3, 140], [32, 88]]),
        ((480, 640), [[176, 215], [422, 50], [376, 25]]),
    ],
)
def test_seeded_origins_are_the_releases(size, first):
    origins = sample_origins(*size, seed=25)
    assert (origins.dtype, origins.shape) == (torch.int32, (192, 2))
    assert origins[:3].tolist() == first
    origins.zero_()
    assert sample_origins(*size, seed=25)[:3].tolist() == first


def test_unseeded_origins_follow_torchs_generator_and_reach_every_position():
    torch.manual_seed(3)
    first, second = sample_origins(34, 35), sample_origins(34, 35)
    torch.manual_seed(3)
    assert torch.equal(sample_origins(34, 35), first)
    assert not torch.equal(first, second)
    assert len(first.unique(dim=0)) == 3 * 4


@on(ALL)
def test_score_by_hand(device):
    image = torch.tensor([[[[0, 255], [10, 1]]]], dtype=torch.uint8, device=device)
    scores = texture_diversity(image, torch.zeros(1, 1, 2, dtype=torch.int64), patch=2)
    assert scores.dtype == torch.int32
    assert scores.item() == (255 + 9) + (10 + 254) + 1 + 245


def check_bytes(device, layouts, channels, patch, grid, spare, levels, descending):
    images = [
        LAYOUTS[layout](channels, patch + 3 * i, patch + 9, levels)
        for i, layout in enumerate(layouts)
    ]
    origins = torch.stack(
        [sample_origins(*i.shape[1:], 2 * grid**2 + spare, patch) for i in images]
    )
    moved = [image.to(device) for image in images]
    scores = texture_diversity(moved, origins, patch)
    assert torch.equal(scores.cpu(), reference.texture_diversity(images, origins, patch))
    views = smash(moved, origins, patch, grid, descending)
    assert torch.equal(views.cpu(), reference.smash(images, origins, patch, grid, descending))


@on(["cpu", *LOWER_LEVELS, "stock"])
@settings(max_examples=60)
@given(
    layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=1, max_size=3),
    channels=st.sampled_from([3, 1, 2, 4]),
    patch=st.sampled_from([32, 1, 2, 7, 16, 17, 40]),
    grid=st.integers(1, 3),
    spare=st.integers(0, 9),
    levels=st.sampled_from([256, 2, 1]),
    descending=st.booleans(),
)
def test_uint8_is_exact(device, layouts, channels, patch, grid, spare, levels, descending):
    check_bytes(device, layouts, channels, patch, grid, spare, levels, descending)


@pytest.mark.parametrize("threads", [1, 2, 3, 6])
def test_threads_own_whole_images_and_share_the_rest(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_bytes("cpu", [*LAYOUTS, "planar"], 3, 4, 2, 1, 256, False)
    finally:
        torch.set_num_threads(before)


@on(KERNELS)
@pytest.mark.parametrize(
    ("patch", "spare", "descending"), [(32, 2, True), (35, 0, False), (2, 260, False)]
)
def test_mixed_sizes_and_layouts(device, patch, spare, descending):
    layouts = list(LAYOUTS) if spare < 256 else ["planar"]
    check_bytes(device, layouts, 3 if spare < 256 else 1, patch, 2, spare, 4, descending)


@on([*KERNELS, "stock"])
def test_ties_keep_sampling_order_and_nan_comes_last(device):
    image = torch.arange(8.0).repeat_interleave(2).expand(1, 1, 2, -1).clone()
    image[..., 0, 2] = -torch.nan
    origins = torch.tensor([[[0, 2 * i] for i in (5, 1, 7, 0, 2, 6, 3, 4)]])
    views = smash(image.to(device), origins, patch=2, grid=2)
    assert views[0, :, 0, 1::2, 1::2].flatten().tolist() == [5, 7, 0, 2, 6, 3, 4, 1]


@on([*KERNELS, "stock"])
def test_gradient_adds_up_where_patches_overlap(device):
    images = [torch.rand(1, 3, n, device=device, requires_grad=True) for n in (3, 4)]
    origins = torch.tensor([[[0, 0], [1, 1]], [[0, 2], [0, 2]]])
    smash(images, origins, patch=2, grid=1).sum().backward()
    assert images[0].grad.tolist() == [[[1, 1, 0], [1, 2, 1], [0, 1, 1]]]
    assert images[1].grad.tolist() == [[[0, 0, 2, 2], [0, 0, 2, 2], [0, 0, 0, 0]]]


@on([*KERNELS, "stock"])
@pytest.mark.parametrize("origin", [(-1, 0), (0, 9), (5, 0), (2**40, 0)])
def test_origin_outside_its_image(device, origin):
    origins = torch.tensor([[(0, 0), origin]])
    with pytest.raises(
        (ValueError, RuntimeError), match=r"origins\[0, 1\]|origins must lie inside"
    ):
        smash(noise(1, 3, 8, 12).to(device), origins, patch=4, grid=1)


def _smash_in_child(image):
    torch.set_num_threads(2)
    return nn.Smash(seed=1)(image).numpy()


def test_survives_a_fork_after_threads_have_run():
    image = noise(3, 64, 64)
    expected = nn.Smash(seed=1)(image)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(_smash_in_child(image)), daemon=True)
    child.start()
    assert (results.get(timeout=60) == expected.numpy()).all()
    child.join()
