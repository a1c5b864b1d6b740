import pytest

from perdure import testing
from tests.support.model_server import ModelServer


@pytest.fixture(autouse=True)
def no_uploads(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")


@pytest.fixture(autouse=True)
def patient_kit(monkeypatch):
    """These steps make real requests, which on a busy machine may outlast the kit's patience."""
    monkeypatch.setitem(testing.env.__wrapped__.__kwdefaults__, "patience", 20)


@pytest.fixture
def model(monkeypatch):
    """Every OpenAI client that the test or its workers make talks to this."""
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        yield server
