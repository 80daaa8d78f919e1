"""Batches of the images that a caller hands over, read in its own thread. A bad one raises."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from s2f_kernels.checks import check_tensor
from s2f_kernels.nn import Smash
from s2fnet.data.batch import Batch
from s2fnet.data.images import read_image
from s2fnet.runtime.settings import PathLike

ImageLike = PathLike | Image | Tensor


def as_many(images: Any) -> Iterable[ImageLike]:
    single = isinstance(images, str | os.PathLike | Image)
    return [images] if single or (isinstance(images, Tensor) and images.ndim != 4) else images


def batches_of(images: Iterable[ImageLike], transform: Smash, size: int) -> Iterator[Batch]:
    numbered = ((index, _views_of(index, image, transform)) for index, image in enumerate(images))
    while views := dict(islice(numbered, size)):
        device = next(iter(views.values())).device  # some images may be on a GPU, and some not
        yield Batch(torch.stack([view.to(device) for view in views.values()]), list(views))


def _views_of(index: int, image: ImageLike, transform: Smash) -> Tensor:
    name = f"images[{index}]"
    if isinstance(image, str | os.PathLike):
        name, image = os.fspath(image), read_image(image)
    elif not isinstance(image, Image):
        check_tensor(name, image, (3, "H", "W"), (torch.uint8,))
    try:
        return transform(image)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
