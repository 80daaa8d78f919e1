"""Launches csrc/cpu/batch_norm.cpp."""

from torch import Tensor

from s2f_kernels.native import library
from s2f_kernels.ops.batch_norm.reference import Norm


def forward(norm: Norm, moments: Tensor, affine: Tensor) -> None:
    library().batch_norm(norm, moments, affine)


def frozen(norms: list[Norm], affines: list[Tensor]) -> None:
    for norm, affine in zip(norms, affines, strict=True):
        library().batch_norm(norm, None, affine)


def backward(
    affine: Tensor,
    grad_sums: list[Tensor],
    shared: Tensor | None,
    terms: Tensor | None,
    *gradients: Tensor,
) -> None:
    library().batch_norm_backward(affine, grad_sums, shared, terms, *gradients)
