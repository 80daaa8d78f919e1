"""Before a job on a GPU: a few of its own images, through the kernels and through their references.

The kernels are compiled on the user's machine, by a compiler and for a card that may be new.
"""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from s2f_kernels.selftest import KernelMismatchError, runs_gpu_kernels, verified
from s2fnet.models.eval_mode import buffers_kept, in_eval_mode
from s2fnet.models.inference import device_of, logits_of, runs_fused
from s2fnet.runtime.devices import made_current, seeded
from s2fnet.runtime.precision import autocast, float32_mode
from s2fnet.runtime.settings import Precision

_IMAGES = 3
_LOSS_SCALE = 2.0**12  # keeps float16 gradients in range, as the job's own scaler does


def check_first_batch(
    model: nn.Module, views: Tensor, precision: Precision, training: bool
) -> None:
    """Raises KernelMismatchError. The model, its gradients and the random state stay as they are.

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
                logits = logits_of(subject, views[:_IMAGES].to(device)).float()
            if training:
                parameters = [p for p in model.parameters() if p.requires_grad]
                torch.autograd.grad(logits.mean() * _LOSS_SCALE, parameters, allow_unused=True)
    except KernelMismatchError as error:
        raise KernelMismatchError(
            f"on {device}, {error}. Use --no-fused, or fused=False in Python, and please report "
            "this with the output of `s2fnet check`"
        ) from None
