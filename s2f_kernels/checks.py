"""Argument checks. Each error names the argument, what came and what is needed."""

from collections.abc import Sequence

import torch
from torch import Tensor

NARROW = (torch.float32, torch.bfloat16, torch.float16)
FLOATING = (*NARROW, torch.float64)
PIXELS = (torch.uint8, *FLOATING)


class UnusableImageError(ValueError):
    """The fault lies with this one image, so a job can go on without it."""


def check_tensor(
    name: str,
    value: Tensor,
    axes: Sequence[str | int],
    dtypes: Sequence[torch.dtype] = FLOATING,
    device: torch.device | None = None,
) -> None:
    """`axes` holds a required size or a free axis's name. Only an axis named B may be empty."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    shape = value.shape
    fits = len(shape) == len(axes)
    for axis, size in zip(axes, shape, strict=False):
        fits = fits and ((axis == "B" or size > 0) if isinstance(axis, str) else size == axis)
    if not fits:
        needed = ", ".join(str(axis) for axis in axes)
        raise ValueError(f"{name} must have shape [{needed}], got {list(shape)}")
    if value.dtype not in dtypes:
        needed = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have dtype {needed}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {value.device}")


def check_positive(**values: int) -> None:
    for name, value in values.items():
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_fits(height: int, width: int, patch: int, name: str = "the image") -> None:
    if height < patch or width < patch:
        raise UnusableImageError(
            f"{name} is {height}×{width} (height×width), smaller than a {patch}×{patch} patch"
        )
