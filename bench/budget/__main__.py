"""Sends real calls of the model through the real launchers, to a card that computes nothing."""

import argparse
import json
import os
import statistics
import time
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext

os.environ.pop("TRITON_INTERPRET", None)
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # it slows the compiler

import torch
import triton

from bench.budget import instructions, optimiser, stalls, traffic
from bench.measure import step
from s2f_kernels.precision import exact_kernels
from s2fnet import S2FNet
from s2fnet.memory import keep_freed_memory
from tests.emulation.dry_card import CARDS, dry_card

PRECISIONS = ("bfloat16", "float32 with TF32", "float32")
BUDGETED = [90, 89]
_BUILT_IN_PAIRS = 2048
_TIMED_SHAPE = 2, 64  # so small that what torch's own operators compute here hardly counts


def call(precision, training, batch, size, **options):
    views = torch.zeros(batch, 2, 3, size, size, dtype=torch.uint8)
    work = step(S2FNet(size=size, **options), views, training, precision == "bfloat16")

    def run():
        with exact_kernels() if precision == "float32" else nullcontext():
            work()

    return run


@contextmanager
def without_arithmetic():
    """Empties the two operators of torch's whose arithmetic here would outweigh their launch."""

    def new_sum(x, dim, keepdim=False, *, dtype=None):
        return x.new_empty(
            [1 if i in dim else n for i, n in enumerate(x.shape) if keepdim or i not in dim]
        )

    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl("sum.dim_IntList", new_sum, "CPU")
        library.impl("sum.IntList_out", lambda *_, out, **__: out, "CPU")
        library.impl("_fused_adam_", lambda *_, **__: None, "CPU")
        yield


def python_seconds(precision, training):
    work, samples = call(precision, training, *_TIMED_SHAPE), []
    for _ in range(300):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def count(card, precision, batch, size, rows=None):
    """The figures that do not depend on this machine."""
    figures, everything = {}, []
    for work, training in (("inference", False), ("training step", True)):
        entries = traffic.record(card, call(precision, training, batch, size))
        everything += [entry.ours for entry in entries if entry.ours]
        launches, moved = Counter(), Counter()
        for entry in entries:
            launches[entry.name] += entry.launches
            moved[entry.name] += entry.moved
        figures[work] = {"launches": launches, "bytes": moved}
    ours = [entry.ours for entry in entries if entry.ours]
    ffts = {launch.name: launch for launch in ours if launch.name.startswith("fft")}
    figures["instructions"] = instructions.per_pixel(ours, batch * size * size, rows)
    if precision == "bfloat16" and card.architecture == 90:
        figures["stalls"] = stalls.of_hopper(everything)
    figures["fft traffic"] = {name: instructions.fft_traffic(fft) for name, fft in ffts.items()}
    return figures


def lanes(card, precision="float32"):
    """For what the built-in detector does with 32 images. `predict` runs it in float32."""
    entries = traffic.record(card, call(precision, False, _BUILT_IN_PAIRS, 32, grid=1))
    return stalls.lanes_in_use([entry.ours for entry in entries if entry.ours])


def table(title, headers, rows):
    print(f"\n{title}\n")
    for row in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(row)} |")


def show(counts, times, batch, size):
    print(f"Batch {batch} at {size}², torch {torch.__version__}, Triton {triton.__version__}.")
    print("No figure here is a measurement on a GPU.")
    works = [
        (work, precision) for work in ("inference", "training step") for precision in PRECISIONS
    ]

    def on_each_card(key, work, precision, form):
        return " / ".join(form(counts[card][precision][work][key].total()) for card in counts)

    cards = " / ".join(f"sm_{card}" for card in counts)
    table(
        f"Launches are counted and bytes calculated, for {cards}. Python's time is measured on "
        f"this CPU,\nwith batch {_TIMED_SHAPE[0]} at {_TIMED_SHAPE[1]}² and without the driver.",
        ["call", "launches", "GB", "Python, ms"],
        [
            [
                f"{work}, {precision}",
                on_each_card("launches", work, precision, str),
                on_each_card("bytes", work, precision, lambda moved: f"{moved / 1e9:.2f}"),
                f"{times[work, precision] * 1e3:.2f}",
            ]
            for work, precision in works
        ],
    )
    first = next(iter(counts.values()))[PRECISIONS[0]]
    table(
        f"Warp-level instructions for one pixel's 32 channels, for {cards}: counted in the machine "
        "code,\nwith the trips of its loops calculated.",
        ["kernel", *PRECISIONS],
        [
            [name]
            + [
                " / ".join(f"{c[p]['instructions'][name]:.0f}" for c in counts.values())
                for p in PRECISIONS
            ]
            for name in first["instructions"]
        ],
    )
    table(
        "The FFT's bytes for one pixel of one plane, other than its input and output: calculated.",
        ["kernel", "KiB a block may have", "shared memory", "L2"],
        [
            [name, str(CARDS[card].shared_limit // 1024), f"{shared:.1f}", f"{cached:.1f}"]
            for card in counts
            for name, (shared, cached) in counts[card][PRECISIONS[0]]["fft traffic"].items()
        ],
    )
    if 90 in counts:
        found = counts[90][PRECISIONS[0]]["stalls"]
        rows = ([name, f"{value:g}"] for name, value in found.items())
        table("Stalls in bfloat16 on sm_90: counted, and bytes calculated.", ["", "found"], rows)
    table(
        f"Lanes in use on the built-in detector's 32² views in float32, for {cards}: calculated.",
        ["kernel", "share"],
        [
            [name, " / ".join(f"{c['lanes'][name]:.0%}" for c in counts.values())]
            for name in ("stem", "convs")
        ],
    )
    print(f"\nA step of the SOAP optimiser takes {optimiser.soap_launches()} launches: counted.")
    for work in ("inference", "training step"):
        launches, moved = first[work]["launches"], first[work]["bytes"]
        table(
            f"The {work} in bfloat16 by kernel, for sm_{next(iter(counts))}: counted, calculated.",
            ["kernel", "launches", "MB"],
            [
                [name, str(launches[name]), f"{size / 1e6:.1f}"]
                for name, size in moved.most_common()
            ],
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.budget", description=__doc__)
    parser.add_argument("--cards", type=int, nargs="+", default=BUDGETED, choices=CARDS)
    parser.add_argument("--json", action="store_true", help="print the counts alone, as JSON")
    arguments, batch, size, counts = parser.parse_args(), 32, 256, {}
    torch.set_num_threads(1)
    for architecture in arguments.cards:
        with dry_card(architecture) as card:
            counts[architecture] = {p: count(card, p, batch, size) for p in PRECISIONS}
            counts[architecture]["lanes"] = lanes(card)
    if arguments.json:
        return print(json.dumps(counts))
    keep_freed_memory()  # as the allocator of a GPU does
    with dry_card(arguments.cards[0]), without_arithmetic():
        works = {"inference": False, "training step": True}
        times = {(w, p): python_seconds(p, works[w]) for w in works for p in PRECISIONS}
    return show(counts, times, batch, size)


if __name__ == "__main__":
    main()
