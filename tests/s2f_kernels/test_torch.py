"""A probe for each private name of torch and Triton: it fails when the name's meaning changes."""

import ast
import copy
import inspect
import os
import re
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from s2f_kernels import _torch

ROOT = Path(__file__).parents[2]
aten = torch.ops.aten


def test_each_name_has_a_probe_and_a_user():
    probes = inspect.getsource(sys.modules[__name__])
    users = "".join(path.read_text() for path in sources())
    tree = ast.parse(inspect.getsource(_torch))
    stored = (n for line in tree.body if isinstance(line, ast.Assign) for n in ast.walk(line))
    names = {n.id for n in stored if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names |= {line.name for line in tree.body if isinstance(line, ast.FunctionDef)}
    assert len(names) > 20
    assert not {name for name in names if not re.search(rf"_torch\.{name}\b", probes)}
    assert not {name for name in names if not re.search(rf"\b{name}\b", users)}


def sources():
    found = (
        path for package in ("s2f_kernels", "s2fnet") for path in (ROOT / package).rglob("*.py")
    )
    return [path for path in found if path.name != "_torch.py"]


def private_names(source):
    """Those that are reached from an import of torch or Triton."""
    tree, roots, paths = ast.parse(source), set(), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".")
                if path.partition(".")[0] in ("torch", "triton"):
                    roots.add((alias.asname or alias.name).partition(".")[0])
                    paths.append(path)
    dotted = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    paths += [path for path in dotted if path.partition(".")[0] in roots and "(" not in path]
    return {path for path in paths if re.search(r"\._[^_]", path)}


def test_no_other_module_spells_one():
    assert private_names("from torch import nn as n\nn._x.y") == {"n._x", "n._x.y"}
    assert private_names("from torch._C import a") == {"torch._C.a"}
    assert not {str(p): names for p in sources() if (names := private_names(p.read_text()))}


def test_operators():
    _torch.assert_async(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="our words"):
        _torch.assert_async(torch.tensor(False), "our words")
    x, weight = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    geometry = (1, 1), (1, 1), (1, 1), False, (0, 0), 1
    result = _torch.convolution(x, weight, None, *geometry, False, True, True, False)
    torch.testing.assert_close(result, F.conv2d(x, weight, padding=1))
    switches = [argument.name for argument in aten._convolution.default._schema.arguments[-4:]]
    assert switches == ["benchmark", "deterministic", "cudnn_enabled", "allow_tf32"]


def test_operators_on_lists():
    own, one = [torch.zeros(())], [torch.ones(())]
    _torch.foreach_copy_(own, one)
    _torch.foreach_mul_(own, 8)
    _torch.foreach_sub_(own, one, alpha=3)
    _torch.foreach_lerp_(own, one, 0.25)
    assert own[0] == 4


def test_containers():
    pair = namedtuple("pair", "a b")
    tree = [pair(1, {"x": 2.0})]
    assert _torch.tree_leaves(tree) == [1, 2.0]
    assert _torch.tree_map(str, tree)[0].b == {"x": "2.0"}
    assert _torch.tree_map_only(int, str, tree) == [pair("1", {"x": 2.0})]


def test_the_profiler():
    assert not _torch.is_profiling()
    with torch.profiler.profile(acc_events=True) as profile, _torch.ProfiledRange("ours", []):
        assert _torch.is_profiling()
    assert "ours" in {event.name for event in profile.events()}


