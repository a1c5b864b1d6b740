"""What to run before a deploy, and when something seems wrong."""

import asyncio
import json

import pytest
import redis

from perdure.ops.cli import dry_run, findings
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


def verdicts_in(report):
    troubles = report["runs"] + report["actors"]
    return {subject: trouble["verdict"] for trouble in troubles for subject in trouble["examples"]}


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
        (
            "await charge(10)",
            "await charge(10); await step(name='new')(note)(1); print(1)",
            {"p": "would call"},
        ),
        ("charge(10)", "charge(20)", {"p": "would park"}),
        ("await charge(10)", "await charge(10); 1 / 0", {"p": "would fail"}),
        ("def pay", "def settle", {"p": "has no code"}),
        ("total", "owed", {"Tab/t~a": "would park", "t": "would park"}),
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
    assert verdicts_in(report) == verdicts
    assert (report["checked"], report["actors_checked"]) == (3, 1)
    harmed = sum(verdict != "would call" for verdict in verdicts.values())
    assert (report["harmed"], outcome.code) == (harmed, bool(harmed))
    assert (await perdure("ls", "--json")).json == before
    assert fleet.notes() == ["10"]


async def test_check_lists_each_call_that_would_be_made_in_the_past(perdure, deploy, unfinished):
    steps = "@step\nasync def audit(line: int) -> None: ...\n"
    added = "await audit(1); await charge(10); await step(name='mail')(note)(2)"
    beyond = 'await wait_signal("go"); await step(name="later")(note)(3)'
    code = BEFORE.replace("await charge(10)", added).replace('await wait_signal("go")', beyond, 1)
    deploy(steps + code)
    outcome = await perdure("check", "--json")
    calls = sorted(trouble["reason"].split()[0] for trouble in outcome.json["runs"])
    assert (calls, outcome.code) == (["audit(line=1)", "mail(line=2)"], 0)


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
    report = (await perdure("check", "--json")).json
    assert report.pop("pinned") == {}
    assert report == {"checked": 1, "actors_checked": 0, "harmed": 0, "runs": [], "actors": []}
    deploy(BEFORE.replace("charge(10)", "charge(20)"))
    assert "would park" in (await perdure("check")).out


KEYS = {"a/b~c%", "x}:a:Tab/y", *(f"k{n}" for n in range(18))}
VERSION_2 = "@app.actor(version=2)"
MIGRATE = """total: int = 0

    @classmethod
    def migrate(cls, state, version):
        return """


@pytest.fixture
async def idle(deploy, monkeypatch):
    monkeypatch.setattr(dry_run, "BATCH", 7)
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")
    old = deploy(BEFORE)
    async with old.app.worker():
        await asyncio.gather(*(old.Tab.ref(key).add(1) for key in KEYS))
    return old


@pytest.mark.parametrize(
    ("edits", "verdict", "reason"),
    [
        ({"total: int = 0": "total: int = 0\n    tips: int = 0"}, None, ""),
        ({"@app.actor": VERSION_2, "total: int = 0": MIGRATE + "state"}, None, ""),
        ({"class Tab": "class Bill", "@app.actor": "@app.actor(name='Tab')"}, None, ""),
        ({"total": "owed"}, "would park", "fields that the class lacks: total"),
        ({"total: int = 0": "total: list[int] = []"}, "would park", "does not fit"),
        ({"@app.actor": VERSION_2, "total: int = 0": MIGRATE + "1 / 0"}, "would park", "migrate"),
        ({"total: int = 0": "total: int = 0\n    tip: int = None"}, "would park", "Cannot store"),
        ({"class Tab": "class Bill"}, "has no code", 'name="Tab"'),
    ],
)
async def test_check_loads_idle_actors(perdure, deploy, idle, edits, verdict, reason):
    source = BEFORE
    for old, new in edits.items():
        source = source.replace(old, new)
    new = deploy(source)
    outcome = await perdure("check", "--json", "--examples", 100)
    report = json.loads(outcome.out)
    assert (report["checked"], report["actors_checked"]) == (0, 20)
    assert (outcome.code, report["harmed"]) == ((1, 20) if verdict else (0, 0))
    if verdict:
        (trouble,) = report["actors"]
        assert (trouble["verdict"], set(trouble["examples"])) == (verdict, KEYS)
        assert reason in trouble["reason"]
    if verdict == "would park":
        async with new.app.worker():
            await phase(await new.Tab.ref("k0").add.send(1), "parked")
        assert verdicts_in(json.loads((await perdure("check", "--json")).out))["k0"] == (
            "stays parked"
        )


async def test_check_says_what_it_checked(perdure, deploy, idle):
    deploy(BEFORE.replace("total", "owed"))
    _, row, _, summary = (await perdure("check")).out.splitlines()
    assert row.split()[:4] == ["20", "Tab", "would", "park"] and "…" in row
    assert summary.endswith("Actors' states checked: 20. Harmed by this code: 20.")
    for name in ("Tab.add", "Tab"):
        assert "checked: 20." in (await perdure("check", "--name", name)).out
    assert (await perdure("check", "--json", "--name", "pay")).json["actors_checked"] == 0
    for words in (["--runs-only"], ["--project", "p"]):
        assert "checked: left out. Harmed by this code: 0." in (await perdure("check", *words)).out


async def test_check_without_the_right_to_scan(perdure, deploy, monkeypatch):
    with RedisServer() as server:
        code = deploy(BEFORE)
        monkeypatch.setenv("PERDURE_URL", server.url)
        monkeypatch.setattr(code.app, "url", server.url)
        async with code.app:
            with redis.Redis.from_url(server.url) as admin:
                admin.execute_command("ACL", "SETUSER", "default", "-scan")
        (await perdure("check")).refused(1, "ACL SETUSER <user> +scan")


def test_findings_stay_small_however_the_reasons_vary():
    found = findings.Findings()
    for n in range(1000):
        found.add(str(n), "Tab", findings.Verdict.PARKS, f"items.{n} does not fit")
        found.add(str(n), "pay", findings.Verdict.FAILS, "KeyError: " + "x" * n)
    assert [trouble.count for trouble in found] == [1000, 995, 1, 1, 1, 1, 1]
    assert next(iter(found)).examples == ["0", "1", "2"]
    assert found.harmed == 2000


async def levels(perdure, *words):
    outcome = await perdure("doctor", "--json", *words)
    found = {c["topic"]: c["level"] for c in json.loads(outcome.out) if c["level"] != "ok"}
    assert outcome.code == ("problem" in found.values())
    assert found.pop("history", "warning") == "warning"  # these servers have no history store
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
