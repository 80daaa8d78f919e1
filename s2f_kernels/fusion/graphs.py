"""Under torch.compile: the graph that Dynamo captures of a forward is run under a tape.

Dynamo's guards see edits to the forward, as for any model. The back end gets a graph with one call,
and as it traces that call, the tape puts our operators in place of the calls that it recognises.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy

from s2f_kernels._torch import constant_under_compile, graph_under_capture, is_fake, tree_leaves
from s2f_kernels.fused import SelfFusing
from s2f_kernels.fusion.rules.bank import holds_bank, vouched_for
from s2f_kernels.fusion.tape.tape import Tape
from s2f_kernels.ops.dispatch import uncompiled
from s2f_kernels.ops.srm.bank import FILTERS


def compiled(model: nn.Module, forward: Callable[[], Any], eager: Callable[[], Any]) -> Any:
    """`forward` in the graph that Dynamo is capturing, or `eager` if that graph would break."""
    if not torch.compiler.is_dynamo_compiling():  # the parts of a broken graph are not claimed
        return _uncompiled_call(eager) if _holds_stem(model) else forward()
    _claim_graph()
    try:
        return forward()
    finally:
        pass  # Dynamo cannot resume in here, so at a break it runs this function as it is


@uncompiled
def _uncompiled_call(function: Callable[[], Any]) -> Any:
    return function()


@uncompiled
def _holds_stem(model: nn.Module) -> bool:
    return isinstance(model, SelfFusing) or _has_stem(
        [x for x in tensors_of(model) if not is_lazy(x)]
    )


def tensors_of(model: nn.Module) -> list[Tensor]:
    attributes = [x for part in model.modules() for x in vars(part).values() if torch.is_tensor(x)]
    return [*model.parameters(), *model.buffers(), *attributes]


@constant_under_compile
def _claim_graph() -> None:
    """Dynamo calls this as it captures, and leaves no trace of it."""
    graph = graph_under_capture()
    # Asked here, since in a traced function torch 2.11 always says that it exports.
    if not (torch.compiler.is_exporting() or isinstance(graph.compiler_fn, _Fusing)):
        graph.compiler_fn = _Fusing(graph.compiler_fn)


class _Fusing(NamedTuple):
    """Stands before the user's back end."""

    backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

    def __call__(self, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        captured = fx.GraphModule(module, copy.deepcopy(module.graph)).forward
        inputs, weights = module.graph.find_nodes(op="placeholder"), _conv_weights(module.graph)
        filters = [
            x
            for x, value in weights.items()
            if _is_like_the_bank(value) and not (value.requires_grad and torch.is_grad_enabled())
        ]
        places = [inputs.index(x) for x in filters if x in inputs and _feeds_only_convs(x)]
        # The graph gets copies of the banks, since taking one's address counts as a change.
        banks = {i: examples[i].detach().clone() for i in places if holds_bank(examples[i])}

        def replay(*args: Any) -> Any:
            vouched_for.update({args[i]: True for i in banks if is_fake(args[i])})
            return Tape(None).watch(lambda: captured(*args))

        is_static = _is_static(module)
        if _has_stem([*weights.values()]) and (not is_static or len(places) < len(filters)):
            return replay
        if not is_static:
            return self.backend(module, examples)
        _make_one_call(module, replay)
        traced = self.backend(module, examples)

        def call(*args: Any) -> Any:
            if not all(holds_bank(args[i]) for i in banks):
                return replay(*args)
            return traced(*(banks.get(i, x) for i, x in enumerate(args)))

        return call


def _is_static(module: fx.GraphModule) -> bool:
    """A tape follows planes by number, so it needs fixed sizes, and all tensors as arguments."""
    from torch.fx.experimental.symbolic_shapes import free_symbols

    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    sized = [x for x in values if isinstance(x, Tensor | torch.SymInt | torch.SymFloat)]
    return not free_symbols(sized) and not module.state_dict()


def _conv_weights(graph: fx.Graph) -> dict[fx.Node, Tensor]:
    convs = graph.find_nodes(op="call_function", target=torch.conv2d)
    weights: list[Any] = [x.args[1] if len(x.args) > 1 else x.kwargs["weight"] for x in convs]
    return {weight: weight.meta["example_value"] for weight in weights}


def _is_like_the_bank(weight: Tensor) -> bool:
    return weight.shape[2:] == (5, 5) and weight.shape[0] % FILTERS == 0


def _has_stem(weights: list[Tensor]) -> bool:
    """Whether they look like SRM's and its conv's. Our kernels then gain more than a compiler."""
    follows = any(x.shape[2:] == (3, 3) and x.shape[1] % FILTERS == 0 for x in weights)
    return follows and any(map(_is_like_the_bank, weights))


def _feeds_only_convs(weight: fx.Node) -> bool:
    return all(user.target is torch.conv2d for user in weight.users)


def _make_one_call(module: fx.GraphModule, function: Callable[..., Any]) -> None:
    """The inputs and the output stay, since back ends read Dynamo's notes on them."""
    graph: Any = module.graph
    output = graph.output_node()
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    with graph.inserting_before(output):
        call = graph.call_function(function, tuple(graph.find_nodes(op="placeholder")))
        results = []
        for place, old in enumerate(output.args[0]):
            results.append(graph.call_function(operator.getitem, (call, place)))
            results[-1].meta = old.meta
    output.args = (tuple(results),)
    for node in reversed(body):
        graph.erase_node(node)
    module.recompile()
