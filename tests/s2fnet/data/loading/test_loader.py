import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from s2f_kernels.nn import Smash
from s2f_kernels.pixels import from_pillow
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.datasets.paths import Paths
from s2fnet.data.images import degrade
from s2fnet.data.images.augmentation import augment
from s2fnet.data.loading.loader import Batches
from tests.s2fnet.pictures import noise, write_image, write_set


def test_random_views_depend_on_the_seed_and_on_no_worker(tmp_path):
    paths, before = find_images(write_set(tmp_path)), torch.get_rng_state()

    def views(seed, workers, start=0):
        batches = Batches(paths, np.arange(8), 3, [augment, Smash(4, 2, 12)], (seed,))
        return torch.cat([batch.data for batch in batches.load(workers, numbers=range(start, 3))])

    assert torch.equal(views(1, 0), views(1, 2))
    assert torch.equal(views(1, 0)[3:], views(1, 1, start=1))
    assert not torch.equal(views(1, 0), views(2, 0))
    assert torch.equal(torch.get_rng_state(), before)


@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 4))
def test_the_processes_shares_hold_each_image_once(tmp_path, count, size, ranks):
    paths = Paths([str(write_image(tmp_path / "a.bmp"))] * count)
    shares = [
        Batches(paths, np.arange(count), size, [], share=slice(r, None, ranks))
        for r in range(ranks)
    ]
    assert len({len(share) for share in shares}) == 1
    assert sorted(i for s in shares for batch in s.load(0) for i in batch.indices) == [
        *range(count)
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_check_stays_with_its_image_when_a_neighbour_is_refused(tmp_path, workers):
    heights = [40, 4, 20, 4, 4, 30]  # a patch has 8 rows
    paths = Paths(str(write_image(tmp_path / f"{h}.png", size=(h, 48))) for h in heights)
    steps = {"degrade": lambda pixels: pixels[:, 1:], "check": lambda pixels: str(pixels.shape[1])}
    batches = Batches(paths, range(6), 3, [Smash(8, 2, 8)], **steps).load(workers)
    found = [(batch.indices, batch.failed_checks) for batch in batches]
    assert found == [([0, 2], ["39", "19"]), ([5], ["29"])]


def test_degradations_are_the_benchmarks():
    image = Image.fromarray(pixels := noise(height=41, width=51))

    def saved(file_format, quality):
        image.save(file := io.BytesIO(), file_format, quality=quality)
        return Image.open(file)

    expected = {
        "jpeg": saved("JPEG", 95),
        "jpeg:75": saved("JPEG", 75),
        "webp": saved("WEBP", 95),
        "WebP:50": saved("WEBP", 50),
        "blur:2.5": np.dstack([gaussian_filter(pixels[..., c], 2.5) for c in range(3)]),
        "downsample:.75": image.resize((38, 30), Image.Resampling.BILINEAR),
        "downsample:1, webp:50,downsample": saved("WEBP", 50).resize((25, 20), Image.BILINEAR),
        "blur": np.dstack([gaussian_filter(pixels[..., c], 1) for c in range(3)]),
        "downsample": image.resize((25, 20), Image.Resampling.BILINEAR),
    }
    for name, result in expected.items():
        found = degrade.degraded(name, from_pillow(image)).permute(1, 2, 0)
        np.testing.assert_array_equal(found, result)


@pytest.mark.parametrize(
    "text", ["jpeg:", "jpeg:0", "jpeg:0.75", "webp:101", "blur:nan", "blur:-1", "downsample:2"]
)
def test_a_strength_out_of_range_is_refused(text):
    with pytest.raises(ValueError, match=f"degrade must be {text.partition(':')[0]} with"):
        degrade.degraded(text, from_pillow(Image.fromarray(noise())))


def test_augmentation_is_the_papers(monkeypatch):
    sigmas, qualities = [], []
    monkeypatch.setattr(degrade, "blur", lambda _, sigma: sigmas.append(sigma))
    monkeypatch.setattr(degrade, "jpeg", lambda _, quality: qualities.append(quality))
    for _ in range(5000):
        augment(None)
    assert [len(sigmas), len(qualities)] == pytest.approx([500, 500], rel=0.15)
    assert [min(sigmas), max(sigmas)] == pytest.approx([0, 1], abs=0.02)
    assert set(qualities) == set(range(70, 101))
