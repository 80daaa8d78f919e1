"""Where a step's time goes, by operator: python -m bench.profile_step."""

import argparse
import statistics
import time
from collections import Counter, defaultdict

import torch

from bench.measure import DEVICE, finished, median_seconds, seconds, step
from bench.test_model import ON_GPU, floor
from s2f_kernels.ops.steps import observed
from s2f_kernels.precision import without_tf32
from s2fnet import S2FNet, load


def operator_seconds(work):
    """torch's profiler would do on a GPU, but on the CPU it fragments the heap and slows a step."""

    def clock(name, kernel, _, arguments):
        start = time.perf_counter()
        result = kernel(*arguments)
        rounds[-1][name] += time.perf_counter() - start
        return result

    rounds = []
    for _ in range(9):
        rounds.append(Counter())
        with observed(clock):
            total = seconds(work)
        rounds[-1]["Python and torch's operators"] = total - rounds[-1].total()
    return Counter({name: statistics.median(r[name] for r in rounds) for name in rounds[0]})


def kernel_seconds(work):
    """By the kernel's name, with the number of its launches and the longest of them."""
    with torch.profiler.profile(acc_events=True) as profile:
        finished(work)
    launches = defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            launches[event.name.removeprefix("void ").partition("<")[0]].append(event.device_time)
    return Counter(
        {
            f"{name[-36:]} ×{len(times)}, longest {max(times):.0f} µs": sum(times) / 1e6
            for name, times in launches.items()
        }
    )


def show(name, work, limit):
    total = median_seconds(work, rounds=15)
    parts = kernel_seconds(work) if ON_GPU else operator_seconds(work)
    times = f"{total * 1e3:.2f} ms, of which {parts.total() * 1e3:.2f} below"
    print(f"\n{name}: {times}; floor {limit * 1e3:.2f} ms")
    for part, elapsed in parts.most_common(20):
        print(f"  {part:60}{elapsed * 1e3:8.3f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32 if ON_GPU else 8)
    batch = parser.parse_args().batch
    views = torch.randint(256, (batch, 2, 3, 256, 256), dtype=torch.uint8, device=DEVICE)
    for name, training in (("inference", False), ("training step", True)):
        work = step(S2FNet(), views, training, autocast=ON_GPU)
        show(f"{name}, batch {batch}", work, floor(batch, 256, training, ON_GPU))
    model = load()
    pairs, size = batch * model.config.draws, model.config.size
    views = torch.randint(256, (pairs, 2, 3, size, size), dtype=torch.uint8, device=DEVICE)
    with without_tf32():
        work = step(model, views, training=False, autocast=False)
        show(f"the built-in detector, {pairs} pairs", work, floor(pairs, size, False, False))


if __name__ == "__main__":
    main()
