"""Every release must open the files 1.wide.* and 2.*, and finish their runs as their own would."""

import hashlib
import re
import shutil
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

import perdure
from perdure import Budget, Conflict, NotDurable, Omitted, RunCancelled, Usage
from perdure.ops.archive import Archive, import_app
from tests.format.program_2 import SCAN, SYSTEM, LaterOffice, letter
from tests.format.wide_program import LATER, SEAL_KEY, Office, Query, script
from tests.support.model_server import TOKENS, ModelServer
from tests.support.processes import until
from tests.support.servers import RedisServer

FILE = Path(__file__).with_name("1.wide.perdure")
LOG = FILE.with_suffix(".aof")
FILE_2 = FILE.with_name("2.perdure")
SHA256 = {
    FILE: "2a8b982dcb03178502d321e5d4f001a262cc8fd6af94f678964da5f750b3820e",
    LOG: "2b2d2a24e8d63711306eced515e1410b1749acb013bd3737d7cb0f1432557386",
    FILE_2: "98f1a18421218ffd00bbb6df4d083933120256a13e68b181e658407001f44d49",
    FILE_2.with_suffix(".aof"): "4e68230098c75392f76b9897c5aa1d512aaed89984abe7abde691b2c7e0f86cf",
    FILE_2.with_suffix(
        ".sqlite"
    ): "4048959e9f9696a8827cf5b7d4fcce3fb8eea9b77f7fac866a3ea052d5d01f1b",
}
#: What these waiting runs return once the signal `go` has brought a "!" to all but the tree.
WAITING = {
    "restarted": "RESTARTED!",
    "steady": "STEADY!",
    "lock holder": "LOCK HOLDER!",
    "lock waiter": "LOCK WAITER!",
    "generations": "GENERATION ONE!two",
    "draining": "DRAINED [1, 2]! [3]",
    "manager": "MANAGED SIGNALLED+!",
    "victim": "VICTIM!",
    "junk": "NEW JUNK!",
    "pending": "PENDING!",
    "fired": "COROUTINE TIMED OUT!",
    "fired in thread": "THREAD TIMED OUT!",
    "nested": "NESTED 0.2: OUTER!",
    "tied": "TIED 1!",
    "racing": "LOSER CANCELLED TRUE!",
    "catching": "CAUGHT NO 100!",
    "remembering": "RECALLED 460!",
    "defaults": "A10.1 B10.1 C10.2 D10.1 D10.1 D10.1 E10.1 F10.1 1!",
    "speaking": "SPOKE!",
    "drawing": "SAME TRUE!",
    "tree": "RESTARTED!1 STEADY!0",
}
#: Under the rules of format 2, timers with one deadline fire together.
WAITING_2 = WAITING | {"tied": "TIED 2!"}
FAILED = {
    "denied": perdure.Denied,
    "unknown": perdure.OutcomeUnknown,
    "overspent": perdure.BudgetExceeded,
    "gave up": perdure.SupervisorGaveUp,
    "careless": NotDurable,
    "paying": ConnectionError,
    "retried": ConnectionError,
}
#: The steps of the runs that go on by themselves, once the killed worker is found to be dead.
AFTER_THE_KILL = ["permit holder", "permit waiter", f"nested {LATER}: outer"]


@pytest.mark.parametrize("path", SHA256, ids=lambda path: path.name)
def test_the_files_are_the_originals(path):
    assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[path]


@pytest.mark.parametrize(("format", "path"), [(1, FILE), (2, FILE_2)])
def test_every_payload_opens_and_no_traceback_has_a_folder(format, path):
    archive = Archive(path)
    assert archive.header.format == format
    vault = archive.vault(SEAL_KEY)
    text = str([vault.open(entry.payload) for entry in archive.entries() if entry.payload])
    files = re.findall(r'File "([^"]*)"', text)
    assert "wide_program.py" in files and not any("/" in name for name in files)


@pytest.fixture
def model(monkeypatch):
    with ModelServer(script) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
        yield server


PLACES = [(1, "in place"), (1, 1), (1, 4), (2, "in place"), (2, 4)]
only_format_2 = pytest.mark.parametrize("office", PLACES[3:], indirect=True, ids=str)


