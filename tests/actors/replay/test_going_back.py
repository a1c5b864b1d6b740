"""`fork` and `resume(at=)`: what is kept, what runs again, and that no effect is doubled."""

import asyncio
import random
import time
import uuid
from collections import Counter

import pytest
from pydantic import BaseModel

from perdure import (
    Actor,
    App,
    Budget,
    Conflict,
    ForkRefused,
    InvalidArguments,
    ResumeRefused,
    RunParked,
    Supervisor,
    current_step,
    emit,
    handler,
    lock,
    patched,
    require_approval,
    rng,
    step,
    take_messages,
    wait_signal,
)
from tests.actors.runs import echo, outcome, until
from tests.streams.store.keys import data_keys
from tests.support.history import all_moved
from tests.support.processes import until as eventually
from tests.support.stored import noise

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["fork", "resume"])
def back(request):
    """Takes a run back to before its step with this index, and gives the run that goes on."""

    async def go(run, index, **options):
        at = (await run.steps())[index].seq
        if request.param == "fork":
            return await run.fork(at=at, **options)
        await run.resume(at=at, **options)
        return run

    go.refused = ForkRefused if request.param == "fork" else ResumeRefused
    return go


async def failed(task, *args):
    run = await task.spawn(*args)
    with pytest.raises(ValueError, match="wrong"):
        await outcome(run)
    return run


def check(world):
    """Fails the run, outside any step, until the test has mended the code."""
    if not world.get("mended"):
        raise ValueError("wrong")


async def test_a_run_of_100_steps_goes_back_to_its_17th_with_84_new_calls(app, back):
    world, calls = {}, []

    @step
    async def ask(history: list[str]) -> str:
        calls.append(len(history))
        current_step().stream("text")
        current_step().usage(10, 1)
        return f"{len(history)} {'new' if world else 'old'} " + "word " * 10

    @app.task
    async def agent() -> list[str]:
        history = []
        for _ in range(100):
            history.append(await ask(history))
        check(world)
        return history

    async with app.worker():
        run = await failed(agent)
        world["mended"], calls[:] = True, []
        again = await back(run, 16)
        history = await outcome(again)
        assert calls == list(range(16, 100))
        assert [text.split()[1] for text in history] == ["old"] * 16 + ["new"] * 84
        steps = await again.steps()
        assert [each.arguments["history"] for each in steps] == [history[:n] for n in range(100)]
        if again != run:
            assert [each.inherited for each in steps] == [True] * 16 + [False] * 84
            status = await again.status()
            assert (status.usage.tokens, status.forked_from) == (84 * 11, run.id)
            assert (await run.status()).phase == "failed"
            chunks = [event.data async for event in again.events() if event.kind == "chunk"]
            assert "".join(chunks) == "text" * 100


async def test_a_fork_outlives_its_original_and_leaves_nothing_when_deleted(app):
    calls = []

    @app.task
    async def child(n: int) -> int:
        calls.append(n)
        return n

    @app.task
    async def job() -> list:
        spawned = await child.spawn(1)
        first = await child(2)
        await asyncio.sleep(0.05)
        return [first, await echo("a" * 500), await echo("b"), await spawned.result()]

    async with app.worker():
        await outcome(run := await job.options(tags={"order": "7"}, project="p").spawn())
    async with app:
        before = await run.status()
        fork = await run.fork(at=(await run.steps())[1].seq, id="second")
        assert fork == await run.fork(at=(await run.steps())[1].seq, id="second")
        with pytest.raises(Conflict):
            await run.fork(at=(await run.steps())[0].seq, id="second")
        assert await run.status() == before
        await run.delete()
    async with app.worker():
        assert await outcome(fork) == [2, "a" * 500, "b", 1]
        assert sorted(calls) == [1, 2]
        assert [each async for each in app.runs(project="p", tags={"order": "7"})] == [fork]
        assert (await fork.steps())[0].arguments == {"text": "a" * 500}
        await fork.delete()
        assert not {key for key in await data_keys(app) if key[:2] in ("g:", "s:", "a:", "r:")}


