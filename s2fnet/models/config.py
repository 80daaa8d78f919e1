"""The one description of a model, and the flags that choose it. No torch here."""

from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any, Literal

from s2fnet.runtime.errors import InputError, require, require_choice

Variant = Literal["paper", "release"]
Lfa = Literal["both", "high", "low", "none"]

PATCHCRAFT = "patchcraft"  # the variant of the method that S²F-Net extends

_WHOLE_NUMBERS = ("groups", "channels", "size", "grid", "count", "draws")
_MAX_COUNT = 2**20
_MAX_DRAWS = 1024
_MAX_PATCH = 837  # the texture of a larger one may overflow int32
_DRAWN_PIXELS = 2**24  # of a view, times the draws of a batch: 100 MB for both views in colour


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that makes a model but its weights. The defaults are the paper's.

    A view is `size` pixels wide, and holds `grid` × `grid` of the `count` patches that are drawn.
    An image's score is the mean logit of so many `draws`.
    """

    variant: str = "paper"
    groups: int = 8
    lfa: str = "both"
    channels: int = 32
    size: int = 256
    grid: int = 8
    count: int = 192
    draws: int = 1

    def __post_init__(self) -> None:
        for name in _WHOLE_NUMBERS:
            object.__setattr__(self, name, _positive(name, getattr(self, name)))
        require_choice("variant", self.variant, Literal[Variant, "patchcraft"])
        require_choice("lfa", self.lfa, Lfa)
        if self.variant == PATCHCRAFT:
            require(self.lfa == "none", "lfa", "none for PatchCraft", self.lfa)
        if self.lfa != "none" and self.channels % self.groups:
            raise InputError(f"groups must divide the {self.channels} channels, got {self.groups}")
        multiple = f"a multiple of the grid, {self.grid}"
        require(self.size % self.grid == 0, "size", multiple, self.size)
        least = 2 * self.grid**2
        require(self.count >= least, "count", f"at least 2·grid² = {least}", self.count)
        most = max(min(_MAX_DRAWS, _DRAWN_PIXELS // self.size**2, _MAX_COUNT // self.count), 1)
        require(self.draws <= most, "draws", f"at most {most} for these views", self.draws)

    @classmethod
    def for_size(
        cls, size: int, grid: int | None = None, count: int | None = None, **network: Any
    ) -> "ModelConfig":
        """By default the largest grid of 8, 4 and 2 that fits, filled from a third of the draws."""
        size = _positive("size", size)
        grid = largest_grid(size) if grid is None else grid
        if grid is None:
            near = " or ".join(str(n) for n in (size // 8 * 8, size // 8 * 8 + 8) if n)
            raise InputError(
                f"size must be even to make a mosaic, got {size}: use {near} for the paper's 8×8 "
                "grid. For one patch of that size, pass grid=1 or --patch-power 0"
            )
        return cls(size=size, grid=grid, count=3 * grid**2 if count is None else count, **network)

    @property
    def patch(self) -> int:
        return self.size // self.grid

    def images_per_batch(self, wanted: int) -> int:
        """Fewer than wanted where their draws would take too much memory."""
        if self.draws == 1:
            return wanted
        return min(wanted, _DRAWN_PIXELS // (self.draws * self.size**2))


def largest_grid(size: int) -> int | None:
    return next((grid for grid in (8, 4, 2) if size % grid == 0), None)


def _positive(name: str, value: Any) -> int:
    """As a plain int: a NumPy one could not be read back from a training state."""
    require(isinstance(value, Integral) and int(value) > 0, name, "a positive whole number", value)
    return int(value)


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """A config as the commands spell it. What is None comes from a checkpoint, or the paper."""

    variant: str | None = None
    groups: int | None = None
    lfa: str | None = None
    channels: int | None = None
    image_size: int | None = None
    patch_power: int | None = None
    region_quantile: float | None = None
    draws: int | None = None

    @staticmethod
    def of(config: ModelConfig) -> dict[str, Any]:
        """The value of each flag in a config."""
        power = config.grid.bit_length() - 1
        return {name: asdict(config)[name] for name in _NETWORK_FLAGS} | {
            "image_size": config.size,
            "patch_power": power if 2**power == config.grid else None,
            "region_quantile": config.grid**2 / config.count,
            "draws": config.draws,
        }

    def new_config(self) -> ModelConfig:
        size = ModelConfig.size if self.image_size is None else self.image_size
        config = ModelConfig.for_size(size, self._grid(size), **self._network())
        return self.applied_to(config)

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        """Changes how trained weights get their views. Their network cannot change."""
        for name, value in self._network().items():
            held = getattr(config, name)
            require(value == held, name, f"left out, since the checkpoint has {held}", value)
        size = config.size if self.image_size is None else self.image_size
        fits = size == config.size or config.lfa == "none"
        require(fits, "image_size", f"{config.size}, the size that this model was built for", size)
        grid = self._grid(size) or config.grid
        require(size % grid == 0, "image_size", f"a multiple of the grid, {grid}", size)
        require(size // grid <= _MAX_PATCH, "a patch", f"at most {_MAX_PATCH} wide", size // grid)
        quantile = self.region_quantile
        if quantile is None:
            quantile = config.grid**2 / config.count
        least = grid**2 / _MAX_COUNT
        require(least <= quantile <= 1, "region_quantile", f"between {least:.3g} and 1", quantile)
        count = max(2 * grid**2, round(grid**2 / quantile))
        draws = config.draws if self.draws is None else self.draws
        return replace(config, size=size, grid=grid, count=count, draws=draws)

    def _network(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _NETWORK_FLAGS}
        return {name: value for name, value in values.items() if value is not None}

    def _grid(self, size: int) -> int | None:
        most = _positive("image_size", size).bit_length() - 1
        if self.patch_power is None:
            return None
        power = self.patch_power
        require(0 <= power <= most, "patch_power", f"between 0 and {most}", power)
        grid = 2**power
        require(size % grid == 0, "image_size", f"a multiple of the grid, {grid}", size)
        return grid


_NETWORK_FLAGS = ("variant", "groups", "lfa", "channels")
