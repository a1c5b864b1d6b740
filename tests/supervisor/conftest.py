import pytest

from perdure import step


@pytest.fixture
def log():
    return []


@pytest.fixture
def note(log):
    @step
    async def note(line: str) -> None:
        log.append(line)

    return note


@pytest.fixture
def flaky(app, log, note):
    @step
    async def attempt(name: str, failures: int) -> None:
        log.append(f"try {name}")
        if log.count(f"try {name}") <= failures:
            raise ValueError(name)

    @app.task
    async def flaky(name: str, failures: int) -> str:
        await note(f"paid {name}")
        await attempt(name, failures)
        return name

    return flaky
