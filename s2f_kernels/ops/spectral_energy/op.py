"""The masked FFT magnitude of each plane, summed, with no spectrum kept for the backward pass."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s2f_kernels._torch import constant_under_compile
from s2f_kernels.ops.dispatch import (
    differentiate,
    family,
    has_kernel,
    if_needed,
    kernels,
    operator,
    or_none,
    refuse_derivative,
)
from s2f_kernels.ops.operands import Activated
from s2f_kernels.ops.spectral_energy import library_fft, reference, stock
from s2f_kernels.ops.spectral_energy.sizes import is_fused
from s2f_kernels.ops.steps import step


def spectral_energy(x: Tensor, mask: Tensor, per_channel: bool = False) -> Tensor:
    """Σ |fftshift(fft2(x, norm="ortho"))| · sigmoid(mask), for x [B,C,H,W] and mask [G,H,W].

    Consecutive channels form the G groups. The result is [B,G], or [B,C] with `per_channel`;
    it is float32 unless x is float64.
    """
    reference.check_arguments(x, mask)
    weights = mask.to(torch.promote_types(x.dtype, torch.float32)).sigmoid()
    form = _spectral_energy if has_kernel(x) and uses_kernel(x) else stock.weighted_magnitude
    energy = form(x, weights)
    return energy if per_channel else energy.unflatten(1, (mask.shape[0], -1)).sum(2)


def uses_kernel(x: Tensor) -> bool:
    """Whether our own FFT serves x, on a device with kernels."""
    fits = is_fused(x.shape[2]) and is_fused(x.shape[3])
    return fits and (family(x.device) == "cpu" or _has_cupy())


def cupy_requirement() -> str:
    """The CuPy wheel that fits this torch."""
    return f"cupy-cuda{str(torch.version.cuda).split('.')[0]}x"


@functools.cache
def _find_cupy() -> bool:
    """One from before version 14 counts as none: it cannot take torch's stream."""
    found = importlib.util.find_spec("cupy") is not None
    found = found and hasattr(importlib.import_module("cupy").cuda.Stream, "from_external")
    if not found:
        warnings.warn(
            "spectral_energy runs on torch.fft, which is slower and keeps the spectrum in memory. "
            f"The fused kernel needs CuPy 14 or newer: pip install {cupy_requirement()} --upgrade",
            stacklevel=2,
        )
    return found


@constant_under_compile
def _has_cupy() -> bool:
    return _find_cupy()


def _launchers(source: Activated, weights: Tensor, *needs: bool) -> Any:
    """Those of our own FFT, or None where torch's serves."""
    if not uses_kernel(source.x):
        return None
    found = kernels(__package__, source.x, "cuda")
    return found if family(source.x.device) == "cpu" else found.choose(source, weights, *needs)


@step(reference.activated_energy)
def activated_energy(source: Activated, weights: Tensor) -> Tensor:
    """The energy [B,C] of a source with a ReLU and one affine, or none, under sigmoid(mask)."""
    x, weights = source.x, weights.contiguous()
    if not x.shape[0]:
        return _empty_energy(x, weights)
    if (launchers := _launchers(source, weights)) is None:
        return library_fft.forward(source, weights)
    energy = _empty_energy(x, weights)
    launchers.forward(x, source.affine, weights, energy)
    return energy


@step(reference.activated_energy_backward)
def activated_energy_backward(
    source: Activated, weights: Tensor, grad: Tensor, grad_x: Tensor | None, needs_weights: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The grad_sums, and the weights' gradient. That of x goes to `grad_x`, if there is one.

    With an affine it is added to what `grad_x` holds: the gradient from the conv that reads x too.
    """
    x, affine, weights = source.x, source.affine, weights.contiguous()
    batch, channels = x.shape[:2]
    with_sums = affine is not None and grad_x is not None
    sums = weights.new_empty((batch, 2, channels, 1)) if with_sums else None
    if not batch:
        return sums, torch.zeros_like(weights) if needs_weights else None
    if (launchers := _launchers(source, weights, grad_x is not None, needs_weights)) is None:
        return library_fft.backward(source, weights, grad, grad_x, needs_weights)
    groups, height, width = weights.shape
    splits = launchers.splits(x, groups)
    parts = weights.new_empty((groups, splits, height, width)) if needs_weights else None
    launchers.backward(x, affine, weights, grad, grad_x, sums, parts)
    return sums, None if parts is None else parts.sum(1) if splits > 1 else parts[:, 0]


def _empty_energy(x: Tensor, weights: Tensor) -> Tensor:
    return weights.new_empty(x.shape[:2])


@operator(fake=_empty_energy)
def _spectral_energy(x: Tensor, weights: Tensor) -> Tensor:
    return activated_energy(Activated(x), weights)


def _empty_gradients(x: Tensor, weights: Tensor, _: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    return [if_needed(needs[0], x, *x.shape), if_needed(needs[1], weights, *weights.shape)]


@operator(fake=_empty_gradients)
def _spectral_energy_backward(
    x: Tensor, weights: Tensor, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor]:
    grad_x = if_needed(needs[0], x, *x.shape)
    _, grad_weights = activated_energy_backward(
        Activated(x), weights, grad, or_none(grad_x), needs[1]
    )
    return [grad_x, weights.new_empty(0) if grad_weights is None else grad_weights]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weights = ctx.saved_tensors
    return tuple(map(or_none, _spectral_energy_backward(x, weights, grad, ctx.needs_input_grad)))


differentiate(_spectral_energy, _backward, _save)
refuse_derivative(_spectral_energy_backward)
