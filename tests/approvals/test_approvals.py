import asyncio
import random

import pytest

from perdure import (
    ApprovalNotFound,
    Denied,
    InvalidArguments,
    LimitExceeded,
    RunCancelled,
    ScopeRefused,
    require_approval,
    wait_signal,
)
from perdure.approvals import shards
from tests.support.processes import PAYLOAD_MIB, phase, until

ALL = ["once", "run", "session", "project"]
KEY = "sk-proj-" + "a1B2c3D4" * 6


async def pending(app, count=1, **where):
    async def listed():
        requests = await app.approvals.pending(**where)
        return [requests] if len(requests) == count else None

    return (await until(listed, f"{count} pending requests"))[0]


async def audit(run):
    return [(e.name, e.data) async for e in run.events() if e.kind == "approval"]


@pytest.fixture
def ask(app):
    @app.task
    async def ask(tool: str = "deploy", args=None, scopes=ALL, timeout=None) -> str | None:
        return (await require_approval(tool, args, timeout, scopes)).by

    return ask


async def test_parallel_requests_each_get_their_own_answer(app):
    @app.task
    async def three() -> list[str]:
        async def one(n):
            try:
                return (await require_approval("pay", {"n": n})).by
            except Denied as denial:
                return denial.reason

        return await asyncio.gather(*map(one, range(3)))

    async with app.worker():
        run = await three.spawn()
        requests = {request.args["n"]: request for request in await pending(app, 3)}
        assert (await phase(run, "waiting")).waiting_for == "approval of pay"
        await app.approvals.grant(requests[2].id, by="carol")
        await app.approvals.deny(requests[1].id, "too much", by="bob")
        await app.approvals.grant(requests[0].id, by="alice")
        assert await run.result() == ["alice", "too much", "carol"]
        trail = [(name, data["id"], data.get("by")) for name, data in await audit(run)]
    assert trail == [
        *(("requested", requests[n].id, None) for n in range(3)),
        ("granted", requests[2].id, "carol"),
        ("denied", requests[1].id, "bob"),
        ("granted", requests[0].id, "alice"),
    ]


async def test_deciding_needs_no_worker_and_the_first_decision_stands(app, ask):
    async with app.worker():
        run = await ask.options(project="p").spawn()
        [request] = await pending(app)
    async with app:
        grant = await app.approvals.grant(request.id, "project", by="alice")
        with pytest.raises(ApprovalNotFound):
            await app.approvals.deny(request.id, "too late")
        assert await app.approvals.pending() == []
        assert await app.approvals.grants() == [grant]
    async with app.worker():
        assert await run.result() == "alice"
        assert await app.approvals.grants(project="p") == [grant]
        assert [name for name, _ in await audit(run)] == ["requested", "granted"]


async def test_of_two_racing_decisions_the_run_gets_the_one_that_succeeded(app, ask):
    async with app.worker():
        run = await ask.spawn()
        [request] = await pending(app)
        decisions = (app.approvals.grant(request.id, by=name) for name in ("alice", "bob"))
        outcomes = await asyncio.gather(*decisions, return_exceptions=True)
        [won] = [outcome for outcome in outcomes if not isinstance(outcome, ApprovalNotFound)]
        assert await run.result() == won.by


HERE = {"project": "p", "session": "s"}


@pytest.mark.parametrize(
    ("scope", "options", "arguments", "reaches"),
    [
        ("project", {"project": "p", "session": "other"}, {"args": 2}, True),
        ("project", {"project": "other", "session": "s"}, {}, False),
        ("project", {"session": "p"}, {}, False),
        ("project", {}, {}, False),
        ("project", HERE, {"tool": "delete"}, False),
        ("project", HERE, {"scopes": ["once", "run", "session"]}, False),
        ("session", HERE, {"args": 2}, True),
        ("session", {"project": "p", "session": "other"}, {}, False),
        ("session", {"project": "other", "session": "s"}, {}, False),
        ("session", {"session": "s"}, {}, False),
        ("session", {"project": "p"}, {}, False),
        ("session", HERE, {"tool": "delete"}, False),
        ("session", HERE, {"scopes": ["project"]}, False),
        ("run", HERE, {}, False),
        ("once", HERE, {}, False),
    ],
)
async def test_how_far_a_grant_reaches(app, ask, monkeypatch, scope, options, arguments, reaches):
    # At one shard, so that nothing but the grant's own reach keeps the requests apart.
    monkeypatch.setattr(shards, "SHARDS", "0")
    async with app.worker():
        first = await ask.options(**HERE).spawn()
        [request] = await pending(app)
        waiting = await ask.options(**options).spawn(**arguments)
        await pending(app, 2)
        await app.approvals.grant(request.id, scope, by="alice")
        assert await first.result() == "alice"
        later = await ask.options(**options).spawn(**arguments)
        if reaches:
            assert [await waiting.result(), await later.result()] == ["alice", "alice"]
        else:
            assert {r.run_id for r in await pending(app, 2)} == {waiting.id, later.id}


