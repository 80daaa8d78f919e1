"""Where a step's time goes, by operator: python -m bench.profile_step."""

import torch

from bench.measure import DEVICE, finished, median_seconds
from bench.test_model import ON_GPU, floor, step
from s2fnet import S2FNet

ROUNDS = 5


def main():
    batch = 32 if ON_GPU else 8
    views = torch.randint(256, (batch, 2, 3, 256, 256), dtype=torch.uint8, device=DEVICE)
    for training in (False, True):
        work = step(S2FNet(), views, training, autocast=ON_GPU)
        total = median_seconds(work) * 1e3
        with torch.profiler.profile() as profile:
            for _ in range(ROUNDS):
                finished(work)
        shares = {
            event.key: (event.device_time_total if ON_GPU else event.cpu_time_total) / ROUNDS / 1e3
            for event in profile.key_averages()
            if event.key.startswith("s2f_kernels::")
        }
        limit = floor(batch, 256, training, ON_GPU) * 1e3
        print(f"\n{'training step' if training else 'inference'}, batch {batch}: {total:.1f} ms")
        print(f"  {'floor (calculated)':28}{limit:8.1f} ms")
        for name, milliseconds in sorted(shares.items(), key=lambda item: -item[1]):
            print(f"  {name.removeprefix('s2f_kernels::'):28}{milliseconds:8.1f} ms")
        print(f"  {'all else':28}{total - sum(shares.values()):8.1f} ms")


if __name__ == "__main__":
    main()
