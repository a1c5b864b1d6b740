"""Looking at runs and acting on them."""

import asyncio
import json
import random
from contextlib import aclosing

import pytest

from perdure import current_step
from perdure.ops.inspect.text import harmless, one_line
from perdure_streams.store.admin.retention import RetentionSweep
from perdure_streams.store.operations import reading
from tests.support.audit import revokers
from tests.support.processes import phase, until

SHOP = """
from datetime import date
from pydantic import BaseModel

class Order(BaseModel):
    item: str
    due: date

@step
async def price(item: str) -> int:
    note(f"price {item}")
    return len(item)

@app.task
async def quote(order: Order, times: int = 1) -> str:
    emit("quoting", order.item)
    return f"{await price(order.item) * times} by {order.due:%A}"

@app.task
async def basket() -> str:
    return await quote(Order(item="tea", due=date(2030, 1, 1)))

@app.task
async def wait() -> str:
    return (await wait_signal("go", Order)).due.strftime("%A")

broken = True

@app.task
async def flaky(text: str) -> int:
    cost = await price(text)
    if broken:
        raise ValueError(text)
    return cost

@app.actor
class Cart(Actor):
    items: list[str] = []

    @handler
    async def add(self, item: str) -> int:
        self.items.append(item)
        return len(self.items)
"""
ORDER = '{"item": "tea", "due": "2030-01-01"}'


@pytest.fixture
async def shop(deploy):
    module = deploy(SHOP)
    async with module.app.worker():
        yield module


async def test_spawn_takes_typed_json_by_position_name_and_file(perdure, shop, tmp_path):
    (tmp_path / "order.json").write_text(ORDER)
    done = await perdure(
        "spawn", "quote", "@order.json", "times=2", "--id", "q", "--wait", "--json"
    )
    assert done.json == {"id": "q", "result": "6 by Tuesday"}
    assert (await perdure("spawn", "quote", ORDER, "2", "--id", "q")).out == "q\n"
    (await perdure("spawn", "quote", ORDER, "--id", "q")).refused(1, "Use another --id.")
    (await perdure("spawn", "flaky", '"oops"', "--wait")).refused(1, "ValueError: oops")


async def test_ls_filters_and_limits(perdure, shop):
    for number in range(3):
        await shop.Cart.ref("c").add.options(id=str(number), project=f"p{number % 2}")("tea")
    await phase(await shop.wait.options(id="w").spawn(), "waiting")

    async def ids(*words):
        return [run["id"] for run in (await perdure("ls", "--json", *words)).json]

    assert await ids("-n", 2) == ["w", "Cart/c~2"]
    assert await ids("--project", "p0") == ["Cart/c~2", "Cart/c~0"]
    assert await ids("--phase", "waiting", "--app", shop.app.name) == ["w"]
    listed = await perdure("ls", "-n", 1)
    assert "the signal go" in listed.out and "more than these 1" in listed.err
    assert "more than these 1" in (await perdure("ls", "-n", 1, "--json")).err


async def test_finding_by_tag_time_and_key_and_adding_up_usage(perdure, deploy):
    shop = deploy(SHOP.replace("return len(item)", "current_step().usage(3, 4, 0.5); return 1"))
    shop.broken, shop.current_step = False, current_step
    async with shop.app.worker():
        await shop.flaky.options(id="a", project="acme", tags={"order": "1=2", "to": "eu"})("tea")
        await shop.flaky.options(id="b", tags={"to": "eu"})("tea")
        for key in ("c2", "c1", "d"):
            await shop.Cart.ref(key).add.options(project=key)("tea")

    async def ids(*words):
        return [run["id"] for run in (await perdure("ls", "--json", *words)).json]

    assert await ids("--tag", "to=eu", "--since", "1h") == ["b", "a"]
    assert await ids("--tag", "to=eu", "--tag", "order=1=2", "--since", "2020-01-01") == ["a"]
    assert await ids("--until", "1h") == await ids("--since", "2999-01-01T09:00+01:00") == []
    assert "order=1=2, to=eu" in (await perdure("show", "a")).out
    (await perdure("ls", "--tag", "order")).refused(1, "order=1234")
    (await perdure("ls", "--since", "May")).refused(2, "2027-01-31")
    assert (await perdure("actors", "Cart", "--prefix", "c")).out == "c1\nc2\n"
    assert (await perdure("actors", "Cart", "--project", "d", "--json")).json == ["d"]
    spent = {"input_tokens": 3, "output_tokens": 4, "cost": 0.5}
    by_project = [{"project": None, **spent}, {"project": "acme", **spent}]
    assert (await perdure("usage", "--json")).json == by_project
    assert (await perdure("usage", "--by", "name")).out.split()[-4:] == [
        "flaky",
        "6",
        "8",
        "1.0000",
    ]


