"""Where a step's time goes, by operator: python -m bench.profile_step."""

import argparse
import statistics
import time
from collections import Counter

import torch

from bench.measure import DEVICE, finished, median_seconds, seconds, step
from bench.test_model import ON_GPU, floor
from s2f_kernels.ops.steps import observed
from s2fnet import S2FNet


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32 if ON_GPU else 8)
    batch = parser.parse_args().batch
    views = torch.randint(256, (batch, 2, 3, 256, 256), dtype=torch.uint8, device=DEVICE)
    for training in (False, True):
        work = step(S2FNet(), views, training, autocast=ON_GPU)
        total, limit = median_seconds(work, rounds=15), floor(batch, 256, training, ON_GPU)
        name = "training step" if training else "inference"
        print(f"\n{name}, batch {batch}: {total * 1e3:.1f} ms; floor {limit * 1e3:.1f} ms")
        if ON_GPU:
            with torch.profiler.profile() as profile:
                finished(work)
            print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=25))
        else:
            for operator, elapsed in operator_seconds(work).most_common():
                print(f"  {operator:30}{elapsed * 1e3:8.1f} ms")


if __name__ == "__main__":
    main()
