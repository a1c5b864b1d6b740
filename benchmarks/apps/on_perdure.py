"""The benchmark program on perdure."""

import asyncio

from pydantic import BaseModel

from benchmarks.apps import tokens, work
from perdure import Actor, App, current_step, handler, step, wait_signal

# Only W11 has a history store, without which `hot` means nothing.
app = App("bench", hot=10)

if work.WORKLOAD == "W10":
    from benchmarks.apps.agent import new_agent
    from perdure.pydantic_ai import Durability

    agent = new_agent(Durability())

produce = step(work.produce)
fetch = step(work.fetch)
answer = step(work.answer)
leave_trace = step(work.leave_trace)


@step
async def read_tally() -> dict[str, int]:
    return dict(work.tally)


@app.task
async def tally() -> dict[str, int]:
    return await read_tally()


async def _produce_all(steps: int) -> int:
    return sum([len(await produce(index)) for index in range(steps)])


@app.task
async def sequence(steps: int) -> int:
    return await _produce_all(steps)


@app.task
async def suspending(steps: int) -> int:
    return sum([len(await fetch(index)) for index in range(steps)])


@step
async def relay(seed: int, count: int) -> str:
    parts = []
    async for token in tokens.receive(seed, count):
        parts.append(token)
        current_step().stream(token)
    return "".join(parts)


@app.task
async def streamed(seed: int, count: int) -> int:
    return len(await relay(seed, count))


@app.task
async def research(question: str) -> str:
    return (await agent.run(question)).output


@app.task
async def fan_out(children: int) -> int:
    return sum(await asyncio.gather(*(sequence(1) for _ in range(children))))


@app.task
async def traced(path: str, steps: int) -> int:
    return sum([await leave_trace(path, index) for index in range(steps)])


@app.task
async def waiter(steps: int) -> int:
    work.tally["entries"] += 1
    chars = await _produce_all(steps)
    await wait_signal("go", bool)
    return chars


@app.actor
class Counter(Actor):
    count: int = 0

    @handler
    async def add(self, amount: int) -> int:
        self.count += amount
        return self.count


class Message(BaseModel):
    role: str
    text: str


@app.actor
class Chat(Actor):
    history: list[Message] = []

    @handler
    async def turn(self, text: str) -> int:
        reply = await answer(text)
        self.history.append(Message(role="user", text=text))
        self.history.append(Message(role="agent", text=reply))
        return len(self.history)