@pytest.fixture(params=PLACES, ids=str)
async def office(request, app, model, monkeypatch, tmp_path):
    format, place = request.param
    file, history = (FILE, FILE_2)[format - 1], tmp_path / "history.sqlite"
    program = Office if format == 1 else partial(LaterOffice, history=f"sqlite:///{history}")
    with ExitStack() as stack:
        if place == "in place":
            old_server = RedisServer()
            shutil.copy(file.with_suffix(".aof"), old_server.folder / "appendonly.aof")
            if format == 2:
                shutil.copy(file.with_suffix(".sqlite"), history)
            monkeypatch.setenv("PERDURE_SEAL_KEY", SEAL_KEY)
            office = program("office", stack.enter_context(old_server).url)
        else:
            monkeypatch.setenv("PERDURE_PARTITIONS", str(place))
            monkeypatch.setenv("PERDURE_OLD_SEAL_KEY", SEAL_KEY)
            office = program(app.name, app.url)
            await import_app(office.app, file)
        office.format, office.file = format, file
        async with office.app:
            yield office


async def failure(run):
    with pytest.raises(Exception) as caught:
        await run.result()
    return caught.value


async def test_what_was_stored_can_be_read(office):
    app = office.app
    statuses = {each.id: await each.status() async for each in app.runs()}
    waiting = [*WAITING, "cleaning", "clerk", "cashier", "permit waiter", "due"]
    phases = dict.fromkeys(waiting, "waiting") | dict.fromkeys(FAILED, "failed")
    assert {id: statuses[id].phase for id in phases} == phases
    assert "door" in statuses["lock waiter"].waiting_for
    assert "printer" in statuses["permit waiter"].waiting_for
    assert statuses["denied"].error == "Denied: launch was denied by owner: too soon"
    assert statuses["speaking"].usage == Usage(7, 2, 0.25)
    assert statuses["clerk"].usage.tokens == statuses["cashier"].usage.tokens == 2 * TOKENS
    assert statuses["catching"].usage.tokens == 100

    asked = {(each.run_id, each.tool, each.args["order"]) for each in await app.approvals.pending()}
    assert asked == {("clerk", "refund", "A1"), ("cashier", "refund", "B2")}
    assert [(each.id, each.restarts) for each in await app.services()] == [("porter", 0)]
    totals = [(await app.state(office.Tally, key)).total for key in ("main", "junk", "defaults")]
    assert totals == [6, 3, 1]


async def test_its_exceptions_come_back_as_their_own_classes(office):
    errors = {id: await failure(office.app.get_run(id)) for id in FAILED}
    assert {id: error for id, error in errors.items() if not isinstance(error, FAILED[id])} == {}
    denied, overspent = errors["denied"], errors["overspent"]
    assert (denied.tool, denied.reason, denied.by) == ("launch", "too soon", "owner")
    assert (overspent.run_id, overspent.budget) == ("overspent", Budget(tokens=100))
    assert overspent.spent == Usage(90, 10)
    assert type(errors["gave up"].__cause__) is ConnectionError


async def test_a_call_that_is_sent_again_finds_its_run(office):
    defaults, add = office.defaults.options(id="defaults"), office.Tally.ref("main").add
    query = Query(text="a", limit=10)
    for args in ((query, 1), (query,)):
        assert (await defaults.spawn(*args)).id == "defaults"
    assert await office.finding.options(id="found")(Query(text="f", limit=10), page=1) == "f10.1"
    assert await add.options(id="once")(1) == await add.options(id="once")() == 6
    with pytest.raises(Conflict):
        await defaults.spawn(query, 2)


async def test_its_runs_finish_and_repeat_no_step(office, model):
    app, run = office.app, office.app.get_run
    async with app.worker():
        for id in (*(WAITING.keys() - {"tree"}), "cleaning"):
            await run(id).signal("go", "!")
        assert {id: await run(id).result() for id in WAITING} == (WAITING, WAITING_2)[
            office.format - 1
        ]
        assert type(await failure(run("cleaning"))) is RunCancelled

        for request in await app.approvals.pending():
            await app.approvals.grant(request.id, by="owner")
        assert await run("clerk").result() == await run("cashier").result() == "found, refunded"

        await run("paying").resume(fresh=True)
        assert await run("paying").result() == "paid 700 RECEIPT"
        await run("gave up").resume()
        assert await run("gave up").result() is None
        await run("unknown").resume()
        assert type(await failure(run("unknown"))) is perdure.OutcomeUnknown

        (service,) = await app.services()
        await run(service.run_id).signal("carry", "trunk")
        await until(lambda: "trunk" in office.effects)

    new = ["lock waiter", "CLEANUP!", "refund A1", "refund B2", "receipt", "hopeless", "trunk"]
    assert sorted(each for each in office.effects if each not in AFTER_THE_KILL) == sorted(new)
    assert model.turns() == [2, 2]
    # The manager gave none of its orders again.
    assert (await run("retried").status()).phase == "failed"
    assert [(await app.state(office.Tally, key)).total for key in ("main", "junk")] == [6, 3]
    chunks = [event.data async for event in run("speaking").events() if event.kind == "chunk"]
    assert "".join(chunks) == "Good morning"


