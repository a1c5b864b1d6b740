"""What to run before a deploy, and when something seems wrong."""

import json

import pytest

from tests.support.processes import phase
from tests.support.servers import RedisServer

BEFORE = """
@step
async def charge(amount: int) -> None:
    note(amount)

@app.task
async def pay() -> None:
    await charge(10)
    await wait_signal("go")

@app.actor
class Tab(Actor):
    total: int = 0

    @handler
    async def add(self, amount: int) -> None:
        self.total += amount
        if amount > 1:
            await wait_signal("go")

    @handler
    async def close(self, tip: int) -> None: ...
"""


@pytest.fixture
async def unfinished(deploy):
    old = deploy(BEFORE)
    async with old.app.worker():
        tab = old.Tab.ref("t")
        await tab.add(1)
        await phase(await old.pay.options(id="p").spawn(), "waiting")
        await phase(await tab.add.options(id="a").send(2), "waiting")
        await tab.close.options(id="c").send(3)
    return old


@pytest.mark.parametrize(
    ("old", "new", "verdicts"),
    [
        ("", "", {}),
        ("await charge(10)", "await charge(10); await step(name='new')(note)(1); print(1)", {}),
        ("charge(10)", "charge(20)", {"p": "would park"}),
        ("await charge(10)", "await charge(10); 1 / 0", {"p": "would fail"}),
        ("def pay", "def settle", {"p": "has no code"}),
        ("total", "owed", {"Tab/t~a": "would park"}),
        ("tip: int", "gratuity: int", {"Tab/t~c": "would park"}),
    ],
)
async def test_check_foretells_and_changes_nothing(
    perdure, deploy, fleet, unfinished, old, new, verdicts
):
    deploy(BEFORE.replace(old, new))
    before = (await perdure("ls", "--json")).json
    outcome = await perdure("check", "--json")
    report = json.loads(outcome.out)
    assert {run["id"]: run["verdict"] for run in report["runs"]} == verdicts
    assert (report["checked"], outcome.code) == (3, len(verdicts))
    assert (await perdure("ls", "--json")).json == before
    assert fleet.notes() == ["10"]


async def test_check_agrees_with_a_worker(perdure, deploy, unfinished):
    new = deploy(BEFORE.replace("charge(10)", "charge(20)"))
    foretold = (await perdure("check")).out
    assert "charge(amount=10)" in foretold and "charge(amount=20)" in foretold
    assert "--on-divergence" in foretold
    async with new.app.worker():
        await new.app.get_run("p").signal("go")
        await phase(new.app.get_run("p"), "parked")
        assert (await perdure("check", "--json")).json["runs"][0]["verdict"] == "stays parked"
        shown = (await perdure("show", "p", "--json")).out
        assert "--on-divergence keep" in shown and "on_divergence" not in shown
        await perdure("resume", "--phase", "parked", "--on-divergence", "keep", "--yes")
        await phase(new.app.get_run("p"), "done")


async def test_check_replays_a_resumed_run(perdure, deploy):
    old = deploy(BEFORE.replace('await wait_signal("go")', "1 / 0"))
    async with old.app.worker():
        await phase(run := await old.pay.spawn(), "failed")
    await perdure("resume", run.id)
    deploy(BEFORE)
    assert (await perdure("check", "--json")).json == {"checked": 1, "harmed": 0, "runs": []}
    deploy(BEFORE.replace("charge(10)", "charge(20)"))
    assert "would park" in (await perdure("check")).out


async def levels(perdure, *words):
    outcome = await perdure("doctor", "--json", *words)
    found = {c["topic"]: c["level"] for c in json.loads(outcome.out) if c["level"] != "ok"}
    assert outcome.code == ("problem" in found.values())
    return found


async def test_doctor_on_workers_and_the_key(perdure, deploy, monkeypatch):
    code = deploy(BEFORE)
    assert await levels(perdure) == {"app": "warning"}
    with monkeypatch.context() as patch:
        patch.delenv("PERDURE_SEAL_KEY")
        assert await levels(perdure) == {"seal key": "problem"}
    async with code.app:
        assert await levels(perdure) == {"workers": "warning"}
    await perdure("spawn", "pay")
    assert await levels(perdure) == {"workers": "problem"}
    async with code.app.worker(queues=["other"]):
        assert "--queue default" in (await perdure("doctor")).out
    async with code.app.worker():
        assert await levels(perdure) == {}
    monkeypatch.setenv("PERDURE_SEAL_KEY", "another key, which is long enough too")
    assert await levels(perdure) == {"seal key": "problem"}


async def test_doctor_does_not_take_an_unreadable_app_for_a_new_one(perdure, deploy, monkeypatch):
    async with deploy(BEFORE).app:
        monkeypatch.setattr("perdure_streams.store.settings.FORMAT", 0)
        assert await levels(perdure) == {"app": "problem"}


async def test_doctor_gives_the_fix_for_an_unsafe_server(perdure, monkeypatch, seal_key):
    with RedisServer(appendfsync="everysec") as server:
        monkeypatch.setenv("PERDURE_URL", server.url)
        assert (await levels(perdure, "-a", "shop"))["persistence"] == "problem"
        assert "CONFIG SET appendfsync always" in (await perdure("doctor", "-a", "shop")).out
        monkeypatch.setenv("PERDURE_DURABILITY", "relaxed")
        assert (await levels(perdure, "-a", "shop"))["persistence"] == "warning"
