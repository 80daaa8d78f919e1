"""A pytest plugin for a run that may be cut off: the model goes first, failures show at once."""

import pytest

_MODEL_FILES = "test_golden.py", "test_model.py", "test_first_batch.py", "test_fused_pass.py"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(_MODEL_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_runtest_logreport(report):
    if report.failed:  # xdist drops what its workers print, so this shows once
        lines = report.longreprtext.splitlines()[-14:]
        print(f"\nFAILED {report.nodeid}", *lines, sep="\n", flush=True)


def pytest_collectreport(report):
    pytest_runtest_logreport(report)
