"""The `compare` fixture: ours under pytest-benchmark, and the baselines between its rounds."""

import math
import statistics
import time

import pytest
import torch

from bench import table
from bench.measure import finished, peak_bytes, seconds

_SECONDS_PER_COMPARISON = 2.0
_SHORTEST_ROUND = 2e-3


def pytest_addoption(parser):
    parser.addoption("--compile", action="store_true", help="add torch.compile to the baselines")
    parser.addoption("--rehearse", action="store_true", help="only fill the compile caches")
    parser.addoption("--deadline", type=float, default=math.inf, help="start nothing after this")


def pytest_runtest_setup(item):
    if time.time() > item.config.getoption("--deadline"):
        pytest.skip("out of time")


def pytest_configure(config):
    config.addinivalue_line("markers", "headline: the paper's shapes")
    config.addinivalue_line("markers", "brief: repeated with one thread and with AVX2 alone")
    torch.backends.cudnn.benchmark = True


def _repeated(work):
    """`work`, repeated until a round is long enough to time, and the number of repeats."""
    finished(work), finished(work)
    repeats = math.ceil(_SHORTEST_ROUND / seconds(work))

    def run():
        for _ in range(repeats):
            work()

    return run, repeats


@pytest.fixture
def compare(benchmark, pytestconfig, request, capsys):
    torch.manual_seed(0)

    def run(name, ours, authors, improved=None, *, also=None, floor=None):
        """Best stock is the fastest of the `authors`' forms and of those `improved` on them."""
        stock = authors | (improved or {})
        forms = {"ours": ours, **stock, **(also or {})}
        loops = {form: _repeated(work) for form, work in forms.items()}
        if pytestconfig.getoption("--rehearse"):
            return
        times = {form: [] for form in forms if form != "ours"}

        def time_baselines():
            for form, samples in times.items():
                samples.append(seconds(loops[form][0]) / loops[form][1])

        round_seconds = seconds(time_baselines) + seconds(loops["ours"][0])
        fewest = 7 if request.node.get_closest_marker("headline") else 3
        rounds = min(max(int(_SECONDS_PER_COMPARISON / round_seconds), fewest), 50)
        benchmark.pedantic(lambda: finished(loops["ours"][0]), setup=time_baselines, rounds=rounds)
        medians = {form: statistics.median(samples) for form, samples in times.items()}
        best = min(stock, key=medians.get)
        benchmark.extra_info.update(
            name=name,
            seconds={"ours": benchmark.stats.stats.median / loops["ours"][1], **medians},
            best=best,
            authors=min(authors, key=medians.get),
            also=list(also or {}),
            peak={"ours": peak_bytes(ours), "best": peak_bytes(stock[best])},
            floor=floor,
        )
        with capsys.disabled():  # now, since a run can be cut off
            print(f"\n{table.row(benchmark.extra_info, None)}", flush=True)

    return run
