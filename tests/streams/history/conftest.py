"""An app whose quiet data moves at once, on each kind of database."""

import secrets

import pytest

from perdure import App
from perdure_actors.worker import activation


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def history_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/history.sqlite"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def seal_key(seal_key, monkeypatch):
    """These tests say which apps have a history store, also under PERDURE_TEST_COLD."""
    monkeypatch.delenv("PERDURE_HISTORY_URL", raising=False)


@pytest.fixture
def app(server, seal_key, history_url, monkeypatch):
    monkeypatch.setattr(activation, "LINGER_SECONDS", 0.01)
    monkeypatch.setattr(activation, "LINGER_FACTOR", 0)
    return App("t" + secrets.token_hex(4), server.url, history=history_url, hot=0)
