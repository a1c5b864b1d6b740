import pytest

from perdure import App, testing
from tests.integrations.langgraph.graphs import script


@pytest.fixture(autouse=True)
def scripted(model, monkeypatch):
    monkeypatch.setenv("LANGSMITH_ENDPOINT", model.url)
    model.script = script


class Harness:
    """The test kit, which replays after each step, with a task that awaits any function."""

    def __init__(self):
        self.app, self.work, self.value = App("graphs"), None, None

        async def job() -> None:
            self.value = await self.work()

        self.job = self.app.task(job)

    async def spawn(self, work, **options):
        self.work = work
        self.run = await (self.job.options(**options) if options else self.job).spawn()
        return self.run

    async def result(self):
        await self.run.result()
        return self.value

    async def __call__(self, work, **options):
        await self.spawn(work, **options)
        return await self.result()

    async def events(self, kind):
        return [event async for event in self.run.events() if event.kind == kind]

    async def steps(self):
        return [event.name for event in await self.events("step")]


@pytest.fixture
async def handler():
    harness = Harness()
    async with testing.env(harness.app, allow_parked=True) as harness.kit:
        yield harness
