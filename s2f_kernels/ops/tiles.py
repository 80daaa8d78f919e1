"""What the Triton kernels share: the launch, addressing, products, and BatchNorm's sums."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from s2f_kernels.choices import cache_folder
from s2f_kernels.ops.operands import Activated, OutputGradient
from s2f_kernels.precision import allows_tf32

cache_folder()  # before anything compiles, since Triton stops where it cannot write

# For kernels where ptxas, given no limit, spills a few registers to fit one more block.
NO_SPILLS = {"maxnreg": 255}

# What BatchNorm adds to a gradient is often less than half a step of bfloat16, so rounding the sum
# would give the gradient back unchanged. whole_gradient scales it off that grid first, which makes
# the rounding unbiased. Whoever uses the result divides by this again.
DITHER = tl.constexpr(0.618034)


class Card(NamedTuple):
    processors: int
    generation: str  # which names its lists of candidates
    shared_bytes: int  # that a program may have


def generation_of(major: int) -> str:
    """Hopper's tensor cores work in the background, and data-centre Blackwell's have a memory of
    their own. Desktop Blackwell's are used as Ampere's are. A later card starts from those."""
    return {8: "ampere", 9: "hopper", 10: "blackwell", 11: "blackwell"}.get(major, "desktop")


@functools.cache
def _card(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    generation = generation_of(found.major)
    return Card(found.multi_processor_count, generation, found.shared_memory_per_block_optin)


def card(on: Tensor) -> Card:
    return _card(on.get_device())


def launch(kernel: Any, programs: int, on: Tensor, *args: Any, **options: Any) -> None:
    """Runs on the current stream of `on`'s device. Grid x alone is used: y and z stop at 65,535."""
    with torch.cuda.device_of(on):
        kernel.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **options)


def compile_only(kernel: Any, programs: int, on: Tensor, *args: Any, **options: Any) -> Any:
    """What `launch` would run."""
    with torch.cuda.device_of(on):
        return kernel.run(*args, grid=(programs,), warmup=True, enable_fp_fusion=True, **options)


