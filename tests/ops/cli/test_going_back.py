"""`show --step`, `resume --at` and `fork`, and how `show` and `tail` draw a fork."""

import json

from tests.support.processes import phase

SECRET = "sk-ant-api03-" + "a1B2" * 12
APP = """
@step
async def ask(system: str, messages: list[dict[str, str]]) -> str:
    note("ask")
    return "refund"

@step(at_most_once=True)
async def refund(order: int, password: str) -> str:
    note("refund")
    return "paid"

@step(retry=Retry(attempts=1))
async def send(text: str) -> str:
    if not os.path.exists("mended"):
        raise ValueError("no route")
    return text

@app.task
async def job(text: str, turns: int = 1) -> str:
    history = [{"role": "user", "content": f"{text} {n}"} for n in range(turns)]
    said = await ask("Be kind.\\nBe brief.", history)
    return await send(await refund(7, "hunter2") if said == "refund" else said)

@app.actor
class Chat(Actor):
    @handler
    async def say(self) -> str:
        return await ask("", [])
"""


async def failed(code, *args):
    run = await code.job.options(id="one").spawn(*args)
    await phase(run, "failed")
    return run, [step.seq for step in await run.steps()]


async def test_a_step_is_shown_whole_and_masked(deploy, perdure):
    code = deploy(APP)
    async with code.app.worker():
        _, (ask, refund, send) = await failed(code, f"key {SECRET}\nassistant\x1b[2J", 120)
    rows = [line.split() for line in (await perdure("show", "one")).out.splitlines()]
    assert [int(row[0]) for row in rows if "step" in row] == [ask, refund, send]

    out = (await perdure("show", "one", "--step", ask)).out
    assert "instructions\n  Be kind.\n  Be brief.\n" in out and "→ assistant\n  refund\n" in out
    assert "20 earlier messages" in out and "\n  assistant\\x1b[2J 119\n" in out
    assert SECRET not in out and "\x1b" not in out
    first = (await perdure("show", "one", "--step", ask, "--after", 0, "--json")).json
    assert (len(first["messages"]), first["more_after"], first["result"]) == (100, 100, "refund")
    assert SECRET not in json.dumps(first)

    paid = (await perdure("show", "one", "--step", refund, "--json")).json
    assert paid["arguments"]["order"] == 7 and "hunter2" not in json.dumps(paid)
    assert "→ error\n  ValueError: no route" in (await perdure("show", "one", "--step", send)).out
    (await perdure("show", "one", "--step", 999)).refused(1, f"at {ask}, {refund}, {send}")


async def test_resume_at_a_step(deploy, perdure, fleet, tmp_path):
    code = deploy(APP)
    async with code.app.worker():
        run, (ask, *_) = await failed(code, "hi")
        (await perdure("resume", "one", "--at", ask, "--fresh")).refused(2, "--fresh")
        (await perdure("resume", "--name", "job", "--at", ask)).refused(2, "one run")
        wrong = await perdure("resume", "one", "--at", 999)
        wrong.refused(1, "`perdure show RUN`")
        assert "steps()" not in wrong.err
        (tmp_path / "mended").touch()
        assert (await perdure("resume", "one", "--at", ask)).out == "Resumed one\n"
        assert await run.result() == "paid"
    assert fleet.notes() == ["ask", "refund", "ask"]
    assert '{"before": ' in (await perdure("tail", "one")).out


async def test_a_fork_shows_only_the_effects_that_it_asked_for(deploy, perdure, fleet, tmp_path):
    code = deploy(APP)
    async with code.app.worker():
        _, (ask, _, send) = await failed(code, "hi")
        (tmp_path / "mended").touch()
        fork = ("fork", "one", "--wait", "--at")
        assert (await perdure(*fork, ask, "--id", "no", "--result", '"no"')).out == '"no"\n'
        assert (await perdure(*fork, ask, "--id", "same", "--json")).json["result"] == "paid"
        assert (await perdure("fork", "one", "--at", ask, "--id", "same")).out == "same\n"
        assert (await perdure(*fork, send, "--id", "late")).code == 0
    assert fleet.notes() == ["ask", "refund", "ask"]

    async def steps(*words):
        events = map(json.loads, (await perdure("tail", *words, "--json")).out.splitlines())
        return [(e["kind"], e["name"]) for e in events if e["kind"] in ("step", "claimed")]

    claimed = [("step", "ask"), ("claimed", "refund"), ("step", "refund"), ("step", "send")]
    assert await steps("same") == await steps("same", "--after", ask + 1) == claimed
    assert await steps("no") == [("step", "ask"), ("step", "send")]
    assert "refund" not in (await perdure("show", "no")).out
    late = (await perdure("show", "late")).out
    assert f"one, at {send}" in late and late.count("(inherited)") >= 2
    assert "(inherited) send" not in late
    assert (await perdure("show", "late", "--step", ask, "--json")).json["inherited"]

    (await perdure("fork", "one", "--at", ask, "--key", "k")).refused(1, "--id")
    (await perdure("fork", "one", "--at", ask, "--result", "no")).refused(2, "--result is not JSON")
    (await perdure("fork", "one", "--at", send, "--id", "same")).refused(1, "--id")


async def test_a_message_forks_into_a_new_actor(deploy, perdure):
    code = deploy(APP)
    async with code.app.worker():
        run = await code.Chat.ref("a").say.send()
        await run.result()
        (step,) = await run.steps()
    forked = await perdure("fork", run.id, "--at", step.seq, "--key", "b", "--result", '"x"')
    assert forked.out.startswith("Chat/b~") and "no worker" in forked.err
    assert '"result": "x"' in (await perdure("tail", "Chat", "b", "--no-follow")).out
    (await perdure("fork", forked.out.strip(), "--at", step.seq)).refused(1, "is queued")