async def test_once_does_not_cover_the_same_call_again(app):
    @app.task
    async def twice() -> list[str]:
        return [(await require_approval("pay", 5, scopes=ALL)).by for _ in range(2)]

    async with app.worker():
        run = await twice.spawn()
        for name in ("alice", "bob"):
            await app.approvals.grant((await pending(app))[0].id, by=name)
        assert await run.result() == ["alice", "bob"]


async def test_once_does_not_cover_arguments_that_a_deploy_has_changed(app):
    amount = 5

    @app.task
    async def pay() -> int:
        await require_approval("pay", amount)
        return amount

    async with app.worker():
        run = await pay.spawn()
        [request] = await pending(app)
    async with app:
        await app.approvals.grant(request.id)
    amount = 5000
    async with app.worker():
        assert [r.args for r in await pending(app)] == [5000]
        await phase(run, "waiting")


async def test_a_run_grant_covers_neither_a_child_nor_a_later_run_with_its_id(app, ask):
    @app.task
    async def parent() -> list[str]:
        names = [(await require_approval("deploy", n, scopes=ALL)).by for n in range(2)]
        return [*names, await ask()]

    async with app.worker():
        for _ in range(2):
            run = await parent.options(id="same", **HERE).spawn()
            await app.approvals.grant((await pending(app))[0].id, "run", by="alice")
            [request] = await pending(app)
            assert request.run_id != run.id
            await app.approvals.grant(request.id, by="bob")
            assert await run.result() == ["alice", "alice", "bob"]
            await until(lambda: no_grants(app), "the grant to end with its run")
            await run.delete()


async def no_grants(app):
    return not await app.approvals.grants()


@pytest.mark.parametrize("ending", ["expiry", "revocation"])
async def test_a_grant_does_not_outlive_its_end(app, ask, ending):
    async with app.worker():
        first = await ask.options(**HERE).spawn()
        lasts = 0.05 if ending == "expiry" else 3600
        grant = await app.approvals.grant((await pending(app))[0].id, "project", lasts, "alice")
        assert (grant.tool, grant.project, grant.by) == ("deploy", "p", "alice")
        assert (grant.expires - grant.created).total_seconds() == lasts
        await first.result()
        if ending == "revocation":
            assert await ask.options(**HERE)() == "alice"
            await app.approvals.revoke(grant.id)
        await until(lambda: no_grants(app))
        with pytest.raises(ApprovalNotFound):
            await app.approvals.revoke(grant.id)
        later = await ask.options(**HERE).spawn()
        assert (await pending(app))[0].run_id == later.id


async def test_a_revocation_is_audited_once_even_with_no_worker_and_its_run_deleted(app, ask):
    async def revocations():
        return [run async for run in app.runs(name="perdure.revocation", project="p")]

    async with app.worker():
        first = await ask.options(**HERE).spawn()
        grant = await app.approvals.grant((await pending(app))[0].id, "session", by="alice")
        await first.result()
        await first.delete()
    async with app:
        await app.approvals.revoke(grant.id, by="bob")
        with pytest.raises(ApprovalNotFound):
            await app.approvals.revoke(grant.id, by="carol")
    async with app.worker():
        [run] = await until(revocations, "the revocation's run")
        [(name, data)] = await audit(run)
    assert (run.id, name) == (f"perdure.revocation.{grant.id}", "revoked")
    assert data.pop("at") > grant.created
    assert data == vars(grant) | {"granted_by": "alice", "by": "bob"}


@pytest.mark.parametrize(
    ("options", "scopes", "scope"),
    [
        ({}, ALL, "project"),
        ({"project": "p"}, ALL, "session"),
        (HERE, ["once"], "run"),
        (HERE, ALL, "everywhere"),
    ],
)
async def test_a_scope_that_is_unset_or_not_accepted_is_refused(app, ask, options, scopes, scope):
    async with app.worker():
        await ask.options(**options).spawn(scopes=scopes)
        [request] = await pending(app)
        with pytest.raises(ScopeRefused, match=scope):
            await app.approvals.grant(request.id, scope)
        assert await app.approvals.pending() == [request]
        assert await app.approvals.grants() == []


@pytest.mark.parametrize("ending", ["cancel", "force", "delete"])
async def test_requests_disappear_with_their_run(app, ask, ending):
    async with app.worker():
        run = await ask.spawn()
        [request] = await pending(app)
        await (run.delete() if ending == "delete" else run.cancel(force=ending == "force"))
        await pending(app, 0)
        with pytest.raises(ApprovalNotFound):
            await app.approvals.grant(request.id)


async def test_a_request_that_the_handler_gives_up_is_withdrawn(app):
    @app.task
    async def impatient() -> None:
        asking = asyncio.create_task(require_approval("pay"))
        await wait_signal("enough")
        asking.cancel()
        await wait_signal("end")

    async with app.worker():
        run = await impatient.spawn()
        await pending(app)
        await run.signal("enough")
        await pending(app, 0)
        await run.signal("end")
        assert [name for name, _ in await audit(run)] == ["requested", "withdrawn"]