async def test_show_has_the_timeline_and_the_tree(perdure, shop):
    await shop.basket.options(id="b")()
    shown = (await perdure("show", "b", "--json")).json
    (child,) = shown["tree"]["children"]
    assert shown["result"] == "3 by Tuesday"
    assert shown["status"]["children"] == [child["status"]["id"]]
    assert "└── quote  done" in (await perdure("show", "b")).out
    drawn = (await perdure("show", child["status"]["id"])).out
    assert "step price(item='tea') → 3" in drawn


async def test_show_names_the_signals_that_a_run_left_unread(perdure, shop):
    await phase(run := await shop.wait.options(id="w").spawn(), "waiting")
    for name in ("og", "og", "go"):
        await perdure("signal", "w", name, ORDER)
    await run.result()
    assert (await perdure("show", "w", "--json")).json["status"]["unread_signals"] == {"og": 2}
    assert "og (2)" in (await perdure("show", "w")).out


async def test_tail_follows_a_run_to_its_end_and_signal_wakes_it(perdure, shop):
    run = await shop.wait.options(id="w").spawn()
    await phase(run, "waiting")
    assert "end" not in (await perdure("tail", "w", "--no-follow")).out
    assert (await perdure("signal", "w", "go", ORDER)).code == 0
    events = list(map(json.loads, (await perdure("tail", "w", "--json")).out.splitlines()))
    assert [event["kind"] for event in events] == ["message", "start", "signal", "end"]
    assert events[-1]["data"] == "Tuesday"
    (await perdure("signal", "w", "go", ORDER)).refused(1, "takes no more signals")


async def test_tail_waits_for_what_is_to_come(perdure, shop, capsys):
    run = await shop.wait.options(id="w").spawn()
    tail = asyncio.create_task(perdure("tail", "w"))
    await until(lambda: "message" in capsys.readouterr().out)
    await run.cancel()
    assert (await tail).code == 0


async def test_state_now_and_then_and_delete(perdure, shop):
    cart = shop.Cart.ref("a/b~c")
    await perdure("spawn", "Cart.add", '"tea"', "--key", "a/b~c", "--wait")
    await cart.add("jam")
    assert (await perdure("state", "Cart", "a/b~c", "--json")).json == {"items": ["tea", "jam"]}
    events = (await perdure("tail", "Cart", "a/b~c", "--no-follow", "--json")).out.splitlines()
    at = next(e["seq"] for e in map(json.loads, events) if e["kind"] == "end")
    assert "['tea']" in (await perdure("state", "Cart", "a/b~c", "--at", at)).out
    (await perdure("delete", "Cart", "a/b~c")).refused(2, "--yes")
    assert await cart.add("oil") == 3
    assert (await perdure("delete", "Cart", "a/b~c", "--yes")).code == 0
    (await perdure("state", "Cart", "a/b~c")).refused(1, "no actor Cart")


async def test_delete_a_run(perdure, shop):
    await shop.basket.options(id="b")()
    assert (await perdure("delete", "b", "-y", "--json")).json == {"deleted": "b"}
    assert (await perdure("ls", "--json")).json == []


