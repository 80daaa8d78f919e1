"""Counts the GPU launches of the fused public models, without a card: python -m bench.fuse_launches

Prints those of inference and of a training step, under bfloat16 autocast, as JSON.
"""

import json

from bench.budget.__main__ import dry_card, step, traffic  # first: it turns the interpreter off

# isort: split
import torch

import s2fnet
from examples.public_models import PatchCraft, Release


def launches(card, model, dtype, training):
    work = step(s2fnet.fuse(model), torch.zeros(2, 2, 3, 64, 64, dtype=dtype), training, True)
    entries = traffic.record(card, work)
    return sum(entry.launches for entry in entries)


if __name__ == "__main__":
    with dry_card(90) as card, card.compiling():
        counts = {
            f"{build.__name__}, {dtype}": [
                launches(card, build(*arguments), dtype, t) for t in (False, True)
            ]
            for build, *arguments in ((Release, 64), (PatchCraft,))
            for dtype in (torch.float32, torch.uint8)
        }
    print(json.dumps(counts))
