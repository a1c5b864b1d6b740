"""What holds for every framework."""

import asyncio
import itertools
import threading
from dataclasses import dataclass, field

import pydantic_ai
import pytest

from perdure import (
    Budget,
    BudgetExceeded,
    ConfigError,
    NotDurable,
    OutcomeUnknown,
    PerdureError,
    Retry,
    RunParked,
    current_step,
    step,
    wait_signal,
)
from perdure_streams.protocol.entries import Chunk
from perdure_streams.store.operations.reading import history
from tests.integrations.kits import KITS
from tests.integrations.replays import live_and_replayed, of_kind, until_event
from tests.support.model_server import INPUT_TOKENS, OUTPUT_TOKENS, TOKENS
from tests.support.processes import until

every_api = pytest.mark.parametrize("kit", KITS)


@pytest.fixture(params=KITS[:2])
def kit(request):
    return request.param


def calling(*calls):
    return lambda request: " | ".join(request.results) if request.results else list(calls)


def task_of(app, agent):
    @app.task
    async def answer(prompt: str) -> str:
        return await agent.run(prompt)

    return answer


@every_api
@pytest.mark.parametrize("stream", [False, True])
async def test_steps_text_and_usage_are_recorded_once(app, model, kit, stream):
    threads, minute = [], itertools.count()

    def double(n: int) -> int:
        threads.append(threading.current_thread())
        return 2 * n

    model.script = calling(("double", {"n": 1}), ("double", {"n": 1}), ("double", {"n": 5}))
    agent = kit(kit.tool(double), instructions=lambda: f"Minute {next(minute)}", stream=stream)
    run, live, replayed = await live_and_replayed(app, lambda: agent.run("go"))
    assert live == replayed == "2 | 2 | 10"
    assert model.turns() == [0, 3]
    assert len(threads) == 3 and threading.current_thread() not in threads
    async with app:
        steps = [event.name for event in await of_kind(run, "step")]
        assert steps == ["agent.model", *["agent.tool.double"] * 3, "agent.model"]
        text = "".join(event.data for event in await of_kind(run, "chunk"))
        assert text == (live if stream else "")
        usage = (await run.status()).usage
    assert (usage.input_tokens, usage.output_tokens) == (2 * INPUT_TOKENS, 2 * OUTPUT_TOKENS)
    assert usage.cost == pytest.approx((200 * 2.5 + 20 * 10) / 1e6)  # gpt-4o's list price


@every_api
async def test_a_streamed_answer_is_stored_only_in_the_models_reply(app, model, kit):
    answer = "A long answer, which the model's reply repeats. " * 5
    model.script = lambda request: answer
    task = task_of(app, kit(stream=True))
    async with app.worker():
        await (run := await task.spawn("go")).result()
        assert [event.data for event in await of_kind(run, "chunk")] == [answer]
        store = app.client.store
        [merged] = [e async for e in history(store, f"/{run.id}", 0) if isinstance(e, Chunk)]
        assert "answer" not in repr(store.vault.open(merged.payload))


async def test_outside_a_handler_it_is_an_ordinary_agent(model, kit):
    async def ping() -> str:
        return "pong"

    model.script = calling(("ping", {}))
    assert await kit(kit.tool(ping), stream=True).run("go") == "pong"


async def test_concurrent_runs_of_one_agent_keep_their_answers(app, model, kit):
    second_answered = threading.Event()

    def script(request):
        if request.prompt == "first":
            second_answered.wait(30)
        return request.prompt.upper()

    async def second():
        output = await agent.run("second")
        second_answered.set()
        return output

    model.script, agent = script, kit()
    _, live, replayed = await live_and_replayed(
        app, lambda: asyncio.gather(agent.run("first"), second())
    )
    assert live == replayed == ["FIRST", "SECOND"]
    assert len(model.requests) == 2


async def test_a_changed_prompt_parks_the_run(app, model, kit):
    model.script, agent, prompt = lambda request: "hello", kit(), "old words"

    @app.task
    async def answer() -> None:
        await agent.run(prompt)
        await wait_signal("finish")

    async with app.worker():
        run = await answer.spawn()
        await until_event(run, lambda event: event.kind == "step")
    prompt = "new words"
    async with app.worker():
        await run.signal("finish", None)
        with pytest.raises(RunParked, match=r"(?s)old words.*new words"):
            await run.result()
    assert len(model.requests) == 1


async def test_parallel_approvals_outlast_the_worker_and_reach_their_own_calls(app, model, kit):
    paid = []

    async def pay(to: str) -> str:
        paid.append(to)
        return f"paid {to}"

    async def both():
        pending = await app.approvals.pending()
        return len(pending) == 2 and {request.args["to"]: request for request in pending}

    model.script = calling(("pay", {"to": "north"}), ("pay", {"to": "south"}))
    answer = task_of(app, kit(kit.tool(pay, approval=True)))
    async with app.worker():
        run = await answer.spawn("go")
        requests = await until(both)
    assert not paid and requests["north"].tool == "pay"
    async with app.worker():
        await app.approvals.grant(requests["south"].id)
        await app.approvals.deny(requests["north"].id, "too much")
        results = (await run.result()).split(" | ")
    assert sorted(results) == ["paid south", "pay was denied: too much"]
    assert paid == ["south"]
    assert model.turns() == [0, 2]