def blocks(count: int, size: int) -> int:
    """triton.cdiv, which takes ten times as long."""
    return -(-count // size)


def padded(count: int, least: int = 1) -> int:
    """The side of a tile that holds `count`: a power of two."""
    return max(1 << (count - 1).bit_length(), least)


def precision_of(dtype: torch.dtype) -> str:
    """How the factors of a product are held: "half", "tf32", or "exact" as two TF32 values."""
    return "half" if dtype != torch.float32 else "tf32" if allows_tf32() else "exact"


def empty_moments(y: Tensor, parts: int) -> Tensor:
    return y.new_empty((3, y.shape[1], parts), dtype=torch.float64)


def affine_step(source: Activated) -> int:
    """From one image's affine to the next one's."""
    affine = source.affine
    return 0 if affine is None or affine.shape[0] == 1 else affine.stride(0)


def gradient_arguments(gradient: OutputGradient) -> tuple[Any, ...]:
    """The five arguments that load_gradient takes first."""
    grad, y, terms = gradient
    return grad, grad.stride(), y, (grad if y is None else y).stride(), terms


@triton.jit
def peel(index, count):
    """Splits an index into its position among `count`, and what is left."""
    return index % count, index // count


@triton.jit
def at(pointer, strides, b, c, y, x):
    """Addresses in a [B,C,H,W] tensor. The indices broadcast against each other."""
    row = tl.cast(b, tl.int64) * strides[0] + tl.cast(y, tl.int64) * strides[2]
    return pointer + row + tl.cast(c, tl.int64) * strides[1] + tl.cast(x, tl.int64) * strides[3]


@triton.jit
def load(pointer, strides, b, c, y, x, mask):
    return tl.load(at(pointer, strides, b, c, y, x), mask, other=0).to(tl.float32)


@triton.jit
def load_row(table, row, c, channels):
    """Of an affine, or of terms."""
    return tl.load(table + row * channels + c, c < channels, other=0)


@triton.jit
def load_affine(affine, step, b, c, channels):
    """Image b's scale, shift and centre."""
    if affine is None:
        return 1.0, 0.0, 0.0
    else:
        affine += tl.cast(b, tl.int64) * step
        scale, shift = load_row(affine, 0, c, channels), load_row(affine, 1, c, channels)
        return scale, shift, load_row(affine, 2, c, channels)


@triton.jit
def activate(raw, scale, shift, BOUNDS: tl.constexpr):
    """Keeps NaN, as torch's ReLU does. Without bounds there is no affine either.

    A fused multiply-add rounds once, so its sign is the exact one, in both directions.
    """
    if BOUNDS is not None:
        raw = tl.maximum(tl.fma(raw, scale, shift), BOUNDS[0], propagate_nan=tl.PropagateNan.ALL)
        if BOUNDS[1] != float("inf"):
            raw = tl.minimum(raw, BOUNDS[1], propagate_nan=tl.PropagateNan.ALL)
    return raw


@triton.jit
def unless_clamped(grad, raw, scale, shift, BOUNDS: tl.constexpr):
    if BOUNDS is not None:
        z = tl.fma(raw, scale, shift)
        grad = tl.where(z <= BOUNDS[0], 0, grad)
        if BOUNDS[1] != float("inf"):
            grad = tl.where(z >= BOUNDS[1], 0, grad)
    return grad


def bounds_of(source: Activated) -> tuple[float, float] | None:
    return None if source.affine is None else (source.low, source.high)


@triton.jit
def load_terms(terms, c, channels):
    """The constant and the slope, times DITHER."""
    if terms is None:
        return 0.0, 0.0
    else:
        return load_row(terms, 0, c, channels) * DITHER, load_row(terms, 1, c, channels) * DITHER


@triton.jit
def whole_gradient(grad, out, offsets, out_offsets, constant, slope, mask):
    """An OutputGradient times DITHER, in float32, and zero outside the mask."""
    total = tl.load(grad + offsets, mask, other=0).to(tl.float32) * DITHER
    if out is not None:
        value = tl.load(out + out_offsets, mask, other=0).to(tl.float32)
        total = tl.where(mask, total + (constant + slope * value), 0)
    return total


@triton.jit
def load_gradient(grad, grad_strides, out, out_strides, terms, channels, b, c, y, x, mask):
    constant, slope = load_terms(terms, c, channels)
    offsets, out_offsets = at(0, grad_strides, b, c, y, x), at(0, out_strides, b, c, y, x)
    return whole_gradient(grad, out, offsets, out_offsets, constant, slope, mask)


@triton.jit
def factor(value, dtype: tl.constexpr, PRECISION: tl.constexpr):
    """A float32 tile, rounded for `product`."""
    if PRECISION == "tf32":
        # Tensor cores drop the last 13 bits, which shrinks every layer's output. Adding half of
        # the last bit that stays makes that a rounding.
        power = (value.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
        value += power * (1 / 2048)
    return value.to(dtype)


@triton.jit
def product(a, b, total, PRECISION: tl.constexpr):
    ROUNDS: tl.constexpr = PRECISION == "half" or PRECISION == "tf32"
    return tl.dot(a, b, total, input_precision="tf32" if ROUNDS else "tf32x3")


@triton.jit
def add_to_moments(mean, squares, value, count):
    """Welford's update of each element's mean and centred squares. Skipped while count < 1."""
    share = tl.where(count > 0, 1 / tl.maximum(count, 1).to(tl.float32), 0.0)
    difference = value - mean
    rest = tl.where(count > 0, 1 - share, 0.0)
    return mean + difference * share, squares + difference * rest * difference


@triton.jit
def moments_along(axis: tl.constexpr, mean, squares, counts):
    """Count, Σy and Σy² in float64, of elements that each stand for `counts` values, or for none.

    float32 only ever holds squares about the mean, so a large mean costs no digits.
    """
    counts = counts.to(tl.float32)
    count = tl.sum(counts, axis, keep_dims=True)
    centre = tl.sum(tl.where(counts > 0, mean * counts, 0), axis, keep_dims=True)
    centre /= tl.maximum(count, 1)
    spread = tl.where(counts > 0, (mean - centre) * (mean - centre) * counts + squares, 0)
    total = count.to(tl.float64) * centre.to(tl.float64)
    centred = tl.sum(spread, axis, keep_dims=True).to(tl.float64)
    return count.to(tl.float64), total, centred + total * centre.to(tl.float64)


@triton.jit
def store_parts(sums, rows, c, channels, part, parts):
    """Writes sums[:, c, part]. Adding the parts up afterwards, not atomically, is repeatable."""
    for row in tl.static_range(len(rows)):
        tl.store(sums + (row * channels + c).to(tl.int64) * parts + part, rows[row], c < channels)
