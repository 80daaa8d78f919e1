"""SRM and a 3×3 conv are both linear, so together they are one 7×7 filter per input channel.

At the border the 3×3 conv sees zeros where that filter would see residuals, so the first, inner and
last rows and columns each get their own taps: [3,3,C·49,O].

With `centred`, a tap multiplies its pixel's difference from the centre, and the centre's tap holds
the sum of all 49, which is almost zero. Smooth images then lose no digits, even in bfloat16.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from s2f_kernels.ops.srm.bank import FILTERS
from s2f_kernels.ops.srm.reference import WEIGHT

TAPS, CENTRE = 49, 24


def shifted_bank() -> Tensor:
    """[30,3,3,7,7]: each filter as each tap of the 3×3 conv sees it."""
    shifts = [F.pad(WEIGHT[:, 0], (j, 2 - j, i, 2 - i)) for i in range(3) for j in range(3)]
    return torch.stack(shifts, dim=1).unflatten(1, (3, 3))


def _taps_inside(single: bool) -> Tensor:
    """[3,3]: which of a conv's three taps lie in the image at a first, inner and last position."""
    return torch.tensor([[0, 1, not single], [1, 1, 1], [1, 1, 0]], device="cpu").double()


@functools.cache
def _host_matrix(one_row: bool, one_column: bool, centred: bool, pinned: bool) -> Tensor:
    inside = _taps_inside(one_row), _taps_inside(one_column)
    taps = torch.einsum("ri,sj,kijyx->kijrsyx", *inside, shifted_bank().double()).flatten(-2)
    if centred:
        taps[..., CENTRE] = taps.sum(-1)
    matrix = taps.reshape(FILTERS * 9, 9 * TAPS).float()
    return matrix.pin_memory() if pinned else matrix


def _matrix(image: Tensor, centred: bool) -> Tensor:
    # Copied on every call: a tensor kept on the GPU could land in a CUDA graph's private pool.
    matrix = _host_matrix(image.shape[2] == 1, image.shape[3] == 1, centred, image.is_cuda)
    return matrix.to(image.device, non_blocking=True)


def _product(a: Tensor, b: Tensor) -> Tensor:
    # Autocast leaves a call with `out` in float32.
    return torch.mm(a, b, out=b.new_empty(a.shape[0], b.shape[1]))


def fold(weight: Tensor, image: Tensor, centred: bool) -> Tensor:
    """float32 taps for a [O,30·C,3,3] weight and images of this shape."""
    taps = _product(weight.reshape(-1, FILTERS * 9).float(), _matrix(image, centred))
    taps = taps.view(weight.shape[0], -1, 3, 3, TAPS).permute(2, 3, 1, 4, 0)
    return taps.contiguous().flatten(2, 3)


def unfold(grad_taps: Tensor, image: Tensor) -> Tensor:
    """The weight's gradient, from that of the centred taps."""
    by_weight = grad_taps.unflatten(2, (-1, TAPS)).permute(4, 2, 0, 1, 3).reshape(-1, 9 * TAPS)
    grad = _product(by_weight.float(), _matrix(image, centred=True).t())
    return grad.view(grad_taps.shape[3], -1, 3, 3)
