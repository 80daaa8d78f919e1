"""`Smash` as a Dataset's transform, in DataLoader workers."""

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from s2f_kernels.nn import Smash

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def one_picture():
    pixels = torch.randint(0, 256, (70, 90, 3), dtype=torch.uint8)
    return pixels.permute(2, 0, 1), Image.fromarray(pixels.numpy())


def epochs(transform, images, start, count, persistent=False):
    # Without batching, collate_fn is applied to each item, in the worker.
    loader = DataLoader(
        images,
        batch_size=None,
        collate_fn=transform,
        num_workers=2,
        multiprocessing_context=start,
        persistent_workers=persistent,
        timeout=120,
    )
    return torch.stack([views for _ in range(count) for views in loader])


@pytest.mark.parametrize(
    ("start", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_patches_differ_in_each_worker_and_epoch(start, persistent):
    tensor, picture = one_picture()
    transform = Smash(patch=8)
    transform(tensor)  # the parent's threads are running when it forks
    views = epochs(transform, [tensor, tensor, picture, picture], start, 2, persistent)
    assert (views.shape, views.dtype) == ((8, 2, 3, 64, 64), torch.uint8)
    assert len(views.unique(dim=0)) == 8


def test_torch_s_seed_repeats_a_run():
    images, runs = list(one_picture()), []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(epochs(Smash(patch=8), images, "fork", 2))
    assert torch.equal(*runs)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_seeded_transform_gives_the_parent_s_views(start):
    images, transform = list(one_picture()), Smash(patch=8, seed=25)
    expected = transform(images[0])
    assert torch.equal(epochs(transform, images, start, 1), torch.stack([expected] * 2))
