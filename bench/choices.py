"""Times every candidate for the model's work on this card afresh: python -m bench.choices."""

from contextlib import nullcontext

import torch

from bench.measure import DEVICE, seconds, step
from s2f_kernels import choices
from s2f_kernels.precision import without_tf32
from s2fnet import S2FNet, load


def main():
    device = torch.device(DEVICE, 0) if DEVICE == "cuda" else None
    if device:
        choices.forget(device)
    calls = {
        "inference, bfloat16": (S2FNet(), False, True, nullcontext),
        "training step, bfloat16": (S2FNet(), True, True, nullcontext),
        "the built-in detector": (load(), False, False, without_tf32),
    }
    shown = set()
    for name, (model, training, autocast, precision) in calls.items():
        size = model.config.size
        views = torch.randint(256, (2, 2, 3, size, size), dtype=torch.uint8, device=DEVICE)
        with precision():
            print(
                f"\n{name}: first call in {seconds(step(model, views, training, autocast)):.1f} s"
            )
        for work, choice in choices.stored(device).items() if device else ():
            if work not in shown:
                shown.add(work)
                print(work, *(f"    {line}" for line in choice.lines()), sep="\n")
    return any(choice.failures for choice in choices.stored(device).values()) if device else False


if __name__ == "__main__":
    raise SystemExit(main())
