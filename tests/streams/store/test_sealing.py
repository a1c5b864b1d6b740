"""Whatever a user's value is part of, the server holds it only sealed."""

from contextvars import ContextVar
from itertools import count

import pytest

from perdure import Actor, App, Retry, RunParked, emit, handler, require_approval, step, wait_signal
from perdure.ops.inspect.timeline import timeline
from perdure_actors.worker import activation
from tests.support.processes import phase, until
from tests.support.stored import in_redis, places_with

PROSE = "Rita has asthma"
VISITOR = ContextVar("visitor", default="")


async def test_no_value_is_stored_in_the_clear(app, server):
    app = App(app.name, app.url, propagate=[VISITOR], secret_patterns=["asthma"])
    attempts = count()

    @step(retry=Retry(attempts=2, backoff=0.001))
    async def flaky(text: str) -> str:
        if not next(attempts):
            raise ValueError(text)
        return text

    @step(at_most_once=True)
    async def once(text: str) -> str:
        return text

    @app.actor
    class Chart(Actor):
        notes: list[str] = []

        @handler
        async def add(self, text: str) -> str:
            self.notes.append(text)
            return text

    @app.task
    async def visit(text: str) -> None:
        emit("noted", await Chart.ref("one").add(await once(await flaky(text))))
        await require_approval("treat", await wait_signal("more"))

    VISITOR.set(PROSE)
    async with app.worker():
        await visit.options(delay=999).spawn(PROSE)
        run = await visit.spawn(PROSE)
        await run.signal("more", PROSE)
        [request] = await until(app.approvals.pending)
        assert places_with(in_redis(server, app), "Rita", "asthma") == []
        await app.approvals.deny(request.id, PROSE, by=PROSE)
        await phase(run, "failed")
        stored = in_redis(server, app)
        assert places_with(stored, "Rita", "asthma") == []
        opened = places_with(stored, "asthma", vault=app.client.store.vault)
        assert {"meta", "s:Chart/one", f"s:/{run.id}"} <= set(opened)


async def test_why_a_run_is_parked_is_sealed_and_is_told_masked(app, server, monkeypatch):
    monkeypatch.setattr(activation, "LINGER_SECONDS", 0.01)
    texts = [PROSE]

    @step
    async def look_up(text: str, password: str) -> None: ...

    @app.task
    async def visit() -> None:
        await look_up(texts[-1], "hunter22")
        await wait_signal("go")

    async with app.worker():
        await phase(run := await visit.spawn(), "waiting")
    texts.append("Rita is well")
    async with app.worker():
        await run.signal("go")
        with pytest.raises(RunParked) as parked:
            await run.result()
        line = await timeline(app.client.store, run.id)
        error = (await run.status()).error
        assert places_with(in_redis(server, app), "Rita", "hunter22") == []
    recorded = f"text='{PROSE}', password='[secret]'"
    assert [span.detail for span in line.spans if span.kind == "step"] == [recorded]
    for told in (str(parked.value), error, line.spans[-1].error):
        assert recorded in told and "Rita is well" in told and "hunter22" not in told
