"""A fused model gives the unfused result where its code acts behind PyTorch's back."""

import ctypes
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from s2f_kernels.cases import relative_error
from s2f_kernels.ops import spare
from s2f_kernels.reference import SRM_WEIGHT
from tests.s2f_kernels.fusion.fusing import assert_same_calls, steps_of, with_twin

pytestmark = pytest.mark.filterwarnings("error:fuse found nothing")


def layer(inputs, in_place=False):
    return nn.Sequential(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(in_place))


class Layers(nn.Module):
    """Its forward is `body(self, x)`. The SRM stem makes it worth watching on every call."""

    def __init__(self, body, in_place=False):
        super().__init__()
        self.register_buffer("bank", SRM_WEIGHT.clone())
        self.body, self.first, self.second = body, layer(30, in_place), layer(32, in_place)

    def stem(self, x):
        return self.first(F.conv2d(x, self.bank, padding=2))

    def forward(self, x):
        return self.body(self, x)


def planes():
    return torch.randn(2, 1, 24, 24)


def prune(y):
    y.data[:, ::2] = 0


def prune_by_size(y):
    y.data[:, y.mean((0, 2, 3)).argsort()[:16]] = 0


def lift(y):
    y.data.add_(0.5)


def prune_a_view(y):
    y.flatten(0, 1).data[::3] = 0


def prune_in_numpy(y):
    y.detach().numpy()[:, ::2] = 0