async def test_cancel_by_filter_asks_first_and_spares_the_rest(perdure, shop):
    runs = [await shop.wait.options(id=f"w{n}", project=f"p{n % 2}").spawn() for n in range(4)]
    for run in runs:
        await phase(run, "waiting")
    (await perdure("cancel")).refused(2, "ids, or filters")
    (await perdure("cancel", "--project", "p0")).refused(2, "2 runs", "--yes")
    dry = await perdure("cancel", "--project", "p1", "--dry-run")
    assert dry.out == "Would cancel w3\nWould cancel w1\n"
    assert len((await perdure("cancel", "--project", "p0", "--yes", "--json")).json) == 2
    for run, wanted in zip(runs, ["cancelled", "waiting"] * 2, strict=True):
        await phase(run, wanted)
    partly = await perdure("cancel", "nobody", "w1")
    assert partly.code == 1 and "no run nobody" in partly.err
    await phase(runs[1], "cancelled")


async def test_resume_by_filter_keeps_finished_steps(perdure, shop, fleet):
    runs = [await shop.flaky.spawn(text) for text in ("a", "bb")]
    for run in runs:
        await phase(run, "failed")
    shop.broken = False
    assert (await perdure("resume", "--name", "flaky", "-y")).out.count("Resumed") == 2
    assert [await run.result() for run in runs] == [1, 2]
    assert sorted(fleet.notes()) == ["price a", "price bb"]
    (await perdure("resume", runs[0].id)).refused(1, "is done")
    (await perdure("cancel", runs[0].id)).refused(1, "is done")


async def test_a_refused_resume_names_the_command(perdure, deploy):
    code = deploy("""
        @step
        async def echo(n: int) -> int:
            return n

        @app.actor
        class Box(Actor):
            n: int = 0

            @handler
            async def divide(self, by: int) -> None:
                self.n += 1 // await echo(by)
    """)
    async with code.app.worker():
        await phase(run := await code.Box.ref("k").divide.send(0), "failed")
        await code.Box.ref("k").divide(1)
        (await perdure("resume", run.id)).refused(1, "`perdure resume RUN --fresh`")


async def test_tail_of_an_unfinished_run_begins_at_its_message(perdure, deploy, monkeypatch):
    code, starts, history = deploy(SHOP), [], reading.history

    def spy(store, address, after):
        starts.append(after)
        return history(store, address, after)

    async with code.app.worker():
        await code.Cart.ref("c").add("tea")
    async with code.app:
        run = await code.Cart.ref("c").add.send("jam")
    monkeypatch.setattr(reading, "history", spy)
    event = (await perdure("tail", run.id, "--no-follow", "--json")).json
    assert starts == [event["seq"] - 1] != [0]


async def test_approvals(perdure, deploy, monkeypatch):
    code = deploy("""
        @app.task
        async def pay(amount: int) -> str:
            try:
                return (await require_approval("pay", {"n": amount}, scopes=("once", "project"))).by
            except Denied as denial:
                return denial.reason
    """)
    async with code.app.worker():
        runs = [await code.pay.options(project="p").spawn(n) for n in (1, 2)]

        async def both():
            found = (await perdure("approvals", "--json")).json
            return len(found) == 2 and {r["args"]["n"]: r["id"] for r in found}

        ids = await until(both)
        assert '{"n": 2}' in (await perdure("approvals")).out
        assert (await perdure("approvals", "reveal", ids[2])).json == {"n": 2}
        await perdure("approvals", "deny", ids[1], "--reason", "too much")
        await perdure("approvals", "grant", ids[2], "--scope", "project", "--by", "lead")
        assert [await run.result() for run in runs] == ["too much", "lead"]
        (await perdure("approvals", "grant", ids[1])).refused(1, "No request")
        assert "project p" in (await perdure("approvals", "grants")).out
        monkeypatch.setenv("PERDURE_APP", "missing:app")
        name = ("--app", code.app.name)
        (grant,) = (await perdure("approvals", *name, "grants", "--json")).json
        assert (await perdure("approvals", "revoke", grant["id"], "--by", "bo", *name)).code == 0
        assert await code.app.approvals.grants() == []
        assert await revokers(code.app) == ["bo"]


NASTY = "[bold red]x[/] [/] :smile: \x1b]0;title\x07\x9b2J\u202e"


