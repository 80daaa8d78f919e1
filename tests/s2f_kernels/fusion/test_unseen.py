"""A fused model gives the unfused result where its code acts behind PyTorch's back."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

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


@pytest.mark.parametrize("computed", [False, True])
def test_an_attribute_on_a_layers_output(computed):
    def body(model, x):
        y = model.stem(x)
        model.size = y.sum() if computed else None
        y.scale = 8
        return y

    for model in with_twin(Layers(body)):
        assert vars(model(planes())) == {"scale": 8}
