import pytest

from tests.backends import using


@pytest.fixture
def device(request):
    """For tests under `on`."""
    with using(request.param) as name:
        yield name
