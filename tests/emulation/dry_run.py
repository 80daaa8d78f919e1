"""Compiles and launches every kernel for one architecture, and prints what it found as JSON.

    python -m tests.emulation.dry_run 90 [precision ...]

With precisions, the model runs in them as `make gpu-budget` runs it. Without, the operators run at
usual and awkward shapes. Compiling takes long, so the cases are shared out among the cards.
"""

import json
import sys
from contextlib import nullcontext

from bench.budget.__main__ import (
    call,
    count,
    lanes,
)  # first: it turns the interpreter off

# isort: split
import torch

import s2f_kernels
from bench.budget import traffic
from s2f_kernels.cases import Network, Size
from s2f_kernels.fused import fused_features
from s2f_kernels.ops import tiles
from s2f_kernels.ops.norm_conv import tunings as conv_tunings
from s2f_kernels.ops.norm_conv.op import norm_conv, norm_conv_backward
from s2f_kernels.ops.spectral_energy.op import activated_energy, activated_energy_backward
from s2f_kernels.ops.srm_conv import tunings as stem_tunings
from s2f_kernels.ops.srm_conv.op import stem, stem_backward
from s2f_kernels.ops.tuning import forced
from s2f_kernels.precision import exact_kernels
from tests.emulation.dry_card import dry_card
from tests.s2f_kernels.ops.operands import FUSED_SIZES, activated, output_gradient


def backward(output):
    output.backward(torch.zeros_like(output))


def operators(dtype, batch, channels, size):
    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    backward(s2f_kernels.srm(leaf(batch, 3, size, size)))
    weight, bias = leaf(channels, 90, 3, 3), leaf(channels)
    backward(s2f_kernels.srm_conv(leaf(batch, 3, size, size), weight, bias))


def patches(dtype, patch):
    images = torch.zeros(2, 256, 256, 3, dtype=dtype).permute(0, 3, 1, 2)
    origins = torch.zeros(2, 192, 2, dtype=torch.int32)
    s2f_kernels.smash(images, origins, patch)
    s2f_kernels.smash(list(images), origins.long(), patch, rich_descending=True)


def spectra(dtype, sizes):
    for sides in sizes:
        source, weights = activated(Size(1, 1, *sides), dtype), torch.zeros(1, *sides)
        activated_energy_backward(
            source, weights, activated_energy(source, weights), source.x, True
        )


def network(dtype, size):
    model = Network(size, depths=(2,)).to(dtype)
    backward(fused_features(model.wiring(), model.views()))
    if (
        size.channels > 64
    ):  # then no conv of ours compiles, and the frozen BatchNorm's kernel is cheap
        fused_features(model.eval().wiring(), model.views())


def candidates(precision):
    """This card's, on one of the paper's layers. Of some, the first has to stand for all."""
    dtype = torch.bfloat16 if precision == "half" else torch.float32
    size, card = Size(2, 32, 8, 256), tiles.card(torch.empty(0))
    conv = [activated(size, dtype, planar=False)], torch.zeros(32, 32, 3, 3)
    gradient = output_gradient(size, dtype, planar=False)
    pixels = torch.zeros(2, 3, 8, 256, dtype=torch.uint8), (9.0,) * 3, (9.0,) * 3
    taps, planes = torch.zeros(32, 90, 3, 3), output_gradient(size, dtype)
    forward, back = (t[card.generation] for t in (conv_tunings.FORWARD, conv_tunings.BACKWARD))
    calls = [
        (forward[precision], norm_conv, *conv, dtype, True),
        (back[precision], norm_conv_backward, *conv, gradient, True, True),
        (stem_tunings.forward(card, 2, 2, 32), stem, *pixels, taps, None, dtype, True),
        (stem_tunings.gradient(card, 2, 32), stem_backward, *pixels, taps, planes, False, True),
    ]  # fmt: skip
    for tunings, step, *operands in calls if precision == "half" else calls[:2]:
        for tuning in tunings if precision == "half" and step is not stem_backward else tunings[:1]:
            with forced(tuning), exact_kernels() if precision == "exact" else nullcontext():
                step(*operands)


