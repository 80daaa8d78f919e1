import threading
from functools import partial

import torch
from torch import nn

from s2f_kernels.modules import out_of_compile, twin_of, unparallel, unwrapped


def compiled(module):
    return torch.compile(module, backend="eager")


def test_wrappers_come_off_in_any_order():
    model = nn.ModuleDict({"module": nn.ReLU()})
    wrapped = compiled(parallel := nn.DataParallel(inner := compiled(model)))
    assert (out_of_compile(wrapped), unparallel(parallel)) == (parallel, inner)
    assert unwrapped(wrapped) is unwrapped(model) is model


def test_a_twin_shares_the_tensors_and_never_calls_the_original():
    layer = nn.Linear(2, 2)
    layer.forward = partial(lambda module, x: x * module.training, layer)
    model = nn.Sequential(layer, compiled(layer))
    model.lock = threading.Lock()
    model.compile(backend="eager")
    twin = twin_of(model).eval()
    assert twin[0] is twin[1] is not layer
    assert twin[0].weight is layer.weight
    assert layer.training
    assert not twin(torch.ones(2)).any()
