"""Launches csrc/cpu/gate.cpp."""

from typing import Any

from s2f_kernels.native import library


def forward(*arguments: Any) -> None:
    library().gate(*arguments)


def backward(*arguments: Any) -> None:
    *others, grad_weight = arguments
    library().gate_backward(*others, grad_weight.view(-1))
