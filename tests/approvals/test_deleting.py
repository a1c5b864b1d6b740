"""Deleting a run leaves nothing of it in the system actors that served it."""

import pytest

from perdure import Actor, Denied, handler, lock, require_approval, wait_signal
from perdure_actors.worker import activation, trimming
from tests.support.processes import phase, until
from tests.support.stored import in_redis, places_with

ARGUMENT, REASON, APPROVER = "Rita's scan", "her cover has lapsed", "nurse Okoro"


@pytest.fixture
def traces(app, server):
    """The keys from which any of these texts can be decrypted."""
    return lambda *texts: places_with(in_redis(server, app), *texts, vault=app.client.store.vault)


@pytest.fixture
def book(app):
    @app.task
    async def book(what: str) -> None:
        try:
            await require_approval("book", {"what": what})
        except Denied:
            await wait_signal("seen")

    return book


async def asking(app, call, *args, **options):
    """A run, once its request is pending. All are in one project, and so at one shard."""
    run = await call.options(project="clinic", **options).spawn(*args)

    async def its_request():
        return [each for each in await app.approvals.pending() if each.run_id == run.id]

    return run, (await until(its_request))[0]


@pytest.mark.parametrize("decision", ["deny", "grant"])
async def test_a_decision_goes_with_its_run(app, book, traces, monkeypatch, decision):
    # The shard is neither released nor due for its periodic trim.
    monkeypatch.setattr(activation, "LINGER_SECONDS", 300)
    monkeypatch.setattr(trimming, "PAUSE_SECONDS", 300)
    async with app.worker():
        await asking(app, book, "somebody else's")
        run, request = await asking(app, book, ARGUMENT)
        if decision == "deny":
            await app.approvals.deny(request.id, REASON, by=APPROVER)
            await run.signal("seen")
        else:
            assert (await app.approvals.grant(request.id, by=APPROVER)).by == APPROVER
        await run.result()
        assert f"s:/{run.id}" in traces(APPROVER)
        await run.delete()
        await until(lambda: not traces(ARGUMENT, REASON, APPROVER))
        assert [each.args for each in await app.approvals.pending()] == [
            {"what": "somebody else's"}
        ]


async def test_the_arguments_of_a_pending_request_go_with_no_worker(app, book, traces):
    async with app.worker():
        run, _ = await asking(app, book, ARGUMENT)
    async with app:
        assert traces(ARGUMENT) == [f"s:/{run.id}"]
        await run.delete()
        assert traces(ARGUMENT) == []
        assert await app.approvals.pending() == []


@pytest.mark.parametrize("when", ["idle", "busy", "stopping"])
async def test_a_deleted_actor_is_soon_unknown_to_its_lock(app, traces, monkeypatch, when):
    monkeypatch.setattr(activation, "LINGER_SECONDS", 0.05 if when == "idle" else 300)
    monkeypatch.setattr(trimming, "PAUSE_SECONDS", 0 if when == "busy" else 300)

    @app.actor
    class Patient(Actor):
        @handler
        async def visit(self) -> None:
            async with lock("room"):
                await wait_signal("leave")

    async def queued(key):
        run = await Patient.ref(key).visit.send()
        await until(lambda: any("perdure." in name for name in traces(run.id)))
        return run

    def forgotten():
        return not traces("rita-example")

    async with app.worker():
        await queued("first")
        await phase(await queued("rita-example"), "waiting")
        await app.delete(Patient, "rita-example")
        if when != "stopping":
            await until(forgotten)
        else:
            await Patient.ref("last").visit.send()
            await until(lambda: any("perdure." in name for name in traces("Patient/last")))
    async with app:
        assert forgotten()