def every_candidate():
    for precision in ("half", "tf32", "exact"):
        candidates(precision)


def sample():
    """Planes and pixels, in runs that span images."""
    network(torch.bfloat16, Size(2, 32, 32, 32))


def every_other_kernel():
    patches(torch.uint8, 32)
    operators(torch.bfloat16, 2, 32, 256)
    spectra(torch.bfloat16, [(13, 16)])  # around cuFFT
    network(torch.bfloat16, Size(2, 80, 16, 16))  # around cuDNN


def planes():
    sources = [activated(Size(2, 32, 32, 32), torch.bfloat16, images=2)] * 2
    norm_conv(sources, torch.zeros(32, 64, 3, 3), torch.bfloat16, True)


BUDGETED_ROWS = "stem, forward", "stem, weight gradient", "FFT, forward", "FFT, backward"
EVERY_KERNEL = {"candidates": every_candidate, "planes": planes, "others": every_other_kernel}
CASES = {
    80: {"sample": sample, "spectra": lambda: spectra(torch.float32, [(512, 512), (441, 441)])},
    86: {"64 channels": lambda: network(torch.bfloat16, Size(2, 64, 32, 32))},
    89: {
        "candidates": every_candidate,
        "planes": planes,
        "1×1": lambda: operators(torch.bfloat16, 1, 1, 1),
        "odd": lambda: (operators(torch.float32, 1, 5, 37), patches(torch.float32, 32)),
        "spectra": lambda: spectra(torch.bfloat16, FUSED_SIZES),
    },
    90: EVERY_KERNEL
    | {
        "float16 odd": lambda: (
            network(torch.float16, Size(2, 5, 37, 37)),
            patches(torch.float16, 7),
        ),
        "float16": lambda: spectra(torch.float16, [(96, 96), (225, 225)]),
    },
    100: {"candidates": every_candidate},
    120: EVERY_KERNEL,
}


def launches_elsewhere(card):
    found = {}
    for batch, size, options in (1, 256, {}), (67, 256, {"variant": "release"}), (3, 208, {}):
        works = (call("bfloat16", training, batch, size, **options) for training in (False, True))
        with card.compiling():
            totals = [sum(entry.launches for entry in traffic.record(card, w)) for w in works]
        found[f"{batch} at {size}²"] = totals
    return found


def main(architecture, precisions):
    torch.set_num_threads(1)
    kernels, found = {}, {"counts": {}}

    def note(case):
        def listener(launch):
            if not launch.cubin or launch.cubin in kernels:
                return
            needs, in_model = launch.needs, case.startswith("model")
            kernels[launch.cubin] = {
                "kernel": launch.name,
                "case": case,
                "local bytes": needs.local_bytes,
                "shared bytes": needs.static_shared + launch.dynamic_shared,
                "registers": needs.registers * launch.threads,
                "tensor cores": launch.uses_tensor_cores,
                "overwritten": launch.code.overwritten_factors() if "wgmma" in launch.ptx else [],
                "widest load": launch.code.widest("LDG")
                if in_model and "relu" in launch.name
                else 0,
            }

        return listener

    with dry_card(architecture) as card:
        for precision in precisions:
            is_whole = (architecture, precision) == (90, "bfloat16")  # where stalls are counted
            needed = ("stem",) if precision == "bfloat16" else ("stem_kernel", "stem_prepare")
            with nullcontext() if is_whole else card.compiling(*needed):
                rows = BUDGETED_ROWS if precision == "bfloat16" else BUDGETED_ROWS[:1]
                found["counts"][precision] = count(card, precision, 32, 256, rows)
                for training in (False, True):
                    with card.listening(note(f"model in {precision}")):
                        call(precision, training, 2, 256)()
        if precisions:
            with card.compiling("conv") if architecture == 90 else card.compiling():
                found["lanes"] = lanes(card)
            found["launches elsewhere"] = launches_elsewhere(card)
        for case, run in () if precisions else CASES[architecture].items():
            with card.listening(note(case)):
                run()
    found |= {"kernels": list(kernels.values()), "shared limit": card.card.shared_limit}
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
