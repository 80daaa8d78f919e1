"""What every operator promises, checked by one tester over operator, back end, dtype and layout."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from s2f_kernels.cases import CASES, Size, errors, gradients
from s2f_kernels.ops.comparison import relative_error, tolerances
from s2f_kernels.ops.spectral_energy.sizes import SIDES
from tests.backends import ALL, CUDA, KERNELS, LOWER_LEVELS, REAL, on
from tests.s2f_kernels.ops.capture import replayed_and_eager
from tests.s2f_kernels.ops.differences import assert_derivative

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
HALVES = [torch.bfloat16, torch.float16]


def assert_matches(case, inputs):
    (forward, backward), limits = errors(case, inputs), tolerances(inputs[0].dtype)
    assert forward <= limits[0]
    assert backward <= limits[1]


def relaid(x, layout):
    x = x.detach()
    if layout == "channels_last" and x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    elif layout == "transposed" and x.ndim > 1:
        x = x.mT.contiguous().mT
    elif layout == "sliced":  # also off every alignment
        room = x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 1), torch.nan)
        x = room[..., 1::2].copy_(x)
    elif layout == "offset":
        x = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    elif layout == "expanded":
        x = x[:1].expand_as(x)
    return x.requires_grad_()


@on(ALL)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_matches_the_float64_reference(case, device, dtype):
    inputs = case.inputs(dtype, device)
    assert_matches(case, inputs)
    assert case.run(*inputs)[0].dtype == case.run_reference(*inputs)[0].dtype


@on(REAL)
@pytest.mark.parametrize("layout", ["channels_last", "transposed", "sliced", "offset", "expanded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_strides(case, device, layout, dtype):
    assert_matches(case, [relaid(x, layout) for x in case.inputs(dtype, device)])


@on(["emulated", *LOWER_LEVELS])
def test_mixed_strides(case, device):
    layouts = ["channels_last" if "energy" not in case.name else "offset", "sliced", "transposed"]
    inputs = case.inputs(torch.float32, device)
    assert_matches(case, [relaid(x, layouts[i % 3]) for i, x in enumerate(inputs)])


@on(["cpu", *LOWER_LEVELS, "stock"])
@settings(max_examples=12)
@given(
    st.builds(Size, st.integers(1, 3), st.integers(1, 35), st.integers(1, 21), st.integers(1, 140)),
    st.integers(1, 5),
)
def test_any_size_and_thread_count(case, device, size, threads):
    if case.name in ("srm", "srm_conv"):
        size = size._replace(channels=size.channels % 4 + 1)
    if "energy" in case.name and size.width % 2:
        size = size._replace(height=SIDES[size.height], width=SIDES[size.width // 4])
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches(case, case.inputs(torch.float32, device, size))
    finally:
        torch.set_num_threads(before)


@on(KERNELS)
@pytest.mark.parametrize("size", [Size(1, 2, 1, 1), Size(1, 1, 2, 67), Size(1, 1, 9, 2)], ids=str)
def test_thin_images(case, device, size):
    assert_matches(case, case.inputs(torch.float32, device, size))


@on(REAL)
@pytest.mark.parametrize("size", [Size(3, 35, 37, 131), Size(2, 32, 256, 256)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_tiles(case, device, size, dtype):
    if case.name in ("srm", "srm_conv"):
        size = size._replace(channels=3)
    assert_matches(case, case.inputs(dtype, device, size))


@on([*KERNELS, "stock"])
def test_empty_batch(case, device):
    inputs = case.inputs(torch.float32, device, case.size._replace(batch=0))
    outputs = case.run(*inputs)
    assert [o.shape for o in outputs] == [o.shape for o in case.run_reference(*inputs)]
    assert not any(tensor.any() for tensor in (*outputs, *gradients(outputs, inputs)))


@on(KERNELS)
def test_nan_spreads_as_in_the_reference(case, device):
    inputs = [x.detach() for x in case.inputs(torch.float32, device)]
    inputs[0][0, 1, 2, 3] = torch.nan
    expected = case.run_reference(*(x.cpu().double() for x in inputs))
    assert expected[0].isnan().any()
    for result, wanted in zip(case.run(*inputs), expected, strict=True):
        assert torch.equal(result.isnan().cpu(), wanted.isnan())
        assert relative_error(result.nan_to_num(), wanted.nan_to_num()) <= 1e-5


@on(REAL)
def test_each_input_alone_gets_its_gradient(case, device):
    inputs = case.inputs(torch.float32, device)
    for wanted in range(len(inputs)):
        assert_matches(case, [x.detach().requires_grad_(i == wanted) for i, x in enumerate(inputs)])


@on(REAL)
def test_repeats_bit_for_bit(case, device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    inputs = case.inputs(torch.float32, device, case.size._replace(batch=7))
    torch.use_deterministic_algorithms(True)  # `device` restores it
    runs = [(*(out := case.run(*inputs)), *gradients(out, inputs)) for _ in range(4)]
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


@on(REAL)
def test_gradcheck_in_float64_which_takes_stock_pytorch(case, device):
    inputs = case.inputs(torch.float64, device, Size(2, 2, 6, 7))
    if case.name == "texture_diversity":
        assert not case.run(*inputs)[0].requires_grad
        return
    assert torch.autograd.gradcheck(case.run, inputs, fast_mode=True, nondet_tol=1e-12)


@on(KERNELS)
def test_backward_is_the_derivative_of_the_kernels_own_forward(case, device):
    inputs = case.inputs(torch.float32, device)
    if case.name != "texture_diversity":
        # A small step keeps the patches' ranks. srm and srm_conv are linear in each input.
        assert_derivative(lambda: case.run(*inputs), inputs, 1e-3 if case.name == "smash" else 2e-2)


@on(REAL)
@pytest.mark.parametrize("way", ["torch.func", "dual tensors"])
def test_tangents_are_right(case, device, way):
    inputs = tuple(x.detach() for x in case.inputs(torch.float32, device))
    tangents = tuple(torch.randn_like(x) for x in inputs)
    (expected,) = torch.func.jvp(case.run_reference, inputs, tangents)[1]
    if way == "torch.func":
        (tangent,) = torch.func.jvp(case.run, inputs, tangents)[1]
    else:
        with forward_ad.dual_level():
            (result,) = case.run(*map(forward_ad.make_dual, inputs, tangents))
            tangent = forward_ad.unpack_dual(result).tangent
    if case.name == "texture_diversity":
        assert tangent is None or not tangent.any()
    else:
        assert relative_error(tangent, expected) <= 1e-4


@on(REAL)
def test_a_graph_that_holds_our_operator_refuses_tangents(case, device):
    inputs = tuple(x.detach() for x in case.inputs(torch.float32, device))
    graph = make_fx(lambda *x: case.run(*x))(*inputs)
    with pytest.raises(RuntimeError, match="no forward-mode derivative: use s2f_kernels"):
        torch.func.jvp(graph, inputs, inputs)


@on(REAL)
def test_second_derivative_is_right_or_an_error(case, device):
    def second(run, inputs):
        loss = sum(out.square().sum() for out in run(*inputs))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), inputs[0])[0]

    inputs = case.inputs(torch.float32, device)
    if case.name in ("smash", "srm"):
        assert relative_error(second(case.run, inputs), second(case.run_reference, inputs)) < 1e-4
    else:
        with pytest.raises(RuntimeError, match=r"has no derivative|does not require grad"):
            second(case.run, inputs)


class RecordOurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "s2f_kernels":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


@on(REAL)
def test_opcheck(case, device):
    inputs = case.inputs(torch.float32, device)
    with RecordOurCalls() as record:
        gradients(case.run(*inputs), inputs)
    assert record.calls
    for op, args in record.calls:
        forward = "backward" not in op.name() and "diversity" not in op.name()
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, forward=forward: t.detach().requires_grad_(forward and t.is_floating_point()),
            args,
        )
        assert set(torch.library.opcheck(op, leaves).values()) == {"SUCCESS"}


@on(REAL)
def test_compiles_to_one_graph(case, device):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, backend="aot_eager")
    for batch in (2, 3):  # the second makes the batch dynamic
        inputs = case.inputs(torch.float32, device, case.size._replace(batch=batch))
        assert_matches(
            case._replace(
                call=lambda f, *x: (compiled if f is case.operator else case.call)(f, *x)
            ),
            inputs,
        )


def test_exports_for_every_batch_size(case):
    class Caller(torch.nn.Module):
        def forward(self, inputs):
            return case.run(*inputs)

    def inputs(batch):
        return [
            x.detach() for x in case.inputs(torch.float32, "cpu", case.size._replace(batch=batch))
        ]

    shapes = [{0: torch.export.Dim("batch")}] + [None] * (len(inputs(3)) - 1)
    program = torch.export.export(Caller(), (inputs(3),), dynamic_shapes=[shapes]).module()
    for batch in (1, 7):
        assert torch.equal(program(inputs(batch))[0], case.run(*inputs(batch))[0])


@on(REAL)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast(case, device, dtype):
    inputs = case.inputs(torch.float32, device)
    expected = case.run_reference(*(x.double() for x in inputs))
    with torch.autocast(device, dtype):
        results = case.run(*inputs)
        grads = gradients(results, inputs)
    assert results[0].dtype == (dtype if "srm" in case.name else torch.float32)
    assert all(relative_error(*pair) <= 1e-2 for pair in zip(results, expected, strict=True))
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)


@on(REAL)
def test_inference_mode(case, device):
    expected = case.run(*case.inputs(torch.float32, device))
    with torch.inference_mode():
        results = case.run(*(x.detach() for x in case.inputs(torch.float32, device)))
    assert all(torch.equal(*pair) for pair in zip(results, expected, strict=True))


@on(REAL)
def test_more_than_65535_planes(case, device):
    side = 64 if "energy" in case.name else 2
    channels = 2
    few = case.inputs(torch.bfloat16, device, Size(1, channels, side, side))
    batch = 66_000 // channels
    per_image = [x.shape[0] == 1 for x in few]
    many = [
        x.detach().expand(batch, *x.shape[1:]) if own else x
        for x, own in zip(few, per_image, strict=True)
    ]
    with torch.no_grad():
        result, expected = case.run(*many)[0], case.run(*few)[0]
    assert relative_error(result[-1], expected[0]) <= 1e-2
    assert relative_error(result.sum(0, dtype=torch.float64) / batch, expected[0]) <= 1e-2


@on(REAL)
@pytest.mark.huge
def test_offsets_beyond_32_bits(case, device):
    """The second image lies 2**31 elements after the first. Untouched pages cost no host memory."""
    inputs = case.inputs(torch.bfloat16, device, case.size._replace(batch=2))
    x = inputs[0].detach()
    far = x.new_empty(2**31 + 64 + x[0].numel()).as_strided(x.shape, (2**31 + 64, *x.stride()[1:]))
    results = case.run(far.copy_(x), *inputs[1:])
    assert all(torch.equal(*pair) for pair in zip(results, case.run(*inputs), strict=True))


@on([CUDA])
@pytest.mark.streams
def test_side_stream_and_graph_capture(case, device):
    def step():
        outputs = case.run(*inputs)
        if not outputs[0].requires_grad:
            return outputs
        return (*outputs, *torch.autograd.grad(sum(o.float().sum() for o in outputs), inputs))

    with torch.cuda.stream(torch.cuda.Stream()):
        inputs = case.inputs(torch.float32, device)
        captured, expected = replayed_and_eager(step, lambda: inputs[0].copy_(inputs[0].flip(3)))
    assert all(relative_error(*pair) <= 1e-5 for pair in zip(captured, expected, strict=True))
