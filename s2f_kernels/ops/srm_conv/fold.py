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
from s2f_kernels.precision import rounds_matrix_products

TAPS, CENTRE = 49, 24


def shifted_bank() -> Tensor:
    """[30,3,3,7,7]: each filter as each tap of the 3×3 conv sees it."""
    shifts = [F.pad(WEIGHT[:, 0], (j, 2 - j, i, 2 - i)) for i in range(3) for j in range(3)]
    return torch.stack(shifts, dim=1).unflatten(1, (3, 3))


def _taps_inside(single: bool) -> Tensor:
    """[3,3]: which of a conv's three taps lie in the image at a first, inner and last position."""
    return torch.tensor([[0, 1, not single], [1, 1, 1], [1, 1, 0]], device="cpu").double()


@functools.cache
def _host_factors(one_row: bool, one_column: bool, centred: bool, pinned: bool) -> list[Tensor]:
    bank = shifted_bank().double().reshape(FILTERS, 9, TAPS).permute(1, 2, 0)
    if centred:
        bank[:, CENTRE] = bank.sum(1)
    inside = torch.kron(_taps_inside(one_row), _taps_inside(one_column))[None]
    factors = [factor.float().contiguous() for factor in (bank, inside)]
    return [factor.pin_memory() for factor in factors] if pinned else factors


def _factors(image: Tensor, centred: bool) -> list[Tensor]:
    """[9,49,30], the filters as each conv tap sees them, and [1,9,9], the taps of each class."""
    # Copied on every call: a tensor kept on the GPU could land in a CUDA graph's private pool.
    factors = _host_factors(image.shape[2] == 1, image.shape[3] == 1, centred, image.is_cuda)
    return [factor.to(image.device, non_blocking=True) for factor in factors]


def _product(a: Tensor, b: Tensor) -> Tensor:
    if rounds_matrix_products(a.device):  # rounded taps would no longer cancel on smooth images
        return torch.bmm(a.double(), b.double()).float()
    # Autocast leaves a call with `out` in float32.
    return torch.bmm(a, b.float(), out=a.new_empty(*a.shape[:2], b.shape[2]))


def fold(weight: Tensor, image: Tensor, centred: bool) -> Tensor:
    """float32 taps for a [O,30·C,3,3] weight and images of this shape."""
    (bank, inside), outputs = _factors(image, centred), weight.shape[0]
    by_tap = weight.reshape(outputs, -1, FILTERS, 9).permute(3, 2, 1, 0).reshape(9, FILTERS, -1)
    taps = _product(inside, _product(bank, by_tap.contiguous()).view(1, 9, -1))
    return taps.view(3, 3, TAPS, -1, outputs).transpose(2, 3).contiguous().flatten(2, 3)


def unfold(grad_taps: Tensor, image: Tensor) -> Tensor:
    """The weight's gradient, from that of the centred taps."""
    (bank, inside), outputs = _factors(image, centred=True), grad_taps.shape[3]
    by_class = grad_taps.unflatten(2, (-1, TAPS)).transpose(2, 3).reshape(1, 9, -1)
    grad = _product(bank.mT, _product(inside.mT, by_class).view(9, TAPS, -1))
    return grad.view(9, FILTERS, -1, outputs).permute(3, 2, 1, 0).reshape(outputs, -1, 3, 3)
