"""Random operands that are laid out like a caller's, to check and to time candidates on.

The caller's own would not do: they may be blank or NaN, and their batch must not sway the choice.
"""

import torch
from torch import Tensor

from s2f_kernels.ops.operands import GATED_ROWS, Activated, OutputGradient

_LARGEST_BATCH = 2**15
_USUAL_CHANNELS = 32


def pixels_of(x: Tensor) -> int:
    """Of one image. Those with many channels count for more."""
    return x.shape[2] * x.shape[3] * max(x.shape[1] // _USUAL_CHANNELS, 1)


class Sampler:
    def __init__(self, like: Tensor, pixels: int) -> None:
        """For images of `like`'s sides, about so many pixels in all."""
        self.batch = min(max(pixels // pixels_of(like), 1), _LARGEST_BATCH)
        self._generator = torch.Generator(like.device).manual_seed(0)

    def _normal(self, like: Tensor, *shape: int) -> Tensor:
        return torch.randn(
            shape, generator=self._generator, device=like.device, dtype=torch.float32
        )

    def values(self, like: Tensor) -> Tensor:
        """Of a weight, or anything else that does not grow with the batch."""
        return torch.empty_like(like).copy_(self._normal(like, *like.shape) / 8)

    def image(self, like: Tensor) -> Tensor:
        shape, planar = (self.batch, *like.shape[1:]), like.stride(1) != 1
        layout = torch.contiguous_format if planar else torch.channels_last
        values = self._normal(like, *shape)
        values = (128 + 40 * values).clamp(0, 255) if like.dtype == torch.uint8 else values
        return values.to(like.dtype).contiguous(memory_format=layout)

    def affine(self, like: Tensor) -> Tensor:
        """Odd multiples of 1/128, between 0 and 1."""
        images = self.batch if len(like) > 1 or like.shape[1] == GATED_ROWS else 1
        return (self._normal(like, images, *like.shape[1:]).sigmoid() * 63).round() / 64 + 1 / 128

    def source(self, like: Activated) -> Activated:
        x = self.image(like.x)
        if like.affine is None:
            return like._replace(x=x)
        # With so few digits the affine is exact, and no value is rounded across a bound.
        return like._replace(x=x.copy_(x.bfloat16()), affine=self.affine(like.affine))

    def gradient(self, like: OutputGradient) -> OutputGradient:
        grad, y, terms = like
        if y is None or terms is None:
            return OutputGradient(self.image(grad))
        return OutputGradient(self.image(grad), self.image(y), self.values(terms))
