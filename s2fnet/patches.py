"""The release's three patch flags, as a model's patch settings."""

from s2fnet.model import Detector, Patches, S2FNet
from s2fnet.settings import require

_MAX_COUNT = 2**20


def set_patches(
    model: Detector,
    image_size: int | None = None,
    patch_power: int | None = None,
    region_quantile: float | None = None,
) -> None:
    """Changes how the model's views are made. What is None stays as the model has it."""
    size = model.size if image_size is None else image_size
    if isinstance(model, S2FNet) and model.lfa != "none":
        require(size == model.size, "image_size", f"{model.size}, the size of the masks", size)
    require(size > 0, "image_size", "positive", size)
    grid = model.patches.grid
    if patch_power is not None:
        most = size.bit_length() - 1
        require(0 <= patch_power <= most, "patch_power", f"between 0 and {most}", patch_power)
        grid = 2**patch_power
    require(size % grid == 0, "image_size", f"a multiple of the grid, {grid}", size)
    if region_quantile is None:
        region_quantile = model.patches.grid**2 / model.patches.count
    least = grid**2 / _MAX_COUNT
    fits = least <= region_quantile <= 1
    require(fits, "region_quantile", f"between {least:.3g} and 1", region_quantile)
    count = max(2 * grid**2, round(grid**2 / region_quantile))
    model.size, model.patches = size, Patches(size // grid, grid, count)