async def test_an_approval_that_times_out_is_a_denial(app, model, kit):
    async def pay() -> str:
        return "paid"

    model.script = calling(("pay", {}))
    answer = task_of(app, kit(kit.tool(pay, approval=True), approval_timeout=0.01))
    async with app.worker():
        assert "denied" in await answer("go")


async def test_models_and_tools_retry_as_steps(app, model, kit):
    async def flaky() -> str:
        if current_step().attempt == 1:
            raise OSError("try again")
        return "second time"

    answers = calling(("flaky", {}))
    model.script = lambda request: 400 if len(model.requests) == 1 else answers(request)
    again = {"retry": Retry(attempts=2, backoff=0)}
    answer = task_of(app, kit(kit.tool(flaky), model_step=again, tool_step=again))
    async with app.worker():
        assert await answer("go") == "second time"
    assert model.turns() == [0, 0, 1]


async def test_an_unknown_outcome_is_not_left_to_the_model(app, model, kit):
    started = []

    async def send() -> str:
        started.append(1)
        await asyncio.Event().wait()

    model.script = lambda request: [("send", {})]
    answer = task_of(app, kit(kit.tool(send, at_most_once=True, timeout=0.01)))
    async with app.worker():
        with pytest.raises(OutcomeUnknown):
            await answer("go")
    assert len(started) == len(model.requests) == 1


async def test_a_budget_stops_the_agent(app, model, kit):
    async def more() -> str:
        return "more"

    model.script = lambda request: [("more", {})]
    answer = task_of(app, kit(kit.tool(more)))
    async with app.worker():
        with pytest.raises(BudgetExceeded):
            await answer.options(budget=Budget(tokens=TOKENS + 1))("go")
    assert len(model.requests) == 2


async def test_an_agent_inside_a_step_charges_it(app, model, kit):
    model.script, agent = lambda request: "hello", kit()

    @step
    async def whole() -> str:
        return await agent.run("go")

    run, live, replayed = await live_and_replayed(app, whole)
    assert live == replayed == "hello"
    async with app:
        assert (await run.status()).usage.tokens == TOKENS


@dataclass
class Basket:
    items: list[str] = field(default_factory=list)


@pytest.mark.parametrize("in_handler", [False, True])
async def test_a_change_to_the_agents_data_is_kept_or_refused(app, model, kit, in_handler):
    async def add(ctx: kit.Context, item: str) -> str:
        kit.data(ctx).items.append(item)
        return "added"

    async def work():
        basket = Basket()
        try:
            await agent.run("go", basket)
        except NotDurable as error:
            return "A tool changed" in str(error), basket.items
        return False, basket.items

    model.script = calling(("add", {"item": "tea"}))
    agent = kit(kit.tool(add, in_handler=in_handler))
    _, live, replayed = await live_and_replayed(app, work)
    is_kept = in_handler or kit.Context is pydantic_ai.RunContext
    assert live == replayed == ((False, ["tea"]) if is_kept else (True, []))


async def test_a_tool_in_the_handler_can_start_a_task(app, model, kit):
    @app.task
    async def research(topic: str) -> str:
        return topic.upper()

    async def delegate(topic: str) -> str:
        return await research(topic)

    model.script = calling(("delegate", {"topic": "tides"}))
    answer = task_of(app, kit(kit.tool(delegate, in_handler=True)))
    async with app.worker():
        run = await answer.spawn("go")
        assert await run.result() == "TIDES"
        assert len((await run.status()).children) == 1


async def test_cancelling_the_run_interrupts_a_tool(app, model, kit):
    started, interrupted = asyncio.Event(), asyncio.Event()

    async def wait() -> str:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            interrupted.set()

    model.script = calling(("wait", {}))
    answer = task_of(app, kit(kit.tool(wait)))
    async with app.worker():
        run = await answer.spawn("go")
        await started.wait()
        await run.cancel()
        await interrupted.wait()
        await of_kind(run, "end")
        assert (await run.status()).phase == "cancelled"


async def test_records_do_not_grow_with_the_conversation(app, model, kit):
    async def read() -> str:
        return "word " * 200

    model.script = lambda request: [("read", {})] if len(request.results) < 8 else "done"
    answer = task_of(app, kit(kit.tool(read)))
    async with app.worker():
        run = await answer.spawn("go")
        sizes = [len(str(event.data)) for event in await of_kind(run, "step")]
    assert len(sizes) == 17
    assert sum(sizes[14:16]) < sum(sizes[:2]) + 50


@pytest.mark.parametrize(
    "options", [{"retries": 3}, {"retry": 3}, {"retry": Retry(), "at_most_once": True}, Retry()]
)
def test_wrong_step_options_are_refused_at_once(model, kit, options):
    with pytest.raises(ConfigError, match="tool_step"):
        kit(tool_step=options)


@pytest.mark.parametrize("options", [{"approval_scopes": "session"}, {"approval_timeout": -1}])
def test_wrong_approval_options_are_refused_at_once(model, kit, options):
    with pytest.raises(PerdureError, match=r"scopes is|timeout is"):
        kit(**options)
