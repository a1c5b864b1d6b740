import pytest

from tests.actors.conftest import hasty, own_server  # noqa: F401


@pytest.fixture
def one_partition(monkeypatch):
    """For a test of an exact order, which holds within a partition."""
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")


@pytest.fixture(params=[1, 4])
def partitions(request, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", str(request.param))
