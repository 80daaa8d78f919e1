"""Where patches are cut from."""

import functools

import numpy as np
import torch
from torch import Tensor

from s2f_kernels._torch import assert_async
from s2f_kernels.checks import check_fits, check_positive


@functools.lru_cache(maxsize=8)
def _seeded_words(seed: int, count: int) -> np.ndarray:
    # Seeding takes longer than `smash`, and scoring restarts the same seed for every image.
    return np.random.RandomState(seed).randint(2**32, size=(count, 2), dtype=np.uint32)


def sample_origins(
    height: int, width: int, count: int = 192, patch: int = 32, seed: int | None = None
) -> Tensor:
    """int32 [count,2] on the CPU: the (top, left) of patches that may overlap.

    A seed gives the crops of the authors' code. Without one, torch's default generator draws.
    """
    check_positive(count=count, patch=patch)
    check_fits(height, width, patch)
    spans = (height - patch + 1, width - patch + 1)
    if seed is None:
        columns = [torch.randint(n, (count,), dtype=torch.int32, device="cpu") for n in spans]
        return torch.stack(columns, dim=1)
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be between 0 and 2**32 - 1, got {seed}")
    return torch.from_numpy((_seeded_words(seed, count) % np.array(spans)).astype(np.int32))


def check_inside(origins: Tensor, sizes: list[tuple[int, int]], patch: int) -> None:
    """Raises if a patch leaves its image; off the CPU, by a device-side assertion."""
    limits = torch.tensor(sizes, device=origins.device).view(-1, 1, 2) - patch
    outside = ((origins < 0) | (origins > limits)).any(dim=2)
    if not origins.is_cpu or torch.compiler.is_compiling():
        assert_async(~outside.any(), "origins must lie inside their image")
    elif outside.any():
        image, n = outside.nonzero()[0].tolist()
        raise ValueError(
            f"origins[{image}, {n}] is {tuple(origins[image, n].tolist())}; "
            f"it must lie between (0, 0) and {tuple(limits[image, 0].tolist())}"
        )
