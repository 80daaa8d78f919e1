import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    # Triton reads this as it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    """A deprecation is an error in the programs that tests start, too."""
    filters = (line.split(":") for line in config.getini("filterwarnings"))
    os.environ["PYTHONWARNINGS"] = ",".join(
        ":".join([action, f"/{message}/" if ".*" in message else message, *rest])
        for action, message, *rest in filters
    )


def pytest_itemcollected(item):
    """A card is rare, so a test must not first run there: it needs a twin for another back end."""
    if item.get_closest_marker("gpu") and not any(
        map(item.get_closest_marker, ("huge", "streams"))
    ):
        cases = [case for mark in item.iter_markers("parametrize") for case in mark.args[1]]
        if not any(case in ("cpu", "emulated") for case in cases if isinstance(case, str)):
            raise pytest.UsageError(f"{item.nodeid} would run on a GPU alone")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def test_data():
    if "S2F_TEST_DATA" not in os.environ:
        pytest.skip("S2F_TEST_DATA does not name the folder of golden files and images")
    return Path(os.environ["S2F_TEST_DATA"])


@pytest.fixture
def device(request):
    """For tests under `on`."""
    from tests.backends import using

    with using(request.param, poison=not request.node.get_closest_marker("huge")) as name:
        yield name
