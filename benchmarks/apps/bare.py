"""The agents with nothing to make them durable: `python -m ... PORT`.

A connection brings one line of JSON with a function's name and arguments, and gets its result.
"""

import asyncio
import json
import sys

import uvloop

from benchmarks.apps import tokens, work
from benchmarks.processes import HOST

if work.WORKLOAD == "W10":
    from benchmarks.apps.agent import new_agent

    agent = new_agent()


async def research(question: str) -> str:
    return (await agent.run(question)).output


async def _answer(seed: int, count: int) -> int:
    parts = []
    async for token in tokens.receive(seed, count):
        parts.append(token)
    return len("".join(parts))


async def answers(agents: int, count: int) -> list[int]:
    return await asyncio.gather(*(_answer(seed, count) for seed in range(agents)))


async def tally() -> dict[str, int]:
    return dict(work.tally)


TASKS = {task.__name__: task for task in (research, answers, tally)}


async def _call(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        name, arguments = json.loads(await reader.readline())
        writer.write(json.dumps(await TASKS[name](**arguments)).encode())
    finally:
        writer.close()


async def serve(port: int) -> None:
    server = await asyncio.start_server(_call, HOST, port)
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