class Dispatched(_torch.DispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def test_dispatch_modes():
    x, mode = torch.ones(1), Dispatched()
    _torch.push_dispatch_mode(mode)
    try:
        seen = _torch.dispatch_modes(), _torch.count_dispatch_modes()
        x.neg()
        with _torch.without_dispatch_modes():
            x.neg()
    finally:
        _torch.pop_dispatch_mode()
    assert (seen, mode.calls, _torch.count_dispatch_modes()) == (([mode], 1), 1, 0)


class Watching(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def test_function_modes():
    x, mode = torch.ones(1), Watching()
    with mode:
        with _torch.without_torch_function():
            torch.sin(x)
            with _torch.with_torch_function():
                torch.cos(x)
        assert _torch.function_mode() is _torch.pop_function_mode() is mode
        torch.tan(x)
        _torch.push_function_mode(mode)
        with torch.no_grad():
            pass
    assert mode.seen[:2] == [torch.cos, _torch.set_grad_enabled]


def test_subclasses():
    class Marked(torch.Tensor):
        pass

    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    x = torch.ones(2, 3).mT.as_subclass(Marked)
    with _torch.without_subclass_functions():
        assert type(x + 1) is torch.Tensor
    hollow = _torch.without_data(Hollow, x)
    assert (type(hollow), hollow.shape, hollow.stride()) == (Hollow, x.shape, (1, 3))
    with pytest.raises(RuntimeError, match="data pointer"):
        hollow.data_ptr()


def test_tracers():
    seen = []

    def look(x):
        is_tensor = isinstance(x, torch.Tensor)
        symbolic = is_tensor and _torch.has_symbolic_sizes(x)
        seen.append((_torch.is_recording(), is_tensor and _torch.is_fake(x), symbolic))
        return x + 1

    look(x := torch.ones(2))
    for mode in ("real", "fake", "symbolic"):
        make_fx(look, tracing_mode=mode)(x)
    assert seen == [tuple(place < count for place in range(3)) for count in range(4)]
    torch.fx.symbolic_trace(lambda x: seen.append(_torch.is_fx_tracing()) or x)
    assert (seen[-1], _torch.is_fx_tracing()) == (True, False)


def test_what_an_exported_model_is_given():
    kinds = set()

    class Model(nn.Module):
        def forward(self, x):
            kinds.add(type(x))
            return x + 1

    torch.export.export(Model(), (torch.ones(2),), strict=False)
    assert kinds and kinds <= {_torch.FakeTensor, _torch.FunctionalTensor}  # noqa: PT018


@_torch.constant_under_compile
def _swap_the_compiler():
    _torch.graph_under_capture().compiler_fn = lambda graph, inputs: lambda *_: [torch.tensor(7)]
    return True


def test_dynamo():
    compiled = torch.compile(lambda x: x + _swap_the_compiler(), backend="eager", fullgraph=True)
    assert compiled(torch.tensor(1)) == 7


def test_transforms():
    def look(x):
        with _torch.without_transforms():
            inside = _torch.is_transformed()
        seen.append((_torch.is_transformed(), inside))
        return x

    seen = []
    torch.vmap(look)(torch.ones(2))
    assert seen == [(True, False)]
    x, batched = torch.ones(2, requires_grad=True), []
    (y := x * 2).register_hook(lambda grad: batched.append(_torch.is_batched(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(2))
    assert batched == [False, True, True]
    with forward_ad.dual_level():
        assert _torch.in_forward_mode()
    assert not _torch.in_forward_mode()


def test_autograd():
    class Looking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(_torch.inside_a_function())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(_torch.keeps_graph())
            return grad

    seen = [_torch.inside_a_function()]
    y = Looking.apply(torch.ones((), requires_grad=True))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [False, True, True, False]
    with torch.autograd.graph.saved_tensors_hooks(abs, id):
        assert _torch.saved_tensor_hooks() == (abs, id)
    assert _torch.saved_tensor_hooks() is None


def test_versions_and_memory():
    x = torch.ones(4).add_(1)
    with _torch.keeping_versions(x):
        x.add_(1)
    assert _torch.version_of(x) == 1
    assert _torch.memory_of(x[1:]) == _torch.memory_of(x.data) != _torch.memory_of(x.clone())


def test_a_write_takes_the_copy_on_write_mark_off_and_moves_nothing():
    x = torch.ones(4)
    address = x.data_ptr()
    _torch.lazy_clone(x)
    assert (x.sum(), _torch.is_copy_on_write(x)) == (4, True)
    x.data.zero_()
    assert (_torch.is_copy_on_write(x), x.data_ptr()) == (False, address)


def test_schemas():
    kinds = aten.add, aten.add.Tensor, torch.add
    assert [_torch.is_operator(kind) for kind in kinds] == [True, True, False]
    schema = _torch.schema_of(aten.add_.Tensor)
    assert (schema.name, schema.is_mutable, _torch.schema_of(torch.cond)) == (
        "aten::add_",
        True,
        None,
    )
    x = torch.ones(2, 2)
    assert torch.equal(_torch.decomposition(aten.linear.default)(x, x), 2 * x)
    assert _torch.decomposition(aten.mm.default) is None


def test_kinds_of_layer():
    layers = nn.BatchNorm1d(1), nn.SyncBatchNorm(1), nn.InstanceNorm2d(1), nn.Dropout2d(), nn.ReLU()
    assert [isinstance(layer, _torch.BatchNorm) for layer in layers] == [1, 1, 0, 0, 0]
    assert [isinstance(layer, _torch.NORMS_AND_DROPOUTS) for layer in layers] == [1, 1, 1, 1, 0]


def test_hooks():
    module = nn.ReLU()
    registers = (
        module.register_forward_pre_hook,
        module.register_forward_hook,
        module.register_full_backward_pre_hook,
        module.register_full_backward_hook,
    )
    numbers = [[register(print).id] for register in registers]
    assert [list(hooks) for hooks in _torch.hooks_of(module)] == numbers
    _torch.drop_forward_hooks(twin := copy.copy(module))
    assert [list(hooks) for hooks in _torch.hooks_of(twin)] == [[], [], *numbers[2:]]
    assert [list(hooks) for hooks in _torch.hooks_of(module)] == numbers
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert _torch.has_global_hooks()
        assert not _torch.has_global_hooks()


def test_where_a_module_keeps_its_children_and_its_compiled_code():
    module = nn.Sequential(child := nn.ReLU())
    assert vars(module)[_torch.CHILDREN] == {"0": child}
    wrapper = torch.compile(module, backend="eager")
    assert dict(wrapper.named_children()) == {_torch.COMPILED_CHILD: module}
    module.compile(backend="eager")
    assert vars(module)[_torch.COMPILED_CALL]
    vars(module)[_torch.COMPILED_CALL] = str
    assert module(1) == "1"


def test_process_groups():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert _torch.process_group(dist.group.WORLD.group_name) is dist.group.WORLD
        assert [_torch.ranks_store().compare_set("key", "", v) for v in "ab"] == [b"a", b"a"]
    finally:
        dist.destroy_process_group()


def test_spills(tmp_path):
    (program := tmp_path / "probe.py").write_text("""
import os
os.environ.pop("TRITON_INTERPRET", None)
import torch, triton, triton.language as tl
from s2f_kernels import _torch
from s2f_kernels.ops.tiles import compile_only
from tests.emulation.dry_card import dry_card

@triton.jit
def kernel(x, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    tl.store(x + tl.arange(0, N), values - tl.sum(values))

with dry_card(90):
    for size in (32, 4096):
        x = torch.ones(size)
        compiled = compile_only(kernel, 1, x, x, size, num_warps=1, maxnreg=32)
        print(_torch.spilled_registers(compiled) > 0)
""")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    found = subprocess.check_output([sys.executable, program], env=environment, text=True)
    assert found.split() == ["False", "True"]
