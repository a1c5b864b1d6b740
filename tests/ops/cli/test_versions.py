"""Pinned runs on the command line: `versions`, `move`, `check`, `doctor`, `worker` and `dev`."""

import subprocess
import sys

import pytest

from tests.ops.scraping import Samples
from tests.support.processes import phase, until

APP = """
@step
async def ask(prompt: str) -> str:
    note(prompt)
    return prompt

@app.task(pinned=True)
async def job(changes: bool) -> list[str]:
    first = await ask("{0}" if changes else "same")
    await wait_signal("go")
    return [first, await ask("{0}")]

@app.task
async def free() -> None: ...
"""


@pytest.fixture
def release(deploy, monkeypatch):
    def release(version):
        monkeypatch.setenv("PERDURE_VERSION", version)
        return deploy(APP.format(version))

    return release


async def waiting(code, id, changes):
    run = await code.job.options(id=id).spawn(changes)
    await phase(run, "waiting")
    return run


async def diagnosis(perdure):
    rows = (await perdure("doctor")).out.splitlines()
    return [" ".join(row.split()) for row in rows if " versions " in row]


async def test_a_deploy_from_check_to_the_last_move(release, perdure, monkeypatch):
    old = release("v1")
    async with old.app.worker():
        await waiting(old, "changed", True)
        await waiting(old, "same", False)
        new = release("v2")
        found = (await perdure("check", "--json")).json
        verdicts = {each["verdict"]: each["examples"] for each in found["pinned"]["v1"]}
        assert verdicts == {"can move": ["same"], "cannot move": ["changed"]}
        assert (found["harmed"], found["runs"]) == (0, [])
        assert "Pinned to the version v1" in (await perdure("check")).out
        async with new.app.worker():
            assert await diagnosis(perdure) == [
                "ok versions v2 is the newest, and has 0 pinned runs.",
                "ok versions v1 is still needed, for 2 pinned runs.",
            ]
            assert "still needed" in (await perdure("versions")).out
            assert (await perdure("versions", "prefer", "v1")).code == 0
            listed = (await perdure("versions", "--json")).json
            assert [(v["name"], v["runs"], v["newest"]) for v in listed] == [
                ("v1", 2, True),
                ("v2", 0, False),
            ]
            assert "v2 has no pinned runs. Its workers may stop." in (await diagnosis(perdure))[1]
            (await perdure("versions", "prefer", "v9")).refused(1, "v1, v2")
    async with new.app.worker():
        assert (await diagnosis(perdure))[0].startswith("problem versions v1 has 2 pinned runs and")
        pinned = (await perdure("versions", "runs", "v1", "--json")).json
        assert {run["id"] for run in pinned} == {"changed", "same"}
        assert "pinned to  v1" in " ".join((await perdure("show", "same")).out.split(" " * 3))

        (await perdure("move")).refused(2, "--from")
        (await perdure("move", "--from", "v2")).refused(2, "This code is the version v2")
        (await perdure("move", "--from", "v1")).refused(2, "2 runs", "--yes")
        free = await new.free.spawn()
        (await perdure("move", free.id)).refused(1, "not pinned")
        moved = await perdure("move", "--from", "v1", "--yes")
        assert (moved.code, moved.out) == (1, "Moved same\n") and "changed was not" in moved.err
        assert "ask(prompt='v2')" in moved.err and "--force" in moved.err
        assert "perdure resume" not in moved.err
        await new.app.get_run("same").signal("go")
        assert await new.app.get_run("same").result() == ["same", "v2"]
        assert (await perdure("move", "changed", "--force")).code == 0
        await phase(new.app.get_run("changed"), "parked")
    monkeypatch.delenv("PERDURE_VERSION")
    new.app.registry.version = None
    (await perdure("move", "changed")).refused(1, "PERDURE_VERSION")


async def test_code_that_changed_under_the_same_version_is_harm(release, deploy, perdure):
    old = release("v1")
    async with old.app.worker():
        await waiting(old, "one", True)
        assert Samples(await old.app.metrics())("fleet_pinned_runs", version="v1") == 1
    deploy(APP.format("edited"))
    found = await perdure("check")
    assert found.code == 1 and "would park" in found.out


async def test_a_changed_default_or_a_missing_task_keeps_a_run_from_moving(
    release, deploy, perdure
):
    source = APP.format("v1").replace("prompt: str", 'prompt: str = "same"')
    release("v1")
    old = deploy(source)
    async with old.app.worker():
        await waiting(old, "one", False)
    release("v2")
    for edit in (('= "same"', '= "other"'), ("def job", "def renamed")):
        deploy(source.replace('"v1" if changes else "same"', "").replace(*edit))
        found = (await perdure("check", "--json")).json
        assert [each["verdict"] for each in found["pinned"]["v1"]] == ["cannot move"]
        assert (await perdure("move", "one")).code == 1


@pytest.mark.slow
async def test_a_pinned_run_outlasts_a_deploy_and_the_death_of_its_worker(release, fleet):
    old = release("v1")
    first = fleet.start()
    assert "version v1" in first.output
    async with old.app:
        run = await waiting(old, "old", True)
        release("v2")
        fleet.start()
        await until(lambda: "takes no new runs" in first.output)
        first.crash()
        await run.signal("go")

        async def stranded():
            return "v1" in ((await run.status()).waiting_for or "")

        await until(stranded)
        release("v1")
        fleet.start()
        later = await waiting(old, "new", True)
        await later.signal("go")
        assert [await run.result(), await later.result()] == [["v1", "v1"], ["v2", "v2"]]
    assert sorted(fleet.notes()) == ["v1", "v1", "v2", "v2"]


@pytest.mark.slow
async def test_dev_carries_pinned_runs_over_to_the_edited_code(fleet, tmp_path, monkeypatch):
    monkeypatch.delenv("PERDURE_VERSION", raising=False)
    code, log = fleet.deploy(APP.format("first")), tmp_path / "log"
    program = [sys.executable, "-m", "perdure", "dev", f"{code.__name__}:app", "--port", "0"]
    with log.open("w") as out:
        dev = subprocess.Popen(program, cwd=fleet.folder, stdout=out, stderr=out)
    try:
        await until(lambda: "worker ready" in log.read_text())
        async with code.app:
            run = await waiting(code, "one", False)
            assert (await run.status()).version == "dev"
            fleet.options["version"] = "v2"
            fleet.deploy(APP.format("second"), replace=True)
            await until(lambda: "pinned to dev go on" in log.read_text())
            await run.signal("go")
            assert await run.result() == ["same", "second"]
        dev.terminate()
        assert dev.wait(30) == 0
    finally:
        dev.kill()
        print(log.read_text())
