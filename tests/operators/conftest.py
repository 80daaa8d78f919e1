import pytest

from tests.backends import using


@pytest.fixture
def device(request):
    with using(request.param) as device:
        yield device