async def test_the_clock_and_randomness_replay_up_to_the_branch_point_and_differ_after(app, hasty):
    def draw():
        return f"{time.time()} {random.random()} {uuid.uuid4()} {rng().random()}"

    @app.task
    async def job() -> list[str]:
        drawn = []
        for _ in range(4):
            async with asyncio.timeout(60):
                drawn.append(await echo(draw()))
            await asyncio.sleep(0.01)
        return drawn

    async with app.worker():
        first = await outcome(run := await job.spawn())
        second = await outcome(fork := await run.fork(at=(await run.steps())[1].seq))
        third = await outcome(await fork.fork(at=(await fork.steps())[2].seq))
        early = await outcome(await fork.fork(at=(await fork.steps())[0].seq))
    assert (second[:2], third[:3], early[:1]) == (first[:2], second[:3], first[:1])
    for one, other in ((first[2], second[2]), (second[3], third[3]), (first[1], early[1])):
        assert not set(one.split()) & set(other.split())


class Answer(BaseModel):
    text: str


@pytest.mark.parametrize("prompt", ["same", "reworded"])
async def test_a_result_stands_in_for_the_step(app, hasty, prompt):
    world, calls = {"prompt": "same"}, []

    @step
    async def ask(prompt: str, n: int) -> Answer:
        calls.append(n)
        return Answer(text="real")

    @app.task
    async def job() -> list[str]:
        answers = [await ask("", 0), await ask(world["prompt"], 1)]
        await asyncio.sleep(0.02)
        return [answer.text for answer in (*answers, await ask(world["prompt"], 2))]

    async with app.worker():
        await outcome(run := await job.spawn())
        at, world["prompt"] = (await run.steps())[1].seq, prompt
        with pytest.raises(InvalidArguments, match="result of ask"):
            await run.fork(at=at, result=5)
        fork = await run.fork(at=at, result={"text": "given"})
        assert await outcome(fork) == ["real", "given", "real"]
        assert calls == [0, 1, 2, 2]
        assert [each.attempts for each in await fork.steps()] == [1, 0, 1]


async def test_an_earlier_step_that_has_changed_parks_or_is_kept(app, back):
    world = {"prompt": "old"}

    @app.task
    async def job() -> list[str]:
        texts = [await echo(f"{world['prompt']} {n}") for n in range(3)]
        check(world)
        return texts

    async with app.worker():
        runs = [await failed(job), await failed(job)]
        world |= {"prompt": "new", "mended": True}
        with pytest.raises(RunParked):
            await outcome(await back(runs[0], 1))
        kept = await back(runs[1], 1, on_divergence="keep")
        assert await outcome(kept) == ["old 0", "new 1", "new 2"]


async def test_the_same_call_keeps_its_idempotency_key_in_children_too(app, back):
    world, keys = {}, []

    @step
    async def send(to: str) -> None:
        keys.append((to, current_step().idempotency_key))

    @app.task
    async def child(depth: int) -> None:
        await (child(depth - 1) if depth else send("deep"))

    @app.task
    async def job() -> None:
        await echo("first")
        await send("own")
        await send("changed" if world else "to change")
        await child(2)
        check(world)

    async with app.worker():
        run = await failed(job)
        world["mended"] = True
        await outcome(await back(run, 0))
    assert (keys[0], keys[2]) == (keys[3], keys[5])
    assert len({key for _, key in keys}) == 4


