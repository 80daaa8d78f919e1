"""The masked FFT magnitude of each plane, summed, with no spectrum kept for the backward pass."""

import functools
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s2f_kernels.ops.dispatch import (
    constant_under_compile,
    differentiate,
    family,
    has_kernel,
    if_needed,
    kernels,
    operator,
    or_none,
    refuse_derivative,
)
from s2f_kernels.ops.norm_relu.reference import check_affine, norm_relu
from s2f_kernels.ops.spectral_energy import stock
from s2f_kernels.ops.spectral_energy.reference import check_arguments, widened

SIZES = (64, 128, 256, 512)


def spectral_energy(x: Tensor, mask: Tensor, per_channel: bool = False) -> Tensor:
    """Σ |fftshift(fft2(x, norm="ortho"))| · sigmoid(mask), for x [B,C,H,W] and mask [G,H,W].

    Consecutive channels form the G groups. The result is [B,G], or [B,C] with `per_channel`;
    it is float32 unless x is float64.
    """
    energy = activated_energy(x, None, mask)
    return energy if per_channel else energy.unflatten(1, (mask.shape[0], -1)).sum(2)


def activated_energy(x: Tensor, affine: Tensor | None, mask: Tensor) -> Tensor:
    """The energy [B,C] of norm_relu(x, affine), which is applied as x is loaded."""
    check_arguments(x, mask)
    if affine is not None:
        check_affine(x, affine)
    weights = mask.to(torch.promote_types(x.dtype, torch.float32)).sigmoid()
    if uses_kernel(x):
        return _spectral_energy(x, affine, weights)
    return stock.weighted_magnitude(x if affine is None else norm_relu(widened(x), affine), weights)


def uses_kernel(x: Tensor) -> bool:
    fits = has_kernel(x) and x.shape[2] == x.shape[3] and any(x.shape[2] == n for n in SIZES)
    return fits and (family(x.device) == "cpu" or _has_cupy())


def cupy_requirement() -> str:
    """The CuPy wheel that fits this torch."""
    return f"cupy-cuda{str(torch.version.cuda).split('.')[0]}x"


@functools.cache
def _find_cupy() -> bool:
    found = importlib.util.find_spec("cupy") is not None
    if not found:
        warnings.warn(
            "spectral_energy runs on torch.fft, which is slower and keeps the spectrum in memory. "
            f"For the fused kernel: pip install {cupy_requirement()}",
            stacklevel=2,
        )
    return found


@constant_under_compile
def _has_cupy() -> bool:
    return _find_cupy()


def _empty_energy(x: Tensor, affine: Tensor | None, weights: Tensor) -> Tensor:
    return weights.new_empty(x.shape[:2])


@operator(fake=_empty_energy)
def _spectral_energy(x: Tensor, affine: Tensor | None, weights: Tensor) -> Tensor:
    energy = _empty_energy(x, affine, weights)
    if energy.numel():
        kernels(__package__, x, "cuda").forward(x, affine, weights.contiguous(), energy)
    return energy


def _empty_gradients(
    x: Tensor, affine: Tensor | None, weights: Tensor, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor]:
    return [
        if_needed(needs[0], x, *x.shape),
        if_needed(needs[0] and affine is not None, weights, x.shape[0], 2, x.shape[1]),
        if_needed(needs[1], weights, *weights.shape),
    ]


@operator(fake=_empty_gradients)
def _spectral_energy_backward(
    x: Tensor, affine: Tensor | None, weights: Tensor, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor]:
    """`needs` is (x and affine, weights)."""
    grad_x, grad_affine, grad_weights = _empty_gradients(x, affine, weights, grad, needs)
    if not x.numel():
        return [grad_x, grad_affine, grad_weights.zero_()]
    launchers = kernels(__package__, x, "cuda")
    groups, splits = len(weights), launchers.splits(x, len(weights))
    parts = or_none(grad_weights)
    if parts is not None and splits > 1:
        parts = weights.new_empty((groups * splits, *weights.shape[1:]))
    launchers.backward(
        x, affine, weights.contiguous(), grad, or_none(grad_x), or_none(grad_affine), parts
    )
    if parts is not None and splits > 1:
        torch.sum(parts.unflatten(0, (groups, splits)), 1, out=grad_weights)
    return [grad_x, grad_affine, grad_weights]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, affine, weights = ctx.saved_tensors
    needs = [any(ctx.needs_input_grad[:2]), ctx.needs_input_grad[2]]
    return tuple(or_none(g) for g in _spectral_energy_backward(x, affine, weights, grad, needs))


differentiate(_spectral_energy, _backward, _save)
refuse_derivative(_spectral_energy_backward)
