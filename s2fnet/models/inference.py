"""The one loop that runs a model over batches of views.

`model.predict`, `predict_files`, `evaluate`, validation and the plots all go through it. It changes
nothing that another thread could see.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from s2fnet.data.batch import Batch
from s2fnet.models.eval_mode import in_eval_mode
from s2fnet.runtime.devices import made_current
from s2fnet.runtime.forks import protect_forked_children
from s2fnet.runtime.precision import autocast, float32_mode
from s2fnet.runtime.settings import Precision

Output = Callable[[Any, Tensor], Tensor]  # from a model and views


def logits_of(model: nn.Module, views: Tensor) -> Tensor:
    """[B], from a model that returns [B,1] or [B]."""
    logits, count = model(views), len(views)
    if not isinstance(logits, Tensor) or logits.shape not in ((count, 1), (count,)):
        found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(f"the model must return a logit per image, [{count}, 1], got {found}")
    return logits.squeeze(1) if logits.ndim == 2 else logits


def runs_fused(model: Any, device: torch.device) -> bool:
    """False for a user's own module, which may call torch's layers."""
    return hasattr(model, "runs_fused") and model.runs_fused(device)


def device_of(model: nn.Module) -> torch.device:
    if (parameter := next(model.parameters(), None)) is None:
        raise ValueError(f"the model, a {type(model).__name__}, has no parameters")
    return parameter.device


def infer(
    model: Any,
    batches: Iterable[Batch],
    name_of: Callable[[int], str],
    precision: Precision = "fp32",
    output: Output = logits_of,
    pad_to: int = 0,
) -> Generator[Batch, None, None]:
    """The batches, with each image's `output` in place of its views, in float64 on the CPU.

    The model runs where its weights are, as in eval mode, on at least `pad_to` views at a time.
    """
    protect_forked_children()
    device = device_of(model)
    on_gpu = device.type == "cuda"

    def launch(batch: Batch) -> tuple[Batch, torch.Event | None]:
        if not batch.indices:
            return batch, None
        evaluating = in_eval_mode(model)
        exact = float32_mode(precision, device, runs_fused(evaluating, device))
        with made_current(device), torch.no_grad():
            views = batch.data.to(device, non_blocking=True)
            if len(views) < pad_to:
                views = torch.cat([views, views.new_zeros(pad_to - len(views), *views.shape[1:])])
            with exact, autocast(precision, device):
                values = output(evaluating, views)
            data = values[: len(batch.indices)].to("cpu", non_blocking=on_gpu)
            copied = torch.cuda.current_stream(device).record_event() if on_gpu else None
        return batch._replace(data=data), copied

    def collect(batch: Batch, copied: torch.Event | None) -> Batch:
        if copied is not None:
            copied.synchronize()
        if not batch.data.isfinite().all():
            name = name_of(batch.indices[int((~batch.data.isfinite()).nonzero()[0, 0])])
            raise FloatingPointError(
                f"the model's output for {name} is not finite at precision {precision}"
            )
        return batch._replace(data=batch.data.double())

    running = []
    for batch in batches:
        running.append(launch(batch))
        if len(running) > on_gpu:  # a GPU gets its next batch before we wait for the last
            yield collect(*running.pop(0))
    if running:
        yield collect(*running.pop())