@settings(max_examples=20)
@given(
    st.sampled_from([prune, prune_by_size, lift, prune_a_view, prune_in_numpy]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_a_relus_output_that_is_changed_through_data(change, in_place, training, is_last):
    def body(model, x):
        y = model.stem(x)
        change(y := model.second(y) if is_last else y)
        return F.avg_pool2d(y, 3, 2, 1) if is_last else model.second(y)

    torch.manual_seed(0)
    plain, fused = with_twin(Layers(body, in_place).train(training))
    assert_same_calls(plain, fused, planes())
    assert "stem" in steps_of(fused, planes())


def test_a_look_through_data_keeps_our_backward_pass():
    def body(model, x):
        model.largest = (y := model.stem(x)).data.max()
        return y

    _, fused = with_twin(Layers(body))
    assert "stem_backward" in steps_of(lambda x: fused(x).sum().backward(), planes())


@pytest.mark.parametrize("with_grad", [False, True])
@pytest.mark.parametrize("shared_by", ["from_numpy", "numpy"])
@pytest.mark.parametrize("channels", [1, 32])
def test_a_numpy_buffer_that_is_refilled_for_each_tile(channels, shared_by, with_grad):
    def body(model, x):
        tile, results = torch.empty(2, channels, 24, 24), []
        buffer = tile.numpy() if shared_by == "numpy" else np.empty(tile.shape, np.float32)
        for power in (1, 2, 3):
            buffer[:] = x.numpy() ** power
            own = tile if shared_by == "numpy" else torch.from_numpy(buffer)
            results.append(model.stem(own) if channels == 1 else model.second(own))
        return [*results, model.stem(x)]

    plain, fused = with_twin(Layers(body).eval())
    with torch.set_grad_enabled(with_grad):
        assert_same_calls(plain, fused, planes())
        assert steps_of(fused, planes()).count("stem") == (4 if channels == 1 else 1)


def test_a_weight_and_statistics_that_numpy_shares():
    def body(model, x):
        y, seen = model.stem(x), torch.tensor(model.mean.tolist())
        model.taps *= 0.5
        return y, seen

    models = with_twin(Layers(body))
    for model in models:
        model.taps = model.first[0].weight.detach().numpy()
        model.mean = model.first[1].running_mean.numpy()
    with torch.no_grad():
        assert_same_calls(*models, planes())


def test_a_weight_that_numpy_has_seen_is_still_fused():
    plain, fused = with_twin(Layers(lambda model, x: model.second(model.stem(x))))
    for weight in fused.parameters():
        weight.detach().numpy()
    assert_same_calls(plain, fused, planes())
    assert {"stem", "norm_conv"} <= {*steps_of(fused, planes())}


@pytest.mark.parametrize("training", [False, True])
def test_a_feature_that_is_kept_before_an_exception(training):
    def body(model, x):
        model.feature, model.others = model.stem(x), [model.stem(x.flip(3))]
        raise StopIteration

    models = with_twin(Layers(body).train(training))
    for model, x in zip(models, planes().repeat(2, 1, 1, 1, 1), strict=True):
        with pytest.raises(StopIteration), torch.no_grad():
            model(x)
        x.data.zero_()
    plain, fused = models
    assert type(fused.feature) is torch.Tensor
    for ours, theirs in ((fused.feature, plain.feature), (fused.others[0], plain.others[0])):
        torch.testing.assert_close(ours + 0, theirs, rtol=1e-4, atol=1e-4)


def through_dlpack(tile):
    array = np.from_dlpack(tile)
    return lambda source: np.copyto(array, source.numpy())


def through_its_address(tile):
    address = tile.data_ptr()
    return lambda source: ctypes.memmove(address, source.numpy().ctypes.data, source.nbytes)


def through_its_storage(tile):
    storage = tile.untyped_storage()
    return lambda source: storage.copy_(source.untyped_storage())


@pytest.mark.parametrize("writer", [through_dlpack, through_its_address, through_its_storage])
def test_other_ways_to_refill_a_tile_that_the_first_call_makes(writer):
    def body(model, x):
        if not hasattr(model, "tile"):
            model.tile = torch.empty_like(x)
            model.write = writer(model.tile)
        return [(model.write(x**power), model.stem(model.tile))[1] for power in (1, 2, 3)]

    with torch.no_grad():
        assert_same_calls(*with_twin(Layers(body).eval()), planes())


@pytest.mark.parametrize("is_refilled", [False, True])
def test_a_large_output_of_ours_counts_as_shared_only_once_it_is(is_refilled):
    """Its memory cannot be resized, as NumPy's cannot."""

    def body(model, x):
        model.size = (y := model.stem(x)).sum()
        array = y.numpy() if is_refilled else np.empty(1)
        z = model.second(y)
        array[:] = 0
        return z

    plain, fused = with_twin(Layers(body))
    with mock.patch.object(spare, "_LEAST_BYTES", 0), torch.set_grad_enabled(not is_refilled):
        assert_same_calls(plain, fused, planes())
        assert "norm_conv" in steps_of(fused, planes())


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("name", ["scale", "node", "tape", "actual", "kept", "stays"])
def test_an_attribute_on_a_layers_output(name, computed):
    def body(model, x):
        y = model.stem(x)
        assert not hasattr(y, name)
        setattr(y, name, 4)
        y.spare = 1
        model.size = y.sum() if computed else None
        setattr(y, name, 2 * getattr(y, name))
        del y.spare
        return y

    for model in with_twin(Layers(body)):
        assert vars(model(planes())) == {name: 8}


def test_features_in_lists_dicts_and_buffers_are_plain_tensors_afterwards():
    def body(model, x):
        model.listed, model.named = [y := model.stem(x)], {"y": y}
        model.register_buffer("last", y)
        return model.second(y)

    _, fused = with_twin(Layers(body))
    fused(planes())
    assert fused.listed[0] is fused.named["y"] is fused.last
    assert type(fused.last) is torch.Tensor


@pytest.mark.parametrize("depth", range(4))
def test_a_vectorised_jacobian_wherever_the_fused_part_ends(depth):
    def body(model, x):
        y = model.first[:depth](F.conv2d(x, model.bank, padding=2))
        return y.square().mean((1, 2, 3))

    def by_vmap(model, x):
        y = model(x.requires_grad_())
        return torch.vmap(lambda row: torch.autograd.grad(y, x, row)[0])(torch.eye(2))

    models, x = with_twin(Layers(body).eval()), planes()
    for jacobian in (partial(torch.autograd.functional.jacobian, vectorize=True), by_vmap):
        assert relative_error(*(jacobian(model, x) for model in models)) < 1e-4


def test_a_gradient_through_a_kept_feature_has_no_silent_second_derivative():
    def body(model, x):
        model.feature = y = model.stem(x)
        return model.second(y).sum() + y.square().sum()

    _, fused = with_twin(Layers(body))
    for _ in range(2):
        loss = fused(planes())
        (gradient,) = torch.autograd.grad(loss, fused.feature, create_graph=True)
        for source in (fused.feature, fused.first[0].weight, fused.second[0].weight):
            with pytest.raises(RuntimeError, match="for second derivatives use"):
                torch.autograd.grad(gradient.square().sum(), source, retain_graph=True)
