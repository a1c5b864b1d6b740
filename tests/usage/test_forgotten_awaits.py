"""A forgotten await. The run stops before it acts on what it never got, and says where."""

import asyncio
import gc
import runpy
from contextlib import suppress
from functools import partial

import pytest

from perdure import (
    Actor,
    NotDurable,
    Unstorable,
    handler,
    require_approval,
    step,
    wait_signal,
)
from tests.support.processes import phase, until

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.mark.parametrize(
    "forgotten", ["send", "child", "Box.put", "require_approval", "wait_signal", "sleep"]
)
async def test_a_forgotten_await_fails_the_run_before_its_next_effect(app, send, sent, forgotten):
    @app.task
    async def child() -> None:
        await send("from the child")

    @app.actor
    class Box(Actor):
        @handler
        async def put(self) -> None: ...

    calls = {
        "send": lambda: send("lost"),
        "child": lambda: child.spawn(),
        "Box.put": lambda: Box.ref("a").put(),
        "require_approval": lambda: require_approval("refund"),
        "wait_signal": lambda: wait_signal("go"),
        "sleep": lambda: asyncio.sleep(60),
    }

    @app.task
    async def careless() -> None:
        await send("before")
        calls[forgotten]()
        await asyncio.gather(child(), send("after"))

    async with app.worker():
        advice = rf"{forgotten}\(\) was called and never awaited.*Put `await`.*awaits.py, line \d"
        with pytest.raises(NotDurable, match=advice):
            await careless()
        assert [run async for run in app.runs(name="child")] == []
    assert sent == ["before"]


async def test_a_check_that_is_not_awaited_does_not_count_as_true(app, send, sent):
    @step
    async def is_allowed() -> bool:
        return False

    @app.task
    async def careless() -> None:
        if is_allowed():
            await send("refund")

    async with app.worker():
        with pytest.raises(NotDurable, match=r"is_allowed\(\) was called and never awaited"):
            await careless()
    assert sent == []


@pytest.mark.parametrize("earlier", [[], ["before"]])
async def test_once_the_await_is_added_a_resume_repeats_nothing(app, send, sent, earlier):
    fixed = False

    @app.task
    async def careless() -> None:
        for text in earlier:
            await send(text)
        if fixed:
            await send("once")
        else:
            send("once")

    async with app.worker():
        run = await careless.spawn()
        await phase(run, "failed")
        fixed = True
        await run.resume()
        await run.result()
    assert sent == [*earlier, "once"]


async def test_a_call_that_is_kept_and_never_awaited_is_logged(app, send, caplog):
    @app.task
    async def careless() -> None:
        _receipt = send("lost")

    async with app.worker():
        await careless()
    assert "The handler careless: send() was called and never awaited" in caplog.text


@pytest.mark.parametrize("effect", ["step", "child"])
async def test_nothing_starts_past_an_approval_that_is_kept_unawaited(app, send, sent, effect):
    @app.task
    async def child() -> None:
        await send("refund")

    @app.task
    async def careless() -> None:
        allowed = require_approval("refund")
        if allowed:
            await (send("refund") if effect == "step" else child())

    async with app.worker():
        with pytest.raises(NotDurable, match=r"require_approval\(\) was called and never awaited"):
            await careless()
        assert [run async for run in app.runs(name="child")] == []
    assert sent == []


async def test_an_approval_may_be_awaited_beside_a_step(app, send, sent):
    @app.task
    async def careful() -> None:
        await asyncio.gather(send("draft"), require_approval("refund"))
        await send("refund")

    async with app.worker():
        run = await careful.spawn()
        await app.approvals.grant((await until(app.approvals.pending))[0].id)
        await run.result()
    assert sent == ["draft", "refund"]


async def test_an_unawaited_call_is_not_sent_as_text(app, send, sent):
    @step
    async def look_up() -> str:
        return "Ada"

    @app.task
    async def careless() -> None:
        await send("Why do I get <coroutine object look_up at 0x7f00>?")
        name = look_up()
        await send("Dear {}".format(name))  # noqa: UP032

    async with app.worker():
        with pytest.raises(NotDurable, match=r"look_up\(\) was called and never awaited"):
            await careless()
    assert sent == ["Why do I get <coroutine object look_up at 0x7f00>?"]


async def test_a_call_that_is_returned_without_await_fails_the_run(app, send):
    call = send("lost")

    @app.task
    async def careless() -> None:
        return call

    async with app.worker():
        with pytest.raises(Unstorable, match=r"result of careless.*never awaited. Put `await`"):
            await careless()
    call.close()  # or Python would warn of it during some other test


