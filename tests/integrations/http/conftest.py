import pytest

from tests.support.http_endpoint import Endpoint


@pytest.fixture
def endpoint():
    with Endpoint() as running:
        yield running