async def test_what_users_wrote_stays_text(perdure, shop):
    await phase(await shop.flaky.options(id=NASTY, project=NASTY).spawn(NASTY), "failed")
    await shop.Cart.ref(NASTY).add(NASTY)
    for words in (
        ["ls"],
        ["show", NASTY],
        ["tail", NASTY],
        ["tail", "Cart", NASTY, "--no-follow"],
        ["state", "Cart", NASTY],
        ["resume", NASTY, "--dry-run"],
        ["show", NASTY + "?"],
    ):
        for form in ([], ["--json"]):
            outcome = await perdure(*words, *form)
            printed = outcome.out + outcome.err
            assert "[bold red]x[/] [/] :smile:" in printed, words
            assert not set(printed) & set("\x1b\x07\x9b\u202e"), words


def test_any_text_is_made_printable():
    seeded = random.Random(1)
    ranges = [(0, 0x100), (0x2000, 0x2070), (0xD700, 0xE100)]
    for _ in range(300):
        text = "".join(chr(seeded.randrange(*seeded.choice(ranges))) for _ in range(20))
        assert len(one_line(text).encode().decode().splitlines()) == 1
        assert all(c in "\n\t" or " " <= c < "\x7f" or c > "\x9f" for c in harmless(text))


async def test_secrets_are_masked_even_those_that_only_the_apps_code_knows(perdure, deploy):
    code = deploy("""
        app = App(app.name, app.url, secret_patterns=[r"VAULT-[0-9]+"])
        LEAK = "VAULT-123456 of jo@example.com"

        @step
        async def speak() -> None:
            for piece in ("said VAULT-12", "3456 of jo@exam", "ple.com"):
                current_step().stream(piece)
                await asyncio.sleep(0.08)
            await asyncio.Event().wait()

        @app.actor
        class Safe(Actor):
            held: str = ""

            @handler
            async def keep(self, text: str) -> str:
                self.held = text
                return text

        @app.task
        async def leak(text: str) -> None:
            emit("seen", text)
            plan([text])
            try:
                await asyncio.wait_for(speak(), 0.5)
            finally:
                raise ValueError(text)
    """)
    async with code.app.worker():
        await phase(await code.leak.options(id="r").spawn(code.LEAK), "failed")
        kept = await perdure("spawn", "Safe.keep", json.dumps(code.LEAK), "--key", "k", "--wait")
    printed = [kept.out, (await perdure("state", "Safe", "k")).out]
    for words in (["ls"], ["show", "r"], ["tail", "r"]):
        for more in ([], ["--app", code.app.name], ["--app", code.app.name, "--json"]):
            printed.append((await perdure(*words, *more)).out)
    for text in printed:
        assert " of " in text and "VAULT-12" not in text and "jo@" not in text, text
    (await perdure("state", "Safe", "k", "--app", code.app.name)).refused(2, "needs the app's code")


async def test_tail_from_inside_a_streamed_secret_shows_none_of_it(perdure, deploy):
    code = deploy("""
        @step
        async def speak() -> None:
            for piece in ("use sk-proj-a1B2", "c3D4" * 8 + " here"):
                current_step().stream(piece)
                await asyncio.sleep(0.08)
            await asyncio.Event().wait()

        @app.task
        async def leak() -> None:
            await speak()
    """)
    async with code.app.worker():
        run = await code.leak.options(id="r").spawn()
        async with aclosing(run.events()) as events:
            chunks = (event async for event in events if event.kind == "chunk")
            first, _ = await anext(chunks), await anext(chunks)
        words = ("tail", "r", "--no-follow", "--after", str(first.seq))
        assert (await perdure(*words)).out.rstrip().endswith('speak "[secret] here"')
        await run.cancel()
        await phase(run, "cancelled")
    reset, whole = [line for line in (await perdure(*words)).out.splitlines() if "speak" in line]
    assert "reset" in reset and whole.endswith('"use [secret] here"')


