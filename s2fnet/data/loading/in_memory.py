"""Batches of the images that a caller hands over, read in its own thread. A bad one raises."""

import os
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from s2f_kernels.checks import check_tensor
from s2f_kernels.pixels import from_pillow
from s2fnet.data.images.decoding import Encoded, blamed_on, read_named
from s2fnet.data.loading.batch import Batch, Checker, Transform
from s2fnet.runtime.settings import PathLike

ImageLike = PathLike | Encoded | Image | Tensor | np.ndarray


def as_many(images: Any) -> Iterable[ImageLike]:
    if isinstance(images, Tensor | np.ndarray):
        is_many = images.ndim == 4 or (isinstance(images, np.ndarray) and images.dtype.kind in "OU")
        return images if is_many else [images]
    return [images] if isinstance(images, Image) or _is_file(images) else images


def _is_file(image: object) -> bool:
    kinds = str | os.PathLike | bytes | bytearray | memoryview
    return isinstance(image, kinds) or hasattr(image, "read")


def batches_of(
    images: Iterable[ImageLike], transform: Transform, size: int, check: Checker | None = None
) -> Iterator[Batch]:
    read = ((i, *_read(i, image, transform, check)) for i, image in enumerate(images))
    for some in batched(read, size):
        indices, views, failed = zip(*some, strict=True)
        data = torch.stack([view.to(views[0].device) for view in views])  # some may be on a GPU
        yield Batch(data, [*indices], failed_checks=failed)


def _read(
    index: int, image: Any, transform: Transform, check: Checker | None
) -> tuple[Tensor, str | None]:
    name = f"images[{index}]"
    if _is_file(image):
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else name
        image = read_named(image, name)
    elif isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            found = f"{image.dtype} of shape {list(image.shape)}"
            raise ValueError(f"{name} must be a uint8 array of shape [H, W, 3], got {found}")
        image = torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1)
    elif not isinstance(image, Image):
        check_tensor(name, image, (3, "H", "W"), (torch.uint8,))
    with blamed_on(name):
        pixels = from_pillow(image) if isinstance(image, Image) else image
        return transform(pixels), check(pixels) if check else None