async def test_the_runs_of_its_killed_worker_finish(office):
    if time.time() < Archive(office.file).header.time / 1000:
        pytest.skip("This machine's clock is behind the archive's.")
    run = office.app.get_run
    async with office.app.worker():
        await run("due").signal("go", "!")
        assert await run("due").result() == f"NESTED {LATER}: OUTER!"
        assert await run("permit waiter").result() == "PERMIT WAITER"
        assert await run("permit holder").result() == "PERMIT HOLDER"
        assert type(await failure(run("begun"))) is perdure.OutcomeUnknown
    assert sorted(office.effects) == sorted(AFTER_THE_KILL)


@only_format_2
async def test_transcripts_projects_schedules_and_versions_can_be_read(office):
    app, run = office.app, office.app.get_run
    lines = (await app.state(office.Desk, "long")).lines
    assert [line.text for line in lines[::2]] == [letter(number) for number in range(31)]
    assert (await run("Desk/long~2").steps())[0].arguments == {"system": SYSTEM, "lines": lines[:5]}
    later = (await run("Desk/long~29").steps())[0].arguments["lines"]
    assert [at for at, line in enumerate(later) if isinstance(line, Omitted)] == [5, 6]
    assert (await app.state(office.Desk, "other")).lines == lines[:42]
    assert (await run("keeping").steps())[0].arguments == {"data": SCAN}
    asked = (await run("clerk").steps())[0].arguments
    assert "A1" in str(asked["messages"]) and "look_up" in str(asked["tools"])

    project = await app.projects.get("acme")
    assert (project.weight, project.budget) == (2, Budget(tokens=10**6))
    assert (await app.usage(project="acme"))["acme"].tokens >= 29 * 29
    (schedule,) = await app.schedules("acme")
    assert (schedule.id, schedule.tz, schedule.paused) == ("leap day", "Europe/Oslo", True)
    assert [each.id async for each in app.runs(tags={"order": "17"})] == ["pinned"]
    assert [(each.name, each.runs) for each in await app.versions.list()] == [("one", 1)]
    assert (await run("fork").status()).forked_from == "story"


@only_format_2
async def test_the_runs_that_use_what_format_2_added_finish(office, model):
    app, run = office.app, office.app.get_run
    drawn, _, _, own_key = [each.result for each in (await run("story").steps())[:4]]
    child_key = await run((await run("story").status()).children[0]).result()
    question = await anext(e async for e in run("posting").events() if e.name == "interrupt")
    results = {
        "pinned": "PINNED!",
        "keeping": "KEPT TRUE URGENT 3!",
        "requesting": "LOOK_UP!",
        "Desk/busy~taker": "first second!",
        "fork": [drawn, "GIVEN!", "wired 5", own_key, child_key],
    }
    async with app.worker():
        for id in (*results, "rewound"):
            await run(id).signal("go", "!")
        await run("posting").signal(question.data["signal"], "?")
        await run("Desk/kept~1").resume()
        results |= {"Desk/busy~taken": "first second!", "posting": "about owls?", "Desk/kept~1": 1}
        assert {id: await run(id).result() for id in results} == results
        assert (await run("rewound").result())[1:3] == ["TOLD!", "wired 5"]
        last = await office.Desk.ref("long").say.send("more")
        assert await last.result() == 64
        lines = (await app.state(office.Desk, "long")).lines
        assert (await last.steps())[0].arguments["lines"] == lines[:-1]
    new = [*["key own", "key child", "story"] * 2, "stumble", "answer"]
    assert sorted(each for each in office.effects if each not in AFTER_THE_KILL) == sorted(new)
    assert model.turns() == []