async def test_calls_may_be_awaited_later_or_dropped_by_a_timeout(app, send, sent):
    async def later(call):
        await asyncio.sleep(3600)
        await call

    @app.task
    async def careful() -> str:
        for call in [send("a"), send("b")]:
            await call
        with suppress(TimeoutError):
            await asyncio.wait_for(later(send("too late")), 0.001)
        return "done"

    async with app.worker():
        assert await careful() == "done"
    assert sent == ["a", "b"]


async def test_a_forgotten_await_in_a_client_names_the_task(app, caplog):
    @app.task
    async def greet() -> None: ...

    with pytest.warns(RuntimeWarning, match="never awaited") as warned:
        greet.spawn()
    assert warned[0].filename == __file__
    assert "greet() was called and never awaited, so it did not run. Put `await`" in caplog.text


async def test_an_approval_that_a_helper_drops_stops_the_run(app, send, sent):
    async def allowed() -> bool:
        approval = require_approval("refund")
        return approval is not None

    @app.task
    async def careless() -> None:
        if await allowed():
            await send("refund")

    async with app.worker():
        with pytest.raises(NotDurable, match="require_approval"):
            await careless()
    assert sent == []


@pytest.mark.parametrize("guard", ["is_allowed", "check", "wait_signal", "in a helper"])
@pytest.mark.parametrize("effect", ["step", "gather", "child"])
async def test_a_check_that_is_kept_in_a_variable_does_not_count_as_true(
    app, send, sent, guard, effect
):
    @step
    async def is_allowed() -> bool:
        return False

    @app.task
    async def check() -> bool:
        return False

    @app.task
    async def child() -> None:
        await send("mail")

    def act():
        if effect == "gather":
            return asyncio.gather(send("mail"), send("more mail"))
        return send("mail") if effect == "step" else child()

    async def helper():
        ok = is_allowed()
        if ok:
            await act()

    call = {"is_allowed": is_allowed, "check": check}.get(guard, lambda: wait_signal("go", bool))

    async def careless() -> None:
        ok = call()
        if not ok:
            return
        await act()

    async def careless_through_a_helper() -> None:
        await helper()

    task = app.task(careless_through_a_helper if guard == "in a helper" else careless)
    async with app.worker():
        name = guard.replace("in a helper", "is_allowed")
        with pytest.raises(NotDurable, match=rf"{name}\(\) was called.*variable ok at .*line \d"):
            await task()
        assert [run async for run in app.runs(name="child")] == []
    assert sent == []


async def test_a_variable_may_be_tested_before_it_is_awaited(app, send, sent):
    @app.task
    async def careful() -> None:
        later, either, first = send("later"), send("either"), send("first")
        if later:
            await first
        await (either or later)
        await send("between")
        await later

    async with app.worker():
        await careful()
    assert sent == ["first", "either", "between", "later"]


async def test_steps_that_a_handler_leaves_behind_are_named(app, send, sent, caplog):
    @app.task
    async def careless() -> None:
        asyncio.gather(send("a"), send("b"))

    async with app.worker():
        await careless()
    assert "careless returned without waiting for send" in caplog.text
    assert sent == []


async def test_a_plain_def_step_that_drops_a_call_fails(app, send):
    @step
    def notify() -> None:
        send("lost")

    @app.task
    async def job() -> None:
        await notify()

    async with app.worker():
        with pytest.raises(NotDurable, match="cannot await, so make that call from the handler"):
            await job()


@pytest.mark.parametrize("use", [lambda name, send: send(name), lambda name, send: name.upper()])
async def test_using_a_coroutine_as_its_result_points_to_await(app, send, use):
    @step
    async def look_up() -> str:
        return "Ada"

    @app.task
    async def careless() -> None:
        await use(look_up(), send)

    async with app.worker():
        with pytest.raises(Exception, match="ut `await` before"):
            await careless()


async def test_an_approval_that_one_run_forgot_fails_no_other(app, send, sent):
    forgotten = []

    @app.task
    async def careless() -> None:
        forgotten.append(require_approval("refund"))

    @app.task
    async def innocent() -> None:
        del forgotten[0]  # as the garbage collector may at any moment
        await send("mail")

    async with app.worker():
        await careless()
        await innocent()
    assert sent == ["mail"]


