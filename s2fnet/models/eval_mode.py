"""A model as it is in eval mode, without touching its mode: another thread may be training it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from s2f_kernels._torch import CHILDREN, NORMS_AND_DROPOUTS
from s2f_kernels.modules import twin_of


def in_eval_mode[Model: nn.Module](model: Model) -> Model:
    """The model itself if it is in eval mode throughout, and else its `eval_twin`."""
    return eval_twin(model) if _is_training(model) else model


def eval_twin[Model: nn.Module](model: Model) -> Model:
    """Copies of the modules, in eval mode. They share the original's tensors and hooks."""
    twin = twin_of(model)
    modules = list(twin.modules())
    if hiding := [m for m in modules if _hides_its_mode(m) and _is_training(m)]:
        raise ValueError(
            f"a {type(hiding[0]).__name__} in the model has a forward set on the instance, so it "
            "cannot run as in eval mode: call model.eval() first"
        )
    for module in modules:
        vars(module)["training"] = False
    return twin


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undoes what passes in train mode do to the buffers, in place or by replacing them."""
    before = [
        (part, name, buffer, buffer.detach().clone())
        for part in model.modules()
        for name, buffer in part.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for part, name, buffer, value in before:
            buffer.detach().copy_(value)
            setattr(part, name, buffer)


def _is_training(module: nn.Module) -> bool:
    children = vars(module)[CHILDREN].values()
    return module.training or any(c is not None and _is_training(c) for c in children)


def _hides_its_mode(module: nn.Module) -> bool:
    """Whether a copy could still reach the original's mode, through a closure."""
    return "forward" in vars(module) and any(
        isinstance(part, NORMS_AND_DROPOUTS) for part in module.modules()
    )
