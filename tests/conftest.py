import builtins
import os
import warnings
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    lacks_a_card = item.get_closest_marker("gpu") and not torch.cuda.is_available()
    return report if lacks_a_card else _failed_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    """With S2F_NO_SKIPS a missing piece fails. A reason that starts with "by design" is none."""
    if report.skipped and os.environ.get("S2F_NO_SKIPS") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith("by design"):
            report.outcome, report.longrepr = "failed", f"S2F_NO_SKIPS forbids this skip: {reason}"
    return report


@pytest.fixture(autouse=True)
def _deprecations_fail(pytestconfig):
    """Puts the project's filters before a test's own, which may ignore every warning."""
    for line in pytestconfig.getini("filterwarnings"):
        action, message, category = line.split(":")
        warnings.filterwarnings(action, message, getattr(builtins, category))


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
