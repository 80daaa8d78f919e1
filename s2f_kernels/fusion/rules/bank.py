"""Whether a conv's weight holds the standard SRM bank at this moment, with no wait for a GPU."""

import functools
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from s2f_kernels._torch import FakeTensor, assert_async, is_copy_on_write, is_fake, lazy_clone
from s2f_kernels.fusion.tape.nodes import unrecorded
from s2f_kernels.ops.dispatch import family
from s2f_kernels.patterns import repeats_bank
from s2f_kernels.reference import SRM_WEIGHT

_CHANGED = (
    "the SRM bank changed after fuse had read it, so our kernels would ignore the change: "
    "capture or export the model again"
)


class _Reading(NamedTuple):
    """What a GPU's memory held when it was last read."""

    view: Any
    is_standard: bool
    was_touched: bool  # somebody may have kept its address, as a CUDA graph does


_readings: WeakKeyDictionary[Any, _Reading] = WeakKeyDictionary()

#: Fake tensors for which a compiled graph's caller checks the real ones.
vouched_for = WeakIdKeyDictionary()


def holds_bank(weight: Tensor) -> bool:
    if is_fake(weight):
        return weight in vouched_for or _holds_bank_in_export(weight)
    return _read(weight) if family(weight.device) == "cpu" else _holds_bank_on_gpu(weight)


@functools.cache
def _standard(device: torch.device, dtype: torch.dtype) -> Tensor:
    with unrecorded():
        return SRM_WEIGHT.to(device, dtype, copy=True)


def _read(weight: Tensor) -> bool:
    with unrecorded():
        return bool(repeats_bank(weight, _standard(weight.device, weight.dtype)))


def _assert_unchanged(weight: Tensor) -> None:
    assert_async(repeats_bank(weight, _standard(weight.device, weight.dtype)), _CHANGED)


def _holds_bank_on_gpu(weight: Tensor) -> bool:
    """Reads the values again only if something has asked to write to them.

    Version counters miss a change through `.data`. But PyTorch takes the copy-on-write mark off a
    storage before any write, and copies nothing if the storage has no other owner.
    """
    storage, view = weight.untyped_storage(), (weight.shape, weight.stride(), weight.dtype)
    captures = weight.is_cuda and torch.cuda.is_current_stream_capturing()
    last = _readings.get(storage)
    if last is not None and last.view == view and is_copy_on_write(weight):
        if last.is_standard and (captures or last.was_touched):
            _assert_unchanged(weight)
        return last.is_standard
    if captures:
        return False
    is_standard = _read(weight)
    if storage.nbytes() == weight.nbytes:  # other tensors' memory is not ours to mark
        _readings[storage] = _Reading(view, is_standard, last is not None)
        with suppress(RuntimeError):  # memory that processes share takes no mark
            lazy_clone(weight.detach())
    return is_standard


def _holds_bank_in_export(weight: Tensor) -> bool:
    """Reads the tensor that the fake one was made from, and has the program check it each time."""
    if not (torch.compiler.is_exporting() and isinstance(weight, FakeTensor)):
        return False
    converter = weight.fake_mode.fake_tensor_converter
    sources = converter.meta_converter.describer.lookup_tensor.items()
    real = next((x for x, key in sources if converter.tensor_memo.get(key) is weight), None)
    if real is None or is_fake(real) or real.is_meta or not _read(real):
        return False
    _assert_unchanged(weight)
    return True
