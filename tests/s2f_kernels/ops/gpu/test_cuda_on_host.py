"""The CUDA kernels, through their real launcher, under AddressSanitizer and ThreadSanitizer."""

import itertools
import math

import numpy as np
import pytest
import torch

from s2f_kernels import spectral_energy
from s2f_kernels.cases import CASES, Size, errors
from s2f_kernels.ops.comparison import compared
from s2f_kernels.ops.spectral_energy.cuda_layout import layout
from s2f_kernels.ops.spectral_energy.op import activated_energy, activated_energy_backward
from s2f_kernels.ops.spectral_energy.sizes import SIDES
from tests.emulation.fake_cupy import KernelFailureError
from tests.emulation.gpu import STREAM, emulated_gpu
from tests.s2f_kernels.ops.operands import activated

RTX_4090, H100 = 99 * 1024, 227 * 1024


def worst_error(size, with_x=True, **card):
    source, weights = activated(size), torch.rand(math.gcd(size.channels, 2), *size[2:])
    source.affine[:, 1].abs_()  # any kernel is right on a dead plane
    with emulated_gpu(processors=1, **card), compared() as comparisons:
        grad = torch.randn_like(activated_energy(source, weights))
        activated_energy_backward(source, weights, grad, source.x / 99 if with_x else None, True)
    return max(comparison.error for comparison in comparisons)


@pytest.mark.parametrize(
    ("sides", "shared_limit"),
    [
        ((256, 256), H100),  # the paper's, partly in scratch
        ((343, 20), RTX_4090),  # the longest DFT, an odd height, and the smallest team
        ((27, 490), RTX_4090),  # lanes that idle in both passes
        ((162, 225), RTX_4090),  # an odd width, and a last round of columns that is not full
    ],
    ids=str,
)
def test_no_access_leaves_its_buffer(sides, shared_limit):
    assert worst_error(Size(2, 1, *sides), sanitizer="address", shared_limit=shared_limit) <= 1e-5


@pytest.mark.parametrize(
    "size", [Size(2, 2, 64, 64), Size(2, 2, 35, 21), Size(2, 1, 256, 256)], ids=str
)
def test_no_race(size):
    assert worst_error(size, sanitizer="thread", shared_limit=H100) <= 1e-5


def test_no_race_when_only_the_mask_needs_a_gradient():
    assert worst_error(Size(2, 2, 64, 64), with_x=False, sanitizer="thread") <= 1e-5


def test_no_race_without_an_activation():
    case = next(case for case in CASES if case.name == "spectral_energy")
    with emulated_gpu(processors=1, sanitizer="thread"):
        assert max(errors(case, case.inputs(torch.float32, "cpu", Size(2, 2, 64, 64)))) <= 1e-5


def replacing(old, new):
    def edit(code):
        assert old in code
        return code.replace(old, new)

    return edit


@pytest.mark.parametrize(
    "barrier",
    [
        "__syncwarp();  // the row's team has written",
        "__syncwarp();  // the row's team has read",
        "__syncthreads();  // the columns' teams have written",
    ],
)
def test_a_removed_barrier_is_caught(barrier):
    with pytest.raises(KernelFailureError, match="data race"):
        worst_error(Size(1, 1, 64, 64), sanitizer="thread", edit=replacing(barrier, ""))


def test_an_off_by_one_is_caught():
    edit = replacing("t * kWidth + columns.x,", "t * kWidth + columns.x + 2,")
    with pytest.raises(KernelFailureError, match="heap-buffer-overflow"):
        worst_error(Size(1, 1, 16, 16), sanitizer="address", edit=edit)


def test_a_parameter_of_another_width_is_caught():
    edit = replacing("using Index = long long", "using Index = int")
    with pytest.raises(KernelFailureError, match="does not match the kernel's parameter"):
        worst_error(Size(1, 1, 16, 16), edit=edit)


@pytest.mark.parametrize("shared_limit", [RTX_4090, H100])
def test_every_size_has_a_layout_that_fits(shared_limit):
    for sides in itertools.product(SIDES, SIDES):
        shape = layout(*sides, shared_limit)
        assert (shape.down.length, shape.across.length) == sides
        assert shape.shared_bytes + 8 * sum(sides) < shared_limit
        assert shape.column_lines * shape.down.team <= shape.threads
        assert 0 < shape.threads * shape.blocks_per_processor <= 512


@pytest.mark.parametrize("sides", [(64, 22), (15, 64), (64, 540)], ids=str)
def test_another_size_has_no_layout(sides):
    with pytest.raises(ValueError, match=f"{sides[0]}×{sides[1]}"):
        layout(*sides, H100)


def test_what_the_kernel_receives():
    x, mask = torch.randn(3, 4, 64, 64), torch.randn(2, 64, 64)
    with emulated_gpu(processors=2) as cupy:
        energy = spectral_energy(x, mask, per_channel=True)
    (launch,) = cupy.launches
    assert (launch.device, launch.stream, launch.blocks) == (x.get_device(), STREAM, 4)
    pointers, counts = launch.args[:5], launch.args[5:]
    assert [type(arg) for arg in launch.args] == [np.uint64] * 5 + [np.int64] * 4
    assert (pointers[0], pointers[1], pointers[4]) == (x.data_ptr(), 0, energy.data_ptr())
    assert not cupy.buffers[int(pointers[3])]  # so small a plane needs no scratch
    assert counts == (3, 4, 2, 2)
