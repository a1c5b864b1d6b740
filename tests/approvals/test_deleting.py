"""Deleting a run leaves nothing of it in the system actors that served it."""

import pytest

from perdure import Actor, ApprovalNotFound, Denied, handler, lock, require_approval, wait_signal
from perdure_actors.worker import activation, trimming
from tests.support.processes import phase, until
from tests.support.stored import readable

ARGUMENT, REASON, APPROVER = "Rita's scan", "her cover has lapsed", "nurse Okoro"


@pytest.fixture
def traces(app, server):
    """The keys and rows from which any of these texts can be decrypted."""
    return lambda *texts: readable(server, app, *texts)


@pytest.fixture
def book(app):
    @app.task
    async def book(what: str) -> None:
        try:
            await require_approval("book", {"what": what})
        except Denied:
            await wait_signal("seen")

    return book


async def nowhere(places):
    return not await places


async def in_a_system_actor(places):
    return any(":perdure." in name for name in await places)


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
        assert await traces(APPROVER)
        await run.delete()
        await until(lambda: nowhere(traces(ARGUMENT, REASON, APPROVER)))
        assert [each.args for each in await app.approvals.pending()] == [
            {"what": "somebody else's"}
        ]


async def test_the_arguments_of_a_pending_request_go_with_no_worker(app, book, traces):
    async with app.worker():
        run, _ = await asking(app, book, ARGUMENT)
    async with app:
        assert await traces(ARGUMENT)
        await run.delete()
        assert await traces(ARGUMENT) == []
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
        await until(lambda: in_a_system_actor(traces(run.id)))
        return run

    def forgotten():
        return nowhere(traces("rita-example"))

    async with app.worker():
        await queued("first")
        await phase(await queued("rita-example"), "waiting")
        await app.delete(Patient, "rita-example")
        if when != "stopping":
            await until(forgotten)
        else:
            await Patient.ref("last").visit.send()
            await until(lambda: in_a_system_actor(traces("Patient/last")))
    async with app:
        assert await forgotten()


@pytest.mark.parametrize("decision", ["deny", "grant"])
@pytest.mark.parametrize("cancelled_first", [False, True])
async def test_a_decision_that_no_worker_has_handled_goes_with_its_run(
    app, book, traces, decision, cancelled_first
):
    async with app.worker():
        other, its_request = await asking(app, book, "somebody else's")
        run, request = await asking(app, book, ARGUMENT)
    async with app:
        await app.approvals.grant(its_request.id)
        if decision == "deny":
            await app.approvals.deny(request.id, REASON, by=APPROVER)
        else:
            await app.approvals.grant(request.id, by=APPROVER)
        with pytest.raises(ApprovalNotFound):
            await app.approvals.grant(request.id, "project", by=APPROVER)
        if cancelled_first:
            await run.cancel(force=True)
        assert await traces(APPROVER)
        await run.delete()
        assert await traces(ARGUMENT, REASON, APPROVER) == []
    async with app.worker():
        await other.result()
        assert await app.approvals.pending() == await app.approvals.grants() == []