@pytest.mark.parametrize("ending", ["denied", "cancelled"])
async def test_a_resumed_run_asks_again(app, ask, ending):
    async with app.worker():
        run = await ask.spawn(args="x" * 5000, timeout=3600)
        [first] = await pending(app)
        await (app.approvals.deny(first.id, "no", "bob") if ending == "denied" else run.cancel())
        with pytest.raises((Denied, RunCancelled), match=r"denied by bob: no|cancelled"):
            await run.result()
        await pending(app, 0)
        await run.resume()
        [second] = await pending(app)
        assert (second.id != first.id, second.args) == (True, first.args)
        await app.approvals.grant(second.id, by="alice")
        assert await run.result() == "alice"
        closed = "denied" if ending == "denied" else "withdrawn"
        assert [n for n, _ in await audit(run)] == ["requested", closed, "requested", "granted"]


async def test_a_timeout_denies_and_a_resume_waits_anew(app, ask):
    async with app.worker():
        run = await ask.spawn(timeout=0.1)
        for _ in range(2):
            with pytest.raises(Denied, match="in time") as denial:
                await run.result()
            assert denial.value.timed_out
            events = [e async for e in run.events() if e.kind == "approval"]
            assert (events[-1].time - events[-2].time).total_seconds() >= 0.1
            await run.resume()
        assert [e.name for e in events] == ["requested", "denied"] * 2


async def test_the_approver_sees_all_but_secrets_and_is_told_of_masks(app, ask):
    body = "Write to ada@example.com. " * 100_000
    async with app.worker():
        await ask.options(session="a").spawn(args={"body": body})
        await ask.options(session="b").spawn(args={"command": f"login {KEY}"})
        [large], [secret] = await pending(app, session="a"), await pending(app, session="b")
        assert (large.args, large.masked) == ({"body": body}, False)
        assert (secret.args, secret.masked) == ({"command": "login [secret]"}, True)
        assert len(await app.approvals.pending(limit=1)) == 1
        assert await app.approvals.count() == 2
        states = [await app.state(shards.ApprovalShard, key) for key in shards.SHARDS]
        assert sum(len(row) for state in states for row in state.requests.values()) < 2000


async def test_more_waiting_mail_than_a_mailbox_loads_is_listed(app):
    @app.task
    async def many() -> None:
        await asyncio.gather(*(require_approval("pay", n) for n in range(1500)))

    async with app.worker():
        run = await many.spawn()
        assert [request.args for request in await pending(app, 1500)] == list(range(1500))
        await run.cancel(force=True)
        await pending(app, 0)


async def test_a_full_shard_refuses(app, ask, monkeypatch):
    monkeypatch.setattr(shards, "MOST_REQUESTS", 1)
    monkeypatch.setattr(shards, "MOST_GRANTS", 0)
    async with app.worker():
        await ask.options(**HERE).spawn()
        [request] = await pending(app)
        with pytest.raises(LimitExceeded, match="approvals are pending"):
            await ask.options(**HERE)()
        with pytest.raises(LimitExceeded, match="grants stand"):
            await app.approvals.grant(request.id, "project")
        assert await app.approvals.pending() == [request]


async def test_bad_input_is_named(app, ask):
    @app.task
    async def huge() -> None:
        await require_approval("upload", "x" * (PAYLOAD_MIB + 1) * 2**20)

    async with app.worker():
        with pytest.raises(InvalidArguments, match="scopes"):
            await ask(scopes="project")
        with pytest.raises(LimitExceeded, match="approve upload"):
            await huge()
        with pytest.raises(ApprovalNotFound, match="pending"):
            await app.approvals.grant("no such request")
        with pytest.raises(InvalidArguments, match="id of a request"):
            await app.approvals.deny(None)


@pytest.mark.parametrize("seed", range(3))
async def test_random_grants_reach_what_a_plain_model_says(app, ask, seed):
    rng, standing = random.Random(seed), {}
    async with app.worker():
        for turn in range(40):
            tool, project, session = (rng.choice(c) for c in ("ab", ["a", "b", None], ["a", None]))
            scopes = rng.sample(["session", "project"], rng.randint(1, 2))
            reaches = {
                scope: (scope, tool, project, session if scope == "session" else None)
                for scope, value in (("session", session), ("project", project))
                if value and scope in scopes
            }
            run = await ask.options(project=project, session=session).spawn(tool, turn, scopes)
            covering = [standing[reach] for reach in reaches.values() if reach in standing]
            if not covering:
                [request] = await pending(app)
                assert request.scopes == ("once", *reaches)
                scope = rng.choice(request.scopes)
                covering = [await app.approvals.grant(request.id, scope, by=str(turn))]
                if scope != "once":
                    standing[reaches[scope]] = covering[0]
            assert await run.result() == covering[0].by
            if standing and rng.random() < 0.2:
                await app.approvals.revoke(standing.pop(rng.choice(list(standing))).id)
        assert {g.id for g in await app.approvals.grants()} == {g.id for g in standing.values()}
