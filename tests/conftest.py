"""One real server for the session, and an app of its own for each test.

PERDURE_PARTITIONS=4 runs the behaviour tests with four partitions, and PERDURE_TEST_CLUSTER=1 on a
real Cluster. With PERDURE_TEST_COLD=1 every app has a history store, to which everything moves as
soon as it is quiet, unless its test is marked `redis_only`.
"""

import gc
import os
import secrets
import sys

import pytest

from perdure import App
from tests.support.processes import COLD, Fleet
from tests.support.servers import PostgresServer, RedisCluster, RedisServer

SEAL_KEY = "the tests' seal key, which is no secret at all"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks that tests import are a large heap, which no garbage collection need scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


SELF_CLOSING_CLIENTS = {
    "openai._base_client": "AsyncHttpxClientWrapper",
    "anthropic._base_client": "AsyncHttpxClientWrapper",
    "langchain_openai.chat_models._client_utils": "_AsyncHttpxClientWrapper",
}


@pytest.fixture(autouse=True)
def no_closing_on_another_tests_loop():
    """When collected, these close their connections on whatever loop is running.

    That fails for the connections of an earlier test's loop, and would fail the later test.
    """
    for module, name in SELF_CLOSING_CLIENTS.items():
        if module in sys.modules:
            getattr(sys.modules[module], name).__del__ = lambda client: None


@pytest.fixture(scope="session")
def server():
    with RedisCluster() if os.environ.get("PERDURE_TEST_CLUSTER") else RedisServer() as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    """Shared. A test that kills or rolls back a server starts a `PostgresServer` of its own."""
    with PostgresServer() as running:
        yield running


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def seal_key(request, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PERDURE_SEAL_KEY", SEAL_KEY)
    if COLD and not request.node.get_closest_marker("redis_only"):
        history = tmp_path_factory.mktemp("history") / "history.sqlite"
        monkeypatch.setenv("PERDURE_HISTORY_URL", f"sqlite:///{history}")
        monkeypatch.setitem(App.__init__.__kwdefaults__, "hot", 0)


@pytest.fixture
def app(server, seal_key):
    return App("t" + secrets.token_hex(4), server.url)


@pytest.fixture
def fleet(server, seal_key, tmp_path):
    with Fleet(server.url, tmp_path) as running:
        yield running
