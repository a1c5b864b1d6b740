"""The benchmark program on DBOS, and its worker: `python -m ... URL`."""

import asyncio
import sys

import uvloop
from dbos import DBOS

from benchmarks.apps import tokens, work

NAME = "bench"
POOL = 20
STREAM = "answer"
# Each write to a stream is a transaction, so the program gathers as many tokens for one as W9c's
# limit on delay allows.
GATHER_SECONDS = 0.1

produce = DBOS.step()(work.produce)
fetch = DBOS.step()(work.fetch)

if work.WORKLOAD == "W10":
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    from benchmarks.apps.agent import new_agent

    # This adapter leaves it to the program to make steps of its tools.
    agent = new_agent(DBOSDurability(), wrap_tool=DBOS.step())


@DBOS.workflow(name="tally")
async def tally() -> dict[str, int]:
    return dict(work.tally)


async def _produce_all(steps: int) -> int:
    return sum([len(await produce(index)) for index in range(steps)])


@DBOS.workflow(name="sequence")
async def sequence(steps: int) -> int:
    return await _produce_all(steps)


@DBOS.workflow(name="suspending")
async def suspending(steps: int) -> int:
    return sum([len(await fetch(index)) for index in range(steps)])


@DBOS.step()
async def relay(seed: int, count: int) -> str:
    parts: list[str] = []
    arrived = asyncio.Event()

    async def write() -> None:
        written = 0
        while written < count:
            await arrived.wait()
            arrived.clear()
            text, written = "".join(parts[written:]), len(parts)
            pause = asyncio.sleep(GATHER_SECONDS if written < count else 0)
            await asyncio.gather(DBOS.write_stream_async(STREAM, text), pause)

    async with asyncio.TaskGroup() as group:
        group.create_task(write())
        async for token in tokens.receive(seed, count):
            parts.append(token)
            arrived.set()
    return "".join(parts)


@DBOS.workflow(name="streamed")
async def streamed(seed: int, count: int) -> int:
    text = await relay(seed, count)
    await DBOS.close_stream_async(STREAM)
    return len(text)


@DBOS.workflow(name="research")
async def research(question: str) -> str:
    return (await agent.run(question)).output


@DBOS.workflow(name="fan_out")
async def fan_out(children: int) -> int:
    handles = [await DBOS.start_workflow_async(sequence, 1) for _ in range(children)]
    return sum([await handle.get_result() for handle in handles])


@DBOS.workflow(name="waiter")
async def waiter(steps: int) -> int:
    work.tally["entries"] += 1
    chars = await _produce_all(steps)
    await DBOS.set_event_async("waiting", True)
    await DBOS.recv_async("go", timeout_seconds=600)
    return chars


async def serve(url: str) -> None:
    DBOS(
        config={
            "name": NAME,
            "system_database_url": url,
            "sys_db_pool_size": POOL,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    print("worker ready", file=sys.stderr, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