MISTAKES = [
    "allowed(\n)",
    "alias = allowed; alias()",
    "bound = partial(allowed); bound()",
    "policy.allowed()",
    "policy()",
    "Policy().allowed()",
    "wrapper()",
    "name = 'allowed'; getattr(policy, name)()",
    "checks = {1: allowed}; checks.get(1)()",
    "match 1:\n        case 1 if allowed(): pass",
    "renamed()",
    "child.options(id='c')()",
    "child.options(id='c').spawn()",
    "Box.ref('a').put()",
    "Box.ref('a').put.options(id='p')()",
    "if (\n    policy\n    and allowed()\n): pass",
    "while not allowed(): pass",
    "assert allowed()",
    "both = allowed() and policy",
    "word = 'yes' if allowed() else 'no'",
    "orders = [order for order in 'ab' if allowed()]",
    "await send(f'{allowed()}')",
    "await send('{ok}'.format(\n    ok=allowed(),\n))",
    "ok = allowed(); await send(f'{ok!r}')",
    "ok = allowed(); await send('%s %s' % (ok, 1))",
    "ok = allowed(); await send('Is it? ' + str(ok))",
    "ok: bool = policy.allowed()",
    "ok = wrapper()",
    "ok = renamed()",
]


async def test_each_way_to_write_the_mistake_is_caught(app, send, sent, tmp_path):
    @step
    def allowed() -> bool:
        return False

    @step(name="other")
    async def renamed() -> None: ...

    @app.task
    async def child() -> None: ...

    @app.actor
    class Box(Actor):
        @handler
        async def put(self) -> None: ...

    class Policy:
        async def allowed(self) -> bool:
            return False

        __call__ = allowed

    def wrapper():
        return allowed()

    names = {**locals(), "policy": Policy(), "partial": partial}
    tasks = {}
    for number, mistake in enumerate(MISTAKES):
        path = tmp_path / f"careless{number}.py"
        path.write_text(f"async def careless():\n    {mistake}\n    await send('refund')\n")
        tasks[mistake] = app.task(name=path.stem)(runpy.run_path(path, names)["careless"])

    missed = []
    async with app.worker():
        for mistake, task in tasks.items():
            with suppress(NotDurable):
                await task()
                missed.append(mistake)
    assert (missed, sent) == ([], [])


async def test_calls_that_correct_code_drops_are_only_logged(app, send, sent, caplog):
    def forget(calls):
        return len([calls.pop()])

    class Socket:
        send = staticmethod(gc.collect)

    @app.task
    async def careful() -> None:
        calls = [send("cleared"), send("forgotten"), send("popped")]
        calls.pop()
        forget(calls)
        calls.clear()
        cycle = [send("collected")]
        cycle.append(cycle)
        del cycle
        Socket.send()
        await send("last")

    async with app.worker():
        await careful()
    assert sent == ["last"]
    assert caplog.text.count("The handler careful: send() was called and never awaited") == 4


async def test_a_call_may_be_awaited_by_way_of_another_name(app, send, sent):
    @app.task
    async def careful() -> None:
        calls, shared = {"a": send("in a dict")}, None
        found = calls.get("a")
        enclosed = send("enclosed")
        spare = send("closed")

        async def prepare():
            nonlocal shared
            shared = send("shared")
            await send("first")
            await enclosed

        if found:
            await prepare()
        spare.close()
        await calls["a"]
        await shared

    async with app.worker():
        await careful()
    assert sent == ["first", "enclosed", "in a dict", "shared"]


async def test_without_its_source_a_mistake_is_only_logged(app, send, sent, caplog):
    names = {"send": send, "__name__": "typed_in"}
    exec("async def careless():\n    send('lost')\n    await send('next')", names)
    careless = app.task(names["careless"])

    async with app.worker():
        await careless()
    assert sent == ["next"]
    assert "send() was called and never awaited" in caplog.text


async def test_a_call_that_is_compared_or_unpacked_is_caught_too(app, send, sent):
    @step
    async def find() -> None:
        return None

    @app.task
    async def compared() -> None:
        if find() != "denied":
            await send("mail")

    @app.task
    async def kept_and_compared() -> None:
        user = find()
        if user is not None:
            await send("mail")

    @app.task
    async def named_in_the_test() -> None:
        if user := find():
            await send(f"mail to {user}")

    @app.task
    async def unpacked() -> None:
        text, user = "mail", find()
        if user:
            await send(text)

    @app.task
    async def in_a_discarded_list() -> None:
        [find() for _ in range(2)]
        await send("mail")

    @app.task
    async def careful() -> None:
        calls = [_last := send(text) for text in "ab"]
        first, second = send("c"), send("d")
        if (third := send("e")) is not None and first is not second:
            await send("before")
        for call in [*calls, first, second, third]:
            await call

    async with app.worker():
        for task in (compared, kept_and_compared, named_in_the_test, unpacked, in_a_discarded_list):
            with pytest.raises(NotDurable, match=r"find\(\) was called and never awaited"):
                await task()
        await careful()
    assert sent == ["before", *"abcde"]