@pytest.mark.parametrize("where", ["here", "in a child"])
@pytest.mark.parametrize("amount", [10, 20])
async def test_the_same_at_most_once_call_gets_its_outcome_and_another_parks(
    app, back, hasty, where, amount
):
    world, refunds = {"amount": 10}, []

    @step(at_most_once=True)
    async def refund(amount: int) -> str:
        refunds.append(amount)
        return f"receipt {len(refunds)}"

    @app.task
    async def child(amount: int) -> str:
        return await refund(amount)

    @app.task
    async def job() -> str:
        await echo("first")
        await echo("think")
        is_new = patched("later") if world.get("mended") else True
        receipt = await (refund if where == "here" else child)(world["amount"])
        await asyncio.sleep(0.02)
        await echo("last")
        check(world)
        return receipt if is_new else "patched() took the old path"

    async with app.worker():
        run = await failed(job)
        world |= {"amount": amount, "mended": True}
        again = await back(run, 1, on_divergence="keep")
        if amount == 20:
            with pytest.raises(RunParked):
                await outcome(again)
            assert [each.name for each in await again.steps()] == ["echo", "echo"]
            assert refunds == [10]
            await again.resume(on_divergence="rerun")
        assert await outcome(again) == f"receipt {amount // 10}"
        names = [each.name for each in await again.steps()]
        assert names == ["echo", "echo", *["refund"] * (where == "here"), "echo"]
        # A fork of that knows of the effects too.
        assert await outcome(await again.fork(at=(await again.steps())[0].seq))
    assert refunds == [10, 20][: amount // 10]


async def test_an_at_most_once_step_of_a_later_child_that_failed_is_not_repeated(app, back):
    world, refunds = {}, []

    @step(at_most_once=True)
    async def refund() -> None:
        refunds.append(1)

    @app.task
    async def child() -> None:
        await refund()
        check(world)

    @app.task
    async def job() -> None:
        await echo("first")
        await child()

    async def parked():
        return [each async for each in app.runs(phase="parked")]

    async with app.worker():
        run = await failed(job)
        world["mended"] = True
        await back(run, 0)
        await eventually(parked)
    assert refunds == [1]


async def test_a_later_message_or_signal_is_not_sent_twice(app, back):
    world = {}

    @app.actor
    class Account(Actor):
        total: int = 0

        @handler
        async def add(self, amount: int) -> int:
            self.total += amount
            return self.total

    @app.task
    async def listener() -> list[str]:
        return [await wait_signal("note", str), await wait_signal("note", str)]

    @app.task
    async def job() -> int:
        await echo("first")
        await Account.ref("a").add(5)
        await listener.get_run("listener").signal("note", "same")
        check(world)
        await listener.get_run("listener").signal("note", "new")
        return await Account.ref("a").add(1)

    async with app.worker():
        heard = await listener.options(id="listener").spawn()
        run = await failed(job)
        world["mended"] = True
        assert await outcome(await back(run, 0)) == 6
        assert await outcome(heard) == ["same", "new"]


@pytest.mark.parametrize(("tool", "index", "asks"), [
    ("refund", 1, 1), ("refund", 2, 1), ("refund", 3, 0), ("pay back", 1, 1), ("pay back", 3, 0),
])  # fmt: skip
async def test_an_approval_is_asked_again_if_its_tool_comes_later(app, back, tool, index, asks):
    world = {}

    @step
    async def refund(amount: int) -> None:
        pass

    @app.task
    async def job() -> None:
        await echo("first")
        await require_approval(tool, {"amount": 5}, timeout=600)
        await echo("log")
        await refund(5)
        await echo("last")
        check(world)

    async def grant():
        (request,) = await eventually(app.approvals.pending)
        await app.approvals.grant(request.id)

    async with app.worker():
        run = await job.spawn()
        await grant()
        with pytest.raises(ValueError, match="wrong"):
            await outcome(run)
        world["mended"] = True
        again = await back(run, index)
        for _ in range(asks):
            await grant()
        await outcome(again)


async def test_signals_before_the_step_are_kept_and_those_taken_after_it_are_awaited(app, back):
    world = {}

    @app.task
    async def job() -> list[str]:
        first = await wait_signal("go", str)
        await echo("between")
        second = await wait_signal("more", str)
        check(world)
        return [first, second]

    async with app.worker():
        run = await job.spawn()
        await run.signal("go", "one")
        await until(run, "more")
        await run.signal("more", "two")
        with pytest.raises(ValueError, match="wrong"):
            await outcome(run)
        world["mended"] = True
        again = await back(run, 0)
        await until(again, "more")
        await again.signal("more", "three")
        assert await outcome(again) == ["one", "three"]


async def test_a_point_inside_a_lock_or_with_an_unfinished_child_is_refused(app, back):
    world = {}

    @app.task
    async def child() -> None:
        await wait_signal("go")

    @app.task
    async def job() -> None:
        async with lock("l"):
            await echo("locked")
        spawned = await child.spawn()
        await echo("beside the child")
        await asyncio.sleep(0.01)
        await spawned.signal("go")
        await spawned.result()
        await echo("after")
        check(world)

    async with app.worker():
        run = await failed(job)
        with pytest.raises(back.refused, match="held a lock"):
            await back(run, 0)
        with pytest.raises(back.refused, match="had not finished"):
            await back(run, 1)
        world["mended"] = True
        await outcome(await back(run, 2))


async def test_only_a_run_that_has_stopped_goes_back_and_only_to_a_step(app, back):
    @app.task
    async def job() -> None:
        await echo("first")
        try:
            await wait_signal("never")
        finally:
            await echo("cleanup")

    async with app.worker():
        run = await job.spawn()
        await until(run, "never")
        with pytest.raises(back.refused, match="is waiting"):
            await back(run, 0)
        await run.cancel()
        await eventually(lambda: is_cancelled(run))
        with pytest.raises(back.refused, match="cleanup"):
            await back(run, 1)
        with pytest.raises(ResumeRefused, match="unwound"):
            await run.resume(at=(await run.steps())[0].seq)
        with pytest.raises(InvalidArguments, match="has no step at 1"):
            await run.fork(at=1)
        with pytest.raises(InvalidArguments, match="has no key"):
            await run.fork(at=(await run.steps())[0].seq, key="k")
        await until(await run.fork(at=(await run.steps())[0].seq), "never")


async def is_cancelled(run):
    return (await run.status()).phase == "cancelled"


async def test_a_parked_run_goes_back(app, back, hasty):
    world = {"prompt": "old"}

    @app.task
    async def job() -> list[str]:
        texts = [await echo("first"), await echo(world["prompt"])]
        if world["prompt"] == "old":
            await wait_signal("go")
        return texts

    async with app.worker():
        await until(run := await job.spawn(), "go")
    world["prompt"] = "new"
    async with app.worker():
        await run.signal("go")
        with pytest.raises(RunParked):
            await outcome(run)
        assert await outcome(await back(run, 1)) == ["first", "new"]


def notebook_of(app, world):
    @app.actor
    class Notebook(Actor):
        lines: list[str] = []

        @handler
        async def write(self, text: str) -> list[str]:
            taken = [message["text"] for message in await take_messages(limit=1)]
            self.lines += [await echo(f"{text} after {len(self.lines)} " + "." * 300), *taken]
            await self.commit()
            self.lines.append(await suffix())
            return self.lines

    @step
    async def suffix() -> str:
        return world["suffix"]

    return Notebook


@pytest.mark.parametrize("cold", [False, True])
async def test_a_message_forks_into_a_new_actor_with_the_state_that_it_found(app, tmp_path, cold):
    if cold:
        app = App(app.name, app.url, history=f"sqlite:///{tmp_path}/history.db", hot=0)
    world = {"suffix": "old"}
    Notebook, first = notebook_of(app, world), noise(2**21) if cold else "a"
    async with app.worker():
        await Notebook.ref("n").write(first)
    async with app:
        run, _ = [await Notebook.ref("n").write.send(text) for text in ("b", "taken")]
    async with app.worker():
        lines = await outcome(run)
        await Notebook.ref("n").write("c")
        world["suffix"], at = "new", (await run.steps())[1].seq
        if cold:
            await all_moved(app)
        with pytest.raises(Conflict, match="another key"):
            await run.fork(at=at, key="n")
        fork = await run.fork(at=at, key="m")
        await app.delete(Notebook, "n")
        assert await outcome(fork) == [*lines[:-1], "new"]
        if cold:
            await all_moved(app)
        assert (await Notebook.ref("m").write("d"))[:-2] == [*lines[:-1], "new"]
        assert (await fork.steps())[0].arguments == {"text": lines[2]}
        unnamed = await fork.fork(at=(await fork.steps())[0].seq)
        assert (await outcome(unnamed))[:4] == lines[:4]


async def test_resume_at_is_refused_once_the_state_has_changed(app):
    @app.actor
    class Tally(Actor):
        count: int = 0

        @handler
        async def add(self, fails: bool) -> None:
            self.count += len(await echo("x"))
            check({"mended": not fails})

    async with app.worker():
        run = await Tally.ref("t").add.send(True)
        await Tally.ref("t").add(False)
        with pytest.raises(ResumeRefused, match="state"):
            await run.resume(at=(await run.steps())[0].seq)


async def test_a_fork_of_a_child_is_a_root_with_only_its_own_budget(app):
    @step
    async def spend() -> None:
        current_step().usage(10)

    @app.task
    async def child() -> None:
        for _ in range(3):
            await spend()

    @app.task
    async def parent() -> None:
        await child.options(budget=Budget(tokens=35))()

    async with app.worker():
        await outcome(top := await parent.options(budget=Budget(tokens=31)).spawn())
        run = app.get_run((await top.status()).children[0])
        await outcome(fork := await run.fork(at=(await run.steps())[0].seq))
        assert ((await fork.status()).parent, (await top.status()).usage.tokens) == (None, 30)
        await fork.top_up(tokens=1)


async def test_a_supervised_past_is_inherited(app):
    tries = Counter()

    @step
    async def work() -> None:
        tries["work"] += 1
        check({"mended": tries["work"] > 1})

    @app.task
    async def child() -> None:
        await work()

    @app.task
    async def job() -> str:
        async with Supervisor(backoff=0.01) as supervisor:
            await supervisor.spawn(child)
        emit("supervised", 1)
        return await echo("after")

    async with app.worker():
        await outcome(run := await job.spawn())
        assert await outcome(await run.fork(at=(await run.steps())[0].seq, result="x")) == "x"
    assert tries["work"] == 2


@pytest.mark.parametrize("seed", range(6))
async def test_going_back_again_and_again_repeats_only_later_steps(app, hasty, seed):
    dice, ran = random.Random(seed), Counter()
    plan = [[dice.random() < 0.3 for _ in range(dice.randint(1, 3))] for _ in range(4)]

    async def body(name: str) -> str:
        ran[name] += 1
        await asyncio.sleep(dice.random() / 200)
        return f"{name} {ran[name]}"

    plain, once = step(name="plain")(body), step(name="once", at_most_once=True)(body)

    @app.task
    async def job() -> None:
        for row, wave in enumerate(plan):
            calls = ((once if one else plain)(f"{row}.{at}") for at, one in enumerate(wave))
            await asyncio.gather(*calls)
            await asyncio.sleep(0.002)
        check({})

    async with app.worker():
        run = await failed(job)
        for _ in range(5):
            steps, before = await run.steps(), ran.copy()
            index = dice.randrange(len(steps))
            if dice.random() < 0.5:
                run = await run.fork(at=steps[index].seq)
            else:
                await run.resume(at=steps[index].seq)
            with pytest.raises(ValueError, match="wrong"):
                await outcome(run)
            again = [each.arguments["name"] for each in steps[index:] if each.name == "plain"]
            assert ran - before == Counter(again)
            assert len(await run.steps()) == len(steps)
