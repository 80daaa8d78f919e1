"""The one loop that runs a model over batches of views.

`model.predict`, `predict_files`, `evaluate`, validation and the plots all go through it. It changes
nothing that another thread could see.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from s2fnet.data.loading.batch import Batch
from s2fnet.models.eval_mode import in_eval_mode
from s2fnet.runtime.devices import made_current
from s2fnet.runtime.forks import protect_forked_children
from s2fnet.runtime.precision import autocast, float32_mode
from s2fnet.runtime.settings import Precision

Output = Callable[[Any, Tensor], Tensor]  # from a model and views

# A pass over draws takes views of so many pixels in all.
_CPU_PASS, _GPU_PASS = 2**18, 2**21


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


def mean_of_draws(values: Tensor) -> Tensor:
    """A running sum, since torch.mean may round a row differently in another batch."""
    return values.cumsum(1)[:, -1] / values.shape[1]


def infer(
    model: Any,
    batches: Iterable[Batch],
    name_of: Callable[[int], str],
    precision: Precision = "fp32",
    output: Output = logits_of,
    pad_to: int = 0,
    draws: int = 1,
    each_draw: bool = False,
) -> Generator[Batch, None, None]:
    """The batches, with each image's `output` in place of its views, in float64 on the CPU.

    The model runs where its weights are, as in eval mode, on at least `pad_to` views at a time.
    Several `draws` are the second axis of the views, and are averaged unless `each_draw` is set.
    """
    protect_forked_children()
    device = device_of(model)
    on_gpu = device.type == "cuda"

    def run(evaluating: Any, views: Tensor, least: int) -> Tensor:
        count = len(views)
        if count < least:
            views = torch.cat([views, views.new_zeros(least - count, *views.shape[1:])])
        return output(evaluating, views)[:count]

    def passes(evaluating: Any, views: Tensor) -> Tensor:
        size = max((_GPU_PASS if on_gpu else _CPU_PASS) // views.shape[-1] ** 2, 1)
        parts = views.flatten(0, 1).split(size)
        values = torch.cat([run(evaluating, part, size if pad_to else 0) for part in parts])
        return values.unflatten(0, (-1, draws))

    def launch(batch: Batch) -> tuple[Batch, torch.Event | None]:
        if not batch.indices:
            return batch, None
        evaluating = in_eval_mode(model)
        exact = float32_mode(precision, device, runs_fused(evaluating, device))
        with made_current(device), torch.no_grad():
            views = batch.data.to(device, non_blocking=True)
            with exact, autocast(precision, device):
                values = run(evaluating, views, pad_to) if draws == 1 else passes(evaluating, views)
            data = values.to("cpu", non_blocking=on_gpu)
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
        data = batch.data.double()
        is_done = draws == 1 or each_draw or not batch.indices
        return batch._replace(data=data if is_done else mean_of_draws(data))

    running = []
    for batch in batches:
        running.append(launch(batch))
        if len(running) > on_gpu:  # a GPU gets its next batch before we wait for the last
            yield collect(*running.pop(0))
    if running:
        yield collect(*running.pop())
