"""The program whose data is in the files 1.wide.*. Its stored names and calls must never change.

Most of its tasks do something that replay has to get right, and then wait for the signal `go`.
"""

import asyncio
import threading
from contextlib import suppress

import agents
import openai
import pydantic_ai
from pydantic import BaseModel

from perdure import (
    Actor,
    App,
    Budget,
    BudgetExceeded,
    Denied,
    Limit,
    Supervisor,
    continue_as_new,
    current_step,
    drain_signals,
    handler,
    lock,
    now,
    patched,
    require_approval,
    rng,
    step,
    uuid,
    wait_signal,
)
from perdure.openai_agents import DurableRunner
from perdure.pydantic_ai import Durability

SEAL_KEY = "the key of the first format's wide archive, which is no secret"
DECADES = 50 * 365 * 86400
MOMENT = 0.2
#: Long enough for the worker to be killed first.
LATER = 5


class Query(BaseModel):
    text: str
    limit: int = 10
    tags: list[str] = []


def script(request):
    """The model looks the order up, refunds it, and then says what the tools gave."""
    turns = [[("look_up", {"order": request.prompt})], [("refund", {"order": request.prompt})]]
    return [*turns, ", ".join(request.results)][len(request.results)]


class Office:
    """`effects` lists the steps that this copy has started. In a `faulty` one some hang or fail."""

    def __init__(self, name, url, faulty=False, app=None):
        self.app, self.faulty, self.effects = app or App(name, url), faulty, []
        self.unblock = threading.Event()

        @step
        async def effect(what: str) -> str:
            self.effects.append(what)
            return what.upper()

        @step
        async def fail(what: str) -> str:
            self.effects.append(what)
            if faulty:
                raise ConnectionError(what)
            return what.upper()

        async def stall(what: str) -> str:
            self.effects.append(what)
            if faulty:
                await asyncio.Event().wait()
            return what.upper()

        self.effect, self.fail, self.stall = effect, fail, step(stall)
        self.stall_once = step(stall, name="stall_once", at_most_once=True)
        self.limited = step(stall, name="limited", limit=Limit("printer", concurrency=1))
        self.supervision()
        self.holding()
        self.signals()
        self.orders()
        self.timeouts()
        self.cancels()
        self.failures()
        self.arguments()
        self.reports()
        self.adapters()

    def task(self, fn):
        setattr(self, fn.__name__, task := self.app.task(fn))
        return task

    async def then(self, what):
        """How most tasks end. Should a replay come to another `what`, the step would run again."""
        return await self.effect(what) + await wait_signal("go", str)

    def supervision(self):
        @step
        async def fail_once(name: str) -> None:
            self.effects.append(f"{name} tries")
            if name == "restarted" and self.effects.count("restarted tries") == 1:
                raise ConnectionError(name)

        @self.task
        async def leaf(name: str) -> str:
            await self.effect(f"{name} begins")
            await fail_once(name)
            return await self.then(name)

        @self.task
        async def branch() -> str:
            async with Supervisor(backoff=0.01) as sup:
                children = [
                    await sup.spawn(leaf.options(id=name), name) for name in ("restarted", "steady")
                ]
            return " ".join([f"{await each.result()}{each.restarts}" for each in children])

        @self.task
        async def tree() -> str:
            async with Supervisor("one_for_all") as sup:
                child = await sup.spawn(branch)
            return await child.result()

        @self.task
        async def porter() -> None:
            await self.effect("porter begins")
            while True:
                await self.effect(await wait_signal("carry", str))

        self.app.service(porter, id="porter")

    def holding(self):
        @self.task
        async def locking(name: str) -> str:
            async with lock("door"):
                return await self.then(name)

        @self.task
        async def printing(name: str) -> str:
            return await self.limited(name)

    def signals(self):
        @self.task
        async def generations(taken: str = "") -> str:
            if not taken:
                continue_as_new(await wait_signal("word", str))
            return await self.then(f"generation {taken}") + await wait_signal("word", str)

        @self.task
        async def draining() -> str:
            await wait_signal("start")
            first = await self.then(f"drained {drain_signals('note', int)}")
            return f"{first} {drain_signals('note', int)}"

    def orders(self):
        @self.app.actor
        class Tally(Actor):
            total: int = 0

            @handler
            async def add(self, amount: int = 1) -> int:
                self.total += amount
                return self.total

        @self.task
        async def waiting(name: str) -> str:
            return await self.then(name)

        @self.task
        async def failing(name: str) -> str:
            return await self.fail(name)

        @self.task
        async def manager() -> str:
            await self.app.get_run("victim").cancel()
            await self.app.get_run("retried").resume()
            await self.app.get_run("junk").delete()
            await self.app.delete(Tally, "junk")
            await self.app.get_run("signalled").signal("go", "+")
            await Tally.ref("main").add.send(5)
            return await self.then(f"managed {await waiting.get_run('signalled').result()}")

        self.Tally = Tally

    def timeouts(self):
        @step
        def block(what: str) -> None:
            self.effects.append(what)
            if self.faulty:
                self.unblock.wait()

        @self.task
        async def pending() -> str:
            async with asyncio.timeout(DECADES):
                return await self.then("pending")

        @self.task
        async def fired(in_thread: bool) -> str:
            name = "thread" if in_thread else "coroutine"
            try:
                async with asyncio.timeout(1):
                    await (block if in_thread else self.stall)(f"{name} hangs")
            except TimeoutError:
                return await self.then(f"{name} timed out")
            return "in time"

        @self.task
        async def nested(seconds: float) -> str:
            caught = []
            try:
                async with asyncio.timeout(seconds):
                    try:
                        async with asyncio.timeout(seconds):
                            await wait_signal("never")
                    except TimeoutError:
                        caught.append("inner")
                    await wait_signal("never")
            except TimeoutError:
                caught.append("outer")
            return await self.then(f"nested {seconds:g}: {' '.join(caught)}")

        @self.task
        async def tied() -> str:
            naps = [asyncio.create_task(asyncio.sleep(MOMENT)) for _ in range(2)]
            done, _ = await asyncio.wait(naps, return_when=asyncio.FIRST_COMPLETED)
            return await self.then(f"tied {len(done)}")

    def cancels(self):
        @self.task
        async def cleaning() -> None:
            try:
                await self.stall("cleaning hangs")
            finally:
                await self.effect(await self.then("cleanup"))

        @self.task
        async def racing() -> str:
            loser = asyncio.create_task(self.stall("loser hangs"))
            await wait_signal("start")
            loser.cancel()
            with suppress(asyncio.CancelledError):
                await loser
            return await self.then(f"loser cancelled {loser.cancelled()}")

    def failures(self):
        @step
        async def spend(what: str) -> None:
            self.effects.append(what)
            current_step().usage(input_tokens=90, output_tokens=10)

        @step(at_most_once=True)
        async def pay(cents: int) -> str:
            self.effects.append("pay")
            return f"paid {cents} "

        @self.task
        async def asking(tool: str) -> None:
            await require_approval(tool)

        @self.task
        async def spending(name: str) -> None:
            for turn in range(2):
                await spend(f"{name} spends {turn}")

        @self.task
        async def cut_short(name: str) -> str:
            return await self.stall_once(name)

        @self.task
        async def giving_up() -> None:
            async with Supervisor(max_restarts=1, backoff=0.01) as sup:
                await sup.spawn(self.failing, "hopeless")

        @self.task
        async def catching() -> str:
            try:
                await asking("shred")
            except Denied as error:
                reason = error.reason
            try:
                await spending.options(budget=Budget(tokens=50))("child")
            except BudgetExceeded as error:
                return await self.then(f"caught {reason} {error.spent.tokens}")
            return "within the budget"

        @self.task
        async def paying() -> str:
            return await pay(700) + await self.fail("receipt")

    def arguments(self):
        @step
        async def recall(history: list[Query], notes: list[dict[str, int]]) -> int:
            self.effects.append(f"recall {len(history)}")
            return len(history) + len(notes)

        @step
        async def search(query: Query, page: int = 1, exact: bool = False) -> str:
            self.effects.append(f"search {query.text}")
            return f"{query.text}{query.limit}.{page}"

        @self.task
        async def remembering() -> str:
            history, notes, total = [], [], 0
            for length in (31, 32, 33, 64, 70):
                history += [Query(text=str(n)) for n in range(len(history), length)]
                notes += [{"n": n} for n in range(len(notes), length)]
                total += await recall(history, notes)
            return await self.then(f"recalled {total}")

        @self.task
        async def finding(query: Query, page: int = 1) -> str:
            return await search(query, page)

        @self.task
        async def defaults(query: Query, page: int = 1) -> str:
            found = [
                await search(query, page),
                await search(Query(text="b", limit=10, tags=[]), exact=False),
                await search(Query(text="c"), 2, False),
                # One value, in three spellings.
                await search(Query(text="d")),
                await search(Query(text="d"), page=1),
                await search(Query(text="d", limit=10)),
                await finding(Query(text="e"), 1),
                await finding.options(id="found")(Query(text="f", limit=10), page=1),
                str(await self.Tally.ref("defaults").add(1)),
            ]
            return await self.then(" ".join(found))

    def reports(self):
        @step
        async def speak() -> str:
            self.effects.append("speak")
            for piece in ("Good ", "morning"):
                current_step().stream(piece)
            current_step().usage(input_tokens=7, output_tokens=2, cost=0.25)
            return "spoke"

        @step
        async def keep(drawn: str) -> str:
            self.effects.append("keep")
            return drawn

        @self.task
        async def speaking() -> str:
            return await self.then(await speak())

        @self.task
        async def drawing() -> str:
            drawn = f"{now()} {uuid()} {rng().random()} {patched('drawing')}"
            return await self.then(f"same {await keep(drawn) == drawn}")

    def adapters(self):
        async def look_up(order: str) -> str:
            self.effects.append(f"look up {order}")
            return "found"

        async def refund(order: str) -> str:
            self.effects.append(f"refund {order}")
            return "refunded"

        async def scribble(ctx: pydantic_ai.RunContext[list[str]]) -> None:
            ctx.deps.append("lost")

        pydantic_agent = pydantic_ai.Agent(
            "openai-chat:gpt-4o",
            name="clerk",
            tools=[look_up, pydantic_ai.Tool(refund, requires_approval=True)],
            capabilities=[Durability()],
        )
        careless_agent = pydantic_ai.Agent(
            "test", name="careless", tools=[scribble], capabilities=[Durability()]
        )
        openai_agent = agents.Agent(
            name="cashier",
            model="gpt-4o",
            tools=[
                agents.function_tool(look_up),
                agents.function_tool(refund, needs_approval=True),
            ],
        )
        provider = agents.OpenAIProvider(openai_client=openai.AsyncOpenAI(max_retries=0))
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        runner = DurableRunner()

        @self.task
        async def clerk(order: str) -> str:
            return (await pydantic_agent.run(order)).output

        @self.task
        async def cashier(order: str) -> str:
            return (await runner.run(openai_agent, order, run_config=config)).final_output

        @self.task
        async def careless() -> None:
            await careless_agent.run("Scribble.", deps=[])
