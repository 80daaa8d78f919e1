"""Random operands for single steps of the fused pass, and a check of all steps that are taken."""

import math
from contextlib import contextmanager

import torch

from s2f_kernels.ops.comparison import compared
from s2f_kernels.ops.operands import AFFINE_ROWS, Activated, OutputGradient

# For the FFT: the paper's, the smallest and largest, odd, oblong, and the longest prime power.
FUSED_SIZES = [(256, 256), (16, 16), (512, 512), (35, 21), (320, 240), (343, 50)]


def image(size, dtype=torch.float32, device="cpu", planar=True):
    layout = torch.contiguous_format if planar else torch.channels_last
    return torch.randn(size).to(device, dtype).contiguous(memory_format=layout)


def activated(size, *placement, images=1, bounds=(0.0, math.inf), **options):
    x = image(size, *placement, **options)
    return Activated(x, torch.randn(images, AFFINE_ROWS, size[1]).to(x.device), *bounds)


def output_gradient(size, *placement, **options):
    grad, y = (image(size, *placement, **options) for _ in range(2))
    return OutputGradient(grad, y, torch.randn(2, size[1]).to(grad.device))


@contextmanager
def every_step_checked(**options):
    with compared(**options) as comparisons:
        yield comparisons
    assert comparisons
    failed = [comparison for comparison in comparisons if not comparison.passed]
    assert not failed, failed
