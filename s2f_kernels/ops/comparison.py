"""Compares each step that the kernels take with its reference, in float64 on the same operands.

Unlike a comparison of whole models, this says where an error arose, and no rounding adds up.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s2f_kernels._torch import tree_leaves, tree_map, version_of
from s2f_kernels.ops.dispatch import family
from s2f_kernels.ops.operands import AFFINE_ROWS, Activated
from s2f_kernels.ops.steps import observed
from s2f_kernels.precision import allows_tf32

_HALVES = (torch.bfloat16, torch.float16)
_TF32_TOLERANCE = 2e-3
_MARGIN = 8  # over what one rounding does: a kernel rounds several times, and the trials vary


class Comparison(NamedTuple):
    step: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def tolerances(dtype: torch.dtype) -> tuple[float, float]:
    """The largest relative errors of outputs and of gradients, with TF32 off."""
    return (1e-2, 1e-2) if dtype in _HALVES else (1e-5, 1e-4)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """‖result − expected‖ / ‖expected‖. Infinite for another shape, or for a NaN."""
    if result.shape != expected.shape:
        return math.inf
    wanted = expected.detach().to(result.device, torch.float64)
    error = (result.detach().double() - wanted).norm() / wanted.norm().clamp_min(1e-300)
    return math.inf if error.isnan() else float(error)


@contextmanager
def compared(any_input: bool = False) -> Iterator[list[Comparison]]:
    """Yields a list that gains an entry for every step taken inside, on this thread.

    With `any_input`, a step may also be off by what rounding its operands would do. A blank image
    needs that: the phases of its spectrum are noise, and some of its sums cancel entirely.
    """
    comparisons: list[Comparison] = []
    with observed(partial(_compare, comparisons, any_input)):
        yield comparisons


def _compare(
    comparisons: list[Comparison],
    any_input: bool,
    name: str,
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> Any:
    before, tolerance = tree_map(_wide_copy, arguments), _tolerance(name, arguments)
    comparisons.append(Comparison(name, math.inf, tolerance))  # stays, if the kernel raises
    result = kernel(*arguments)

    changed: list[int] = []  # the places of the operands that the step writes to

    def outcome(operands: Any) -> list[Tensor]:
        with torch.no_grad():
            returned, tensors = reference(*operands), _tensors(operands)
        changed[:] = [place for place, tensor in enumerate(tensors) if version_of(tensor)]
        return [*_tensors(returned), *(tensors[place] for place in changed)]

    expected = outcome(tree_map(_wide_copy, before))
    ours = [*_tensors(result), *(_tensors(arguments)[place] for place in changed)]
    are_moments = [t.ndim == 3 and t.dtype == torch.float64 for t in ours]
    error = _worst_error(ours, expected, are_moments)
    if any_input and error > tolerance:
        for seed in range(3):
            moved = outcome(_rounded_differently(name, before, tolerance, seed))
            tolerance = max(tolerance, _MARGIN * _worst_error(moved, expected, are_moments))
    comparisons[-1] = Comparison(name, error, tolerance)
    return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _wide_copy(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    with torch.inference_mode(False):  # or it would not count its changes
        dtype = torch.float64 if leaf.is_floating_point() else leaf.dtype
        return leaf.detach().to(dtype, copy=True)


def _tolerance(name: str, arguments: tuple[Any, ...]) -> float:
    dtypes = [getattr(leaf, "dtype", leaf) for leaf in tree_leaves(arguments)]
    narrowest = next((dtype for dtype in dtypes if dtype in _HALVES), torch.float32)
    multiplies = name.startswith(("stem", "norm_conv"))
    in_tf32 = multiplies and family(_tensors(arguments)[0].device) == "gpu" and allows_tf32()
    return max(tolerances(narrowest)[name.endswith("backward")], _TF32_TOLERANCE * in_tf32)


def _rounded_differently(name: str, operands: Any, tolerance: float, seed: int) -> Any:
    generator = torch.Generator(_tensors(operands)[0].device).manual_seed(seed)
    spectral = "energy" in name
    size = 1e-6 if spectral else tolerance / 10  # the FFT is float32, whatever it loads

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
            return tree_map(_wide_copy, leaf)
        noise = torch.randn(leaf.shape, generator=generator, dtype=leaf.dtype, device=leaf.device)
        return _wide_copy(leaf * (1 + size * noise))

    # Elsewhere, moving what is activated would flip ReLUs, which no kernel's rounding does.
    return tree_map(move, operands, is_leaf=lambda n: isinstance(n, Activated) and not spectral)


def _worst_error(results: list[Tensor], expected: list[Tensor], are_moments: list[bool]) -> float:
    errors = [0.0]
    for result, wanted, is_moments in zip(results, expected, are_moments, strict=True):
        if result.ndim > 2 and result.shape[-1] != wanted.shape[-1]:
            result = result.sum(-1, keepdim=True)  # the reference's sums have one part
        if is_moments:
            result, wanted = _with_spread(result), _with_spread(wanted)
        both_lost = ~result.isfinite() & ~wanted.to(result.dtype).isfinite()
        rows = (_rows(t.masked_fill(both_lost, 0)) for t in (result, wanted))
        errors += map(relative_error, *rows)
    return max(errors)


def _with_spread(moments: Tensor) -> Tensor:
    """Σy may cancel entirely. What counts is its error beside the size of y."""
    count, total, squares = moments.sum(2)
    return torch.stack([count, total + (count * squares).sqrt(), squares])


def _rows(table: Tensor) -> list[Tensor]:
    """The rows of an affine or of sums differ too much in size to be compared together."""
    if table.ndim < 2 or table.shape[0] > AFFINE_ROWS:
        return [table]
    if table.ndim == 2 or table.shape[1] > AFFINE_ROWS or table.dtype == torch.uint8:
        return list(table)
    return list(table.flatten(0, 1))
