"""Where a step's time goes, by operator: python -m bench.profile_step."""

import statistics
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.measure import DEVICE, finished, median_seconds, seconds
from bench.test_model import ON_GPU, floor, step
from s2fnet import S2FNet


class OperatorClock(TorchDispatchMode):
    """torch's profiler would do on a GPU, but on the CPU it fragments the heap and slows a step."""

    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = []
        elapsed = seconds(lambda: results.append(function(*args, **(kwargs or {}))))
        ours = function.namespace == "s2f_kernels"
        self.totals[function.name().split("::")[1] if ours else "torch's operators"] += elapsed
        return results.pop()


def operator_seconds(work):
    rounds = []
    for _ in range(9):
        with OperatorClock() as clock:
            work()
        rounds.append(clock.totals)
    return Counter({name: statistics.median(r[name] for r in rounds) for name in rounds[0]})


def main():
    batch = 32 if ON_GPU else 8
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
                print(f"  {operator:28}{elapsed * 1e3:8.1f} ms")


if __name__ == "__main__":
    main()
