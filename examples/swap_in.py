"""One training script before and after `s2fnet.fuse`, timed on this machine.

Run it from the repository's root: python -m examples.swap_in
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import s2fnet
from examples.public_models import Release  # in your script, the authors' class


def training(model: nn.Module, views: Tensor) -> Callable[[], float]:
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)
    labels = torch.arange(len(views), device=views.device) % 2.0

    def step() -> float:
        optimiser.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(views)[:, 0], labels)
        loss.backward()
        optimiser.step()
        return loss.item()  # waits for a GPU

    model.train()
    return step


def inference(model: nn.Module, views: Tensor) -> Callable[[], float]:
    model.eval()
    return torch.inference_mode()(lambda: model(views)[0].item())


def median_seconds(runs: list[Callable[[], float]], repeats: int) -> list[float]:
    """Interleaved, so that a change in the machine's speed hits all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    before = Release(options.size).to(options.device)
    start = time.perf_counter()
    after = s2fnet.fuse(copy.deepcopy(before))
    print(f"fuse took {time.perf_counter() - start:.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        torch.save(before.state_dict(), path := Path(folder, "weights.pth"))
        ours = s2fnet.load(path).to(options.device)

    shape = (options.batch_size, 2, 3, options.size, options.size)
    pixels = torch.randint(0, 256, shape, dtype=torch.uint8)
    normalised, pixels = Release.prepare(pixels).to(options.device), pixels.to(options.device)
    for work, result in ((inference, "logit"), (training, "loss")):
        runs = [work(before, normalised), work(after, normalised), work(ours, pixels)]
        first = [run() for run in runs]  # also the warm-up
        plain, fused, own = median_seconds(runs, options.repeats)
        per_image = 1000 / options.batch_size
        print(
            f"{work.__name__}: {plain * per_image:.1f} ms an image before, "
            f"{fused * per_image:.1f} after: {plain / fused:.1f} times as fast, "
            f"and {own / fused:.0%} of the speed of s2fnet's own model\n"
            f"  first {result}: {first[0]:.5f} before, {first[1]:.5f} after"
        )


if __name__ == "__main__":
    main()