async def test_show_makes_up_no_result_for_a_run_that_retention_removed(perdure, deploy):
    code = deploy("""
        @app.task
        async def answer() -> int:
            return 42
    """)
    async with code.app.worker():
        await code.answer.options(id="old")()
        store = code.app.client.store
        await RetentionSweep(store, store.partition_of("old"), 0).run(0)
    shown = (await perdure("show", "old")).out
    assert "Retention has removed" in shown and "null" not in shown
    assert (await perdure("show", "old", "--json")).json["trimmed"]


async def test_a_request_is_found_by_its_run_if_that_has_only_one(perdure, deploy):
    code = deploy("""
        import asyncio

        @app.task
        async def pay() -> None:
            await asyncio.gather(*(require_approval("pay", {"n": n}) for n in (1, 2)))
    """)

    async def both():
        found = await code.app.approvals.pending()
        return len(found) == 2 and sorted(found, key=lambda request: request.args["n"])

    async with code.app.worker():
        run = await code.pay.spawn()
        first, second = await until(both)
        (await perdure("approvals", "grant", run.id)).refused(2, "has 2", first.id, second.id)
        (await perdure("approvals", "deny", first.id[:8])).refused(2, f"Give {first.id} (pay).")
        assert await both()
        await perdure("approvals", "grant", first.id)
        denied = await perdure("approvals", "deny", run.id, "--json")
        assert denied.json == {"denied": second.id} and 'pay {"n": 2}' in denied.err
        await phase(run, "failed")
        (await perdure("approvals", "grant", run.id)).refused(1, "a request's own id")


async def test_spawn_and_show_say_when_no_worker_can_take_the_run(perdure, deploy):
    code = deploy(SHOP)
    spawned = await perdure("spawn", "basket", "--id", "b")
    assert spawned.out == "b\n"
    for outcome in (spawned, await perdure("show", "b")):
        assert "Start one with `perdure worker MODULE:APP`.\n" in outcome.err
    async with code.app.worker():
        assert (await perdure("spawn", "wait")).err == ""
        assert "--queue gpu" in (await perdure("spawn", "wait", "--queue", "gpu")).err
        await code.app.get_run("b").result()
    assert (await perdure("show", "b")).err == ""


async def test_show_is_brief_about_a_crowd_and_gives_the_budgets(perdure, deploy):
    code = deploy("""
        import asyncio
        from perdure import Budget, continue_as_new

        @app.task
        async def child(n: int) -> int:
            if n == 0:
                continue_as_new(1)
            return 1 // (n - 55)

        @app.task
        async def crowd() -> None:
            own = child.options(id="own", budget=Budget(cost=0.5))(0)
            await asyncio.gather(own, *map(child, range(1, 60)), return_exceptions=True)
    """)
    async with code.app.worker():
        await code.crowd.options(id="c", budget=code.Budget(tokens=5000))()
    brief = (await perdure("show", "c")).out
    assert len(brief.splitlines()) < 60 and "5,000 tokens" in brief
    assert "child  failed" in brief and "and 50 done: perdure ls --parent c" in brief
    assert (await perdure("show", "c", "--all")).out.count("── child") == 60
    assert "cost 0.5; 5,000 tokens, shared under c" in (await perdure("show", "own")).out
    budgets = (await perdure("show", "c", "--json")).json["budgets"]
    assert budgets == [{"run": "c", "tokens": 5000, "cost": None}]


async def test_what_a_task_group_failed_with_is_shown_everywhere(perdure, deploy, caplog):
    code = deploy("""
        import asyncio

        async def fail():
            raise ValueError("the cause")

        @app.task
        async def grouped() -> None:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
    """)
    async with code.app.worker():
        said = [(await perdure("spawn", "grouped", "--id", "g", "--wait")).err]
        said.append((await code.app.get_run("g").status()).error)
    for words in (["ls"], ["show", "g"]):
        said += [(await perdure(*words, *app)).out for app in ([], ["--app", code.app.name])]
    for text in (*said, caplog.text):
        assert "ValueError: the cause" in text


@pytest.mark.parametrize("words", [[], ["cancel"], ["tail"], ["approvals", "grant"]])
async def test_help_shows_no_value_for_a_flag(perdure, words):
    shown = (await perdure(*words, "--help")).out
    assert "--help" in shown and "bool" not in shown.lower()
