"""The one loop that runs a model over batches of views.

`model.predict`, `predict_files`, `evaluate`, validation and the plots all go through it. It changes
nothing that another thread could see.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from s2f_kernels.selftest import KernelMismatchError, runs_gpu_kernels, verified
from s2fnet.data.loading.batch import Batch
from s2fnet.models.eval_mode import buffers_kept, in_eval_mode
from s2fnet.runtime.devices import made_current, protect_forked_children, seeded
from s2fnet.runtime.precision import autocast, float32_mode
from s2fnet.runtime.settings import Precision

Forward = Callable[[Any, Tensor], Tensor]  # from a model and views to a row for each image

# A pass over draws takes views of so many pixels in all.
_CPU_PASS, _GPU_PASS = 2**18, 2**21
_VERIFIED_IMAGES = 3
_LOSS_SCALE = 2.0**12  # keeps float16 gradients in range, as the job's own scaler does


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
    forward: Forward = logits_of,
    pad_to: int = 0,
    draws: int = 1,
    each_draw: bool = False,
    verify: bool = False,
) -> Generator[Batch, None, None]:
    """The batches, with what `forward` returns in place of the views, in float64 on the CPU.

    The model runs where its weights are, as in eval mode, on at least `pad_to` views at a time.
    Several `draws` are the second axis of the views, and are averaged unless `each_draw` is set.
    `verify` first tries the kernels on the first images.
    """
    protect_forked_children()
    device = device_of(model)
    on_gpu = device.type == "cuda"

    def run(evaluating: Any, views: Tensor, least: int) -> Tensor:
        count = len(views)
        if count < least:
            views = torch.cat([views, views.new_zeros(least - count, *views.shape[1:])])
        return forward(evaluating, views)[:count]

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
        if verify and batch.indices:
            first = batch.data if draws == 1 else batch.data[:, 0].contiguous()
            verify_kernels(model, first, precision, training=False)
            verify = False
        running.append(launch(batch))
        if len(running) > on_gpu:  # a GPU gets its next batch before we wait for the last
            yield collect(*running.pop(0))
    if running:
        yield collect(*running.pop())


def verify_kernels(model: nn.Module, views: Tensor, precision: Precision, training: bool) -> None:
    """Before a job on a GPU, whose kernels were compiled here: compares them with their references.

    Raises KernelMismatchError. The model, its gradients and the random state stay as they are.
    Any module will do: only the steps that our kernels take in it are compared. In training with
    SyncBatchNorm, every process must call this at the same point.
    """
    device = device_of(model)
    if getattr(model, "fused", True) is False or not runs_gpu_kernels(device):
        return
    subject = model if training else in_eval_mode(model)
    try:
        with (
            made_current(device),
            buffers_kept(model) if training else nullcontext(),
            seeded(0, device=device),
            torch.set_grad_enabled(training),
            float32_mode(precision, device, runs_fused(subject, device)),
            verified(),
        ):
            with autocast(precision, device):
                logits = logits_of(subject, views[:_VERIFIED_IMAGES].to(device)).float()
            if training:
                parameters = [p for p in model.parameters() if p.requires_grad]
                torch.autograd.grad(logits.mean() * _LOSS_SCALE, parameters, allow_unused=True)
    except KernelMismatchError as error:
        raise KernelMismatchError(
            f"on {device}, {error}. Use --no-fused, or fused=False in Python, and please report "
            "this with the output of `s2fnet check`"
        ) from None
