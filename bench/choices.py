"""Times every candidate on this card afresh, for the model's work: python -m bench.choices."""

import argparse
from contextlib import nullcontext

import torch

from bench.measure import DEVICE, seconds, step
from s2f_kernels import choices
from s2f_kernels.precision import without_tf32
from s2fnet import S2FNet, load


def first_layers():
    """They have every kernel of the model, in few kinds of layer."""
    model = S2FNet()
    model.stages = torch.nn.ModuleList([model.stages[0][:6]])
    return model


# The model, whether it trains, whether it is under autocast, and its precision in float32.
CALLS = {
    "inference": (S2FNet, False, True, nullcontext),
    "training": (S2FNet, True, True, nullcontext),
    "built-in": (load, False, False, without_tf32),
    "tf32": (first_layers, True, False, nullcontext),
    "float32": (first_layers, True, False, without_tf32),
}


def first_call(make, training, autocast, precision):
    model = make()
    shape = 2, 2, 3, model.config.size, model.config.size
    views = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
    with precision():
        return seconds(step(model, views, training, autocast))


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.choices", description=__doc__)
    parser.add_argument(
        "--only", choices=CALLS, help="make this one call, and keep earlier choices"
    )
    only, device, shown = parser.parse_args().only, torch.device(DEVICE, 0), {}
    if DEVICE == "cuda" and not only:
        choices.forget(device)
    for name in [only] if only else CALLS:
        print(f"{name}: the first call took {first_call(*CALLS[name]):.1f} s")
        for work, choice in choices.stored(device).items() if DEVICE == "cuda" and not only else ():
            if shown.setdefault(work, choice) is choice:
                print(f"  {work}", *choice.lines(), sep="\n      ")
    return any(choice.failures for choice in shown.values())


if __name__ == "__main__":
    raise SystemExit(main())
