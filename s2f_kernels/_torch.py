"""Every private name of torch and Triton that we use. No other module spells one.

Any of them may change without notice, so tests/s2f_kernels/test_torch.py has a probe for each.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch._functorch import pyfunctorch
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

# Operators.
assert_async = torch._assert_async
convolution = torch._convolution  # it is told for one call whether to use TF32
foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_
foreach_mul_, foreach_sub_ = torch._foreach_mul_, torch._foreach_sub_

# Kinds of layer.
BatchNorm = nn.modules.batchnorm._BatchNorm
NORMS_AND_DROPOUTS = nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd

# Entries of a module's __dict__, and the name of the child in torch.compile's wrapper.
CHILDREN, COMPILED_CALL, COMPILED_CHILD = "_modules", "_compiled_call_impl", "_orig_mod"

# Nested containers.
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only

# The profiler.
is_profiling, ProfiledRange = _C._autograd._profiler_enabled, _C._profiler._RecordFunctionFast

# Modes.
DispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
count_dispatch_modes = _C._len_torch_dispatch_stack
push_dispatch_mode, pop_dispatch_mode = _python_dispatch._push_mode, _python_dispatch._pop_mode
without_dispatch_modes = _python_dispatch._disable_current_modes
function_mode = overrides._get_current_function_mode
push_function_mode, pop_function_mode = overrides._push_mode, overrides._pop_mode
without_torch_function, with_torch_function = _C.DisableTorchFunction, _C._EnableTorchFunction
without_subclass_functions = _C.DisableTorchFunctionSubclass

# Tracers and transforms.
FakeTensor, FunctionalTensor = fake_tensor.FakeTensor, functional_tensor.FunctionalTensor
is_fake, is_fx_tracing = fake_tensor.is_fake, _symbolic_trace.is_fx_symbolic_tracing
is_transformed = _C._are_functorch_transforms_active
without_transforms = pyfunctorch.temporarily_clear_interpreter_stack

# Autograd.
keeping_versions = torch.autograd._unsafe_preserve_version_counter
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
set_grad_enabled = _C._set_grad_enabled  # what a function mode sees of torch.no_grad

# Memory.
is_copy_on_write, lazy_clone = _C._is_cow_tensor, torch._lazy_clone


def is_recording() -> bool:
    """Whether make_fx or fake tensors are at work."""
    modes, keys = _C._get_dispatch_mode, _C._TorchDispatchModeKey
    return modes(keys.PROXY) is not None or modes(keys.FAKE) is not None


def constant_under_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its second-long import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_under_capture() -> Any:
    """Dynamo's. Its `compiler_fn` is what will compile it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def is_batched(x: Tensor) -> bool:
    """Whether vmap has wrapped it, or the older one behind `is_grads_batched`."""
    return _C._functorch.is_batchedtensor(x) or _C._functorch.is_legacy_batchedtensor(x)


def has_symbolic_sizes(x: Tensor) -> bool:
    return x._has_symbolic_sizes_strides


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def inside_a_function() -> bool:
    """Only a custom autograd Function and inference mode turn forward gradients off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensor_hooks() -> Any:
    """A checkpoint sets them."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def version_of(x: Any) -> int:
    """It counts the changes in place."""
    return x._version if isinstance(x, Tensor) and not x.is_inference() else 0


def memory_of(x: Tensor) -> int:
    """The same for tensors that share their storage."""
    return _C._storage_id(x) if _C._has_storage(x) else id(x)


def without_data(kind: type[Tensor], like: Any) -> Any:
    """A tensor of a subclass, with only the shape, strides, dtype and device of `like`."""
    tensor = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )
    _C._set_throw_on_mutable_data_ptr(tensor)  # or C++ would follow a null pointer
    return tensor


def is_operator(func: Any) -> bool:
    """One of torch.ops."""
    return isinstance(func, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def schema_of(func: Any) -> Any:
    """Its `name`, and whether it `is_mutable`. None for an operator of higher order."""
    return func._schema if isinstance(func, torch._ops.OpOverload) else None


def decomposition(func: Any) -> Callable[..., Any] | None:
    """The operator as calls of others, if that is how torch defines it."""
    name, key = func.name(), _C.DispatchKey.CompositeImplicitAutograd
    has_one = _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    return (lambda *args, **kwargs: func._op_dk(key, *args, **kwargs)) if has_one else None


def hooks_of(module: nn.Module) -> tuple[Any, Any, Any, Any]:
    """By number: before and after the forward pass, and before and after the backward pass."""
    own = module.__dict__
    forward = own["_forward_pre_hooks"], own["_forward_hooks"]
    return *forward, own["_backward_pre_hooks"], own["_backward_hooks"]


def drop_forward_hooks(module: nn.Module) -> None:
    """Of this module alone, and not of a copy that shares them."""
    vars(module).update(_forward_pre_hooks=OrderedDict(), _forward_hooks=OrderedDict())


def has_global_hooks() -> bool:
    forward = _module._global_forward_hooks or _module._global_forward_pre_hooks
    return bool(forward or _module._global_backward_hooks or _module._global_backward_pre_hooks)


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def ranks_store() -> Any:
    """The key-value store that the default process group shares."""
    return torch.distributed.distributed_c10d._get_default_store()


def spilled_registers(kernel: Any) -> int:
    """Of a compiled Triton kernel, which this loads. Raises OutOfResources if it does not fit."""
    kernel._init_handles()
    return kernel.n_spills
