"""The whole fused pass: each step against its reference, and all against torch's own layers."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from s2f_kernels import reference
from s2f_kernels.cases import Network, Size, gradients
from s2f_kernels.fused import fused_features
from s2f_kernels.nn import channel_gain
from s2f_kernels.ops.comparison import relative_error
from tests.backends import CUDA, KERNELS, LOWER_LEVELS, REAL, on
from tests.kinks import Kinks
from tests.s2f_kernels.ops.capture import replayed_and_eager
from tests.s2f_kernels.ops.differences import assert_derivative
from tests.s2f_kernels.ops.operands import every_step_checked
from tests.s2f_kernels.ops.test_promises import RecordOurCalls

SMALL = Size(2, 6, 7, 9)


def fused(network, views):
    return fused_features(network.wiring(), views)


def layer_by_layer(network, views):
    wiring, branches = network.wiring(), []
    for view, (conv, norm, activation), gate in wiring.branches:
        dtype = conv.weight.dtype
        pixels = reference.normalise(views[:, view], wiring.mean, wiring.std, dtype)
        x = activation(norm(conv(reference.srm(pixels))))
        if gate is not None:
            x = (
                x
                * channel_gain(reference.spectral_energy(x, gate.mask, True), *gate)[
                    ..., None, None
                ]
            )
        branches.append(x)
    x = torch.cat(branches, dim=1)
    for index, stage in enumerate(wiring.stages):
        x = stage(reference.average_pool(x) if index else x)
    return x.mean((2, 3))


def outcome(run, network, views):
    features = run(network, views)
    return [features, *gradients([features], [views, *network.parameters()]), *network.buffers()]


def assert_same(results, expected, tolerance=1e-4):
    """A conv's bias has no gradient under batch statistics, so errors are beside the largest."""
    floor = 1e-3 * max(
        float(value.detach().norm()) for value in expected if value.is_floating_point()
    )
    for result, wanted in zip(results, expected, strict=True):
        error = (result.double() - wanted).norm()
        assert error <= tolerance * max(float(wanted.detach().double().norm()), floor)


def assert_same_as_layers(network, views):
    def by_place(results):
        return {str(place): result.detach().double() for place, result in enumerate(results)}

    def literally():
        return by_place(outcome(layer_by_layer, copy.deepcopy(wide), views))

    wide, results = copy.deepcopy(network).double(), outcome(fused, network, views)
    assert_same(results, Kinks().nearest(literally, by_place(results), 1e-4).values())


def train_and_infer(network, dtype=torch.float32):
    views = network.views()
    with every_step_checked(), torch.autocast(views.device.type, dtype, dtype != torch.float32):
        outcome(fused, network, views)
        with torch.no_grad():
            assert fused(network.eval(), views).dtype == dtype


@on([*KERNELS, *LOWER_LEVELS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_step_matches_its_float64_reference(device, dtype):
    train_and_infer(Network(SMALL).to(device), dtype)


@on(REAL)
@pytest.mark.parametrize("size", [Size(3, 35, 37, 131), Size(2, 32, 128, 128)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_tiles(device, size, dtype):
    train_and_infer(Network(size).to(device), dtype)


@on(["cpu", *LOWER_LEVELS])
@settings(max_examples=15)
@given(
    st.builds(Size, st.integers(2, 3), st.integers(2, 35), st.integers(3, 21), st.integers(3, 140)),
    st.integers(1, 5),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_any_size_and_thread_count(device, size, threads, dtype):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        train_and_infer(
            Network(size._replace(height=64, width=64) if size.width < 9 else size), dtype
        )
    finally:
        torch.set_num_threads(before)


@on(REAL)
@pytest.mark.parametrize("training", [True, False])
def test_the_steps_add_up_to_the_layers(device, training):
    network = Network(SMALL).to(device).train(training)
    assert_same_as_layers(network, network.views().float().requires_grad_())


@settings(max_examples=40)
@given(st.randoms())
def test_any_parameters_and_statistics_frozen(random):
    depths = [random.randint(1, 3) for _ in range(random.randint(1, 3))]
    network = Network(SMALL, depths, random.sample(["paper", "release"], random.randint(0, 2)))
    chance, parameters = random.choice([0.1, 0.5]), list(network.parameters())
    for parameter in parameters:
        parameter.requires_grad_(random.random() < chance)
    random.choice(parameters).requires_grad_()
    for module in network.modules():
        module.training = random.random() < 0.7
    assert_same_as_layers(network, network.views())


@on(REAL)
def test_backward_is_the_derivative_of_the_kernels_own_forward(device):
    network = Network(Size(2, 6, 64, 64)).to(device)
    views = network.views()
    wanted = [
        p for name, p in network.named_parameters() if not name.endswith(("0.bias", "3.bias"))
    ]
    for parameter in wanted:
        step = 2e-3 * float(parameter.detach().std()) if parameter.ndim != 3 else 0.1
        if parameter is network.gains[1]:
            step *= 10  # or it would move the output by little more than float32's rounding
        assert_derivative(lambda: [fused(network, views)], [parameter], step, tolerance=3e-2)


@on(KERNELS)
def test_a_mean_of_a_thousand_deviations_costs_no_more_digits_than_in_stock_pytorch(device):
    network = Network(Size(2, 6, 12, 20), variants=()).to(device)
    with torch.no_grad():
        network.stages[0][1].bias[0] = 1e3
        network.stages[0][3].weight[:, 0] = 0
        network.stages[0][3].weight[0, 0, 1, 1] = 1
    views = network.views()
    expected = layer_by_layer(copy.deepcopy(network).double(), views)
    assert relative_error(fused(network, views), expected) <= 1e-4


@on(KERNELS)
def test_empty_batch(device):
    network = Network(SMALL._replace(batch=0)).to(device)
    before = copy.deepcopy(network)
    features, *rest = outcome(fused, network, network.views())
    assert features.shape == (0, 6)
    assert not any(gradient.any() for gradient in rest[: len(list(network.parameters()))])
    assert torch.equal(network.stems[0][1].running_var, before.stems[0][1].running_var)


@on(KERNELS)
def test_nan_stays_in_its_image_under_running_statistics(device):
    network = Network(SMALL).to(device).eval()
    views = network.views().float()
    views[0, 1, 2, 3, 4] = torch.nan
    with torch.no_grad():
        result, expected = fused(network, views), layer_by_layer(network, views)
    assert result[0].isnan().all()
    assert relative_error(result[1], expected[1]) <= 1e-5


@on(REAL)
def test_repeats_bit_for_bit(device):
    network = Network(Size(5, 32, 64, 64)).to(device)
    runs = [outcome(fused, copy.deepcopy(network), network.views()) for _ in range(3)]
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


@on(REAL)
def test_weights_and_views_of_any_strides(device):
    network = Network(SMALL).to(device, memory_format=torch.channels_last)
    views = network.views().permute(0, 1, 3, 4, 2).contiguous().permute(0, 1, 4, 2, 3)
    assert_same_as_layers(network, views)


@on(KERNELS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_saved_tensors_may_come_back_in_another_layout(device, layout):
    """As they do from save_on_cpu(pin_memory=True)."""

    def relaid(tensor):
        return tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor

    network = Network(SMALL, depths=(2,)).to(device)
    expected = outcome(layer_by_layer, copy.deepcopy(network).double(), network.views())
    with torch.autograd.graph.saved_tensors_hooks(relaid, lambda tensor: tensor):
        assert_same(outcome(fused, network, network.views()), expected)


@on(REAL)
def test_a_retained_graph_gives_its_gradients_twice(device):
    network = Network(SMALL).to(device)
    loss, parameters = fused(network, network.views()).square().sum(), list(network.parameters())
    first = torch.autograd.grad(loss, parameters, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, parameters)))
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@on(REAL)
def test_a_second_derivative_is_an_error_that_names_the_way_out(device):
    network = Network(SMALL).to(device)
    views = network.views().float().requires_grad_()
    (grad,) = torch.autograd.grad(fused(network, views).sum(), views, create_graph=True)
    with pytest.raises(RuntimeError, match=r"has no derivative.*fused=False"):
        grad.square().sum().backward()


def test_a_weight_changed_before_the_backward_pass_is_an_error():
    network = Network(SMALL)
    loss = fused(network, network.views()).sum()
    network.stages[0][3].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda n: n.stages[0].__setitem__(1, torch.nn.BatchNorm2d(5)),
            r"BatchNorm's weight \(conv 3",
        ),
        (
            lambda n: n.stages[1].__setitem__(0, torch.nn.Conv2d(5, 6, 3)),
            r"weight \(conv 5.*\[6, 6, 3, 3\]",
        ),
        (lambda n: n.masks.__setitem__(0, torch.zeros(4, 7, 9)), "LFA's mask"),
        (lambda n: n.gains.__setitem__(1, torch.zeros(2)), r"LFA's weight.*shape \[6\]"),
        (lambda n: n.stems[1][1].to("meta"), "must be on the input's device"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(edit, message):
    network = Network(SMALL)
    edit(network)
    with pytest.raises(ValueError, match=message):
        fused(network, network.views())


@on(REAL)
@pytest.mark.parametrize("training", [True, False])
def test_compiles_to_one_graph_for_every_batch(device, training):
    torch.compiler.reset()
    compiled, network = torch.compile(fused, fullgraph=True, backend="aot_eager"), Network(SMALL)
    network.stems[1] = network.stems[0]  # as in PatchCraft, one BatchNorm changes twice
    twin = copy.deepcopy(network.to(device).train(training))
    for batch in (2, 3, 5):
        views = torch.randint(256, (batch, 2, 3, 7, 9), dtype=torch.uint8, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if batch == 5 else "default"):
            assert_same(outcome(compiled, network, views), outcome(fused, twin, views), 1e-6)


@on(REAL)
def test_opcheck(device, monkeypatch):
    monkeypatch.setattr("s2f_kernels.ops.fused_pass.traced.is_traced", lambda x: True)
    network = Network(SMALL).to(device)
    with RecordOurCalls() as record:
        outcome(fused, network, network.views())
    assert len(record.calls) == 4
    for op, args in record.calls:
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, op=op: t.detach().requires_grad_(
                t.requires_grad and "backward" not in op.name()
            ),
            args,
        )
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        assert set(torch.library.opcheck(op, leaves, test_utils=checks).values()) == {"SUCCESS"}


def test_other_tracers_record_the_pass_and_not_its_result():
    network = Network(SMALL).eval().requires_grad_(False)
    graph, other = make_fx(lambda x: fused(network, x))(network.views()), network.views().flip(4)
    assert torch.equal(graph(other), fused(network, other))


@on(REAL)
def test_more_than_65535_planes(device):
    network = Network(Size(1, 32, 2, 2)).to(device).eval()
    views = network.views()
    with torch.no_grad():
        result, expected = fused(network, views.expand(2100, -1, -1, -1, -1)), fused(network, views)
    assert relative_error(result, expected.expand_as(result)) <= 1e-6


@on([CUDA])
@pytest.mark.huge
def test_activations_beyond_32_bits(device):
    network = Network(Size(1, 32, 256, 256), depths=(1, 1)).to(device)
    views = network.views()

    def mean_outcome(batch):
        with torch.autocast(device, torch.bfloat16):
            features = fused(network, views.expand(batch, -1, -1, -1, -1))
        weights = [p for p in network.parameters() if p.ndim > 1]
        return features[-1], *torch.autograd.grad(features.float().square().mean(), weights)

    assert max(map(relative_error, mean_outcome(1030), mean_outcome(1))) <= 0.1  # ReLUs flip


@on([CUDA])
@pytest.mark.streams
def test_side_stream_and_graph_capture(device):
    def step():
        features = fused(network, views)
        return features, *torch.autograd.grad(features.square().sum(), list(network.parameters()))

    with torch.cuda.stream(torch.cuda.Stream()):
        network = Network(Size(2, 32, 64, 64)).to(device)
        views = network.views()
        captured, expected = replayed_and_eager(step, lambda: views.copy_(views.flip(4)))
    assert_same(captured, expected, 1e-5)
