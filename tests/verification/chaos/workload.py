"""The app under test. Each body's first act is a line in the ledger, and it returns a receipt.

A step is given the receipts of the steps before it, and writes those down too. That is how the
ledger shows which execution was recorded, and by when, without asking Redis.
"""

import asyncio
import ctypes
import json
import logging
import os
import secrets
import signal
import time
from contextlib import AsyncExitStack
from pathlib import Path

from perdure import (
    Actor,
    App,
    OutcomeUnknown,
    Retry,
    Unavailable,
    current_step,
    handler,
    step,
    wait_signal,
)
from perdure_actors.worker import activation

app = App("chaos", hot=0)

# Half of it is the silence after which a worker without a connection is taken for dead.
LEASE = 1.0
ACCOUNTS, SIGNALS, STEPS_A_JOB = 16, 2, 25
NEIGHBOURS_STEPS = 3


def note(kind, **fields):
    ledger = os.open(os.environ["CHAOS_LEDGER"], os.O_WRONLY | os.O_APPEND)
    os.write(ledger, json.dumps({"kind": kind, **fields}).encode() + b"\n")
    os.close(ledger)


def effect(kind, name, shown):
    receipt = f"{name}@{secrets.token_hex(4)}"
    key = current_step().idempotency_key
    note(kind, name=name, receipt=receipt, shown=shown, pid=os.getpid(), key=key)
    return receipt


@step(retry=Retry(attempts=2, backoff=0.02))
async def work(name: str, shown: list[str], flaky: bool = False) -> str:
    if flaky and current_step().attempt == 1:
        raise ConnectionError("the first attempt fails")
    receipt = effect("step", name, shown)
    await asyncio.sleep(0.002)
    return receipt


@step(at_most_once=True)
def charge(name: str, shown: list[str]) -> str:
    return effect("once", name, shown)


class Stumbled(Exception):
    pass


def permit_of(number):
    return Path(os.environ["CHAOS_LEDGER"]).with_name(f"permit-{number}")


@step
async def show_permit(number: int) -> None:
    if not permit_of(number).exists():
        raise Stumbled(number)


@app.actor
class Account(Actor):
    deposits: list[str] = []

    @handler
    async def deposit(self, job: int, shown: list[str]) -> str:
        self.deposits.append(await work(f"{job}.deposit", shown + self.deposits[-1:]))
        return self.deposits[-1]


@app.task
async def chain(name: str, shown: list[str], length: int) -> list[str]:
    receipts = []
    for link in range(length):
        shown = [await work(f"{name}{link}", shown)]
        receipts += shown
    return receipts


@app.task
async def job(number: int, stumbles: bool = False) -> dict[str, list]:
    receipts = []
    for link in range(12):
        receipts.append(await work(f"{number}.link{link}", receipts[-1:], flaky=link == 5))
    receipts += await asyncio.gather(*(work(f"{number}.fan{n}", receipts[-1:]) for n in range(5)))
    # With an id of its own it may live in another partition, as the account may.
    receipts += await chain.options(id=f"child-{number}")(f"{number}.child", receipts[-5:], 5)
    unknown = []
    try:
        receipts.append(await charge(f"{number}.charge", receipts[-1:]))
    except OutcomeUnknown:
        unknown.append(f"{number}.charge")
    await asyncio.sleep(0.3 if stumbles else 0.01)  # the longer is time enough to move
    if stumbles:
        await show_permit(number)
    signals = [await wait_signal("count", int) for _ in range(SIGNALS)]
    receipts.append(await Account.ref(str(number % ACCOUNTS)).deposit(number, receipts[-1:]))
    receipts.append(await work(f"{number}.last", receipts[-1:]))
    return {"shown": receipts, "unknown": unknown, "signals": signals}


@step
async def act(name: str, deed: str, amount: int = 0) -> bytes:
    """A step of a probe: a run that is started for one fault, and judged with it."""
    note("act", name=name, pid=os.getpid(), time=time.time())
    if deed == "hold the GIL":
        await asyncio.sleep(0.05)  # lets the step beside it begin
        ctypes.PyDLL(None).sleep(amount)  # unlike CDLL, it keeps the GIL during the call
    elif deed == "kill the worker":
        os.kill(os.getpid(), signal.SIGKILL)
    elif deed == "return bytes":
        return os.urandom(amount)
    await asyncio.sleep(0.3)
    return b""


@app.task
async def culprit(name: str, deed: str, amount: int = 0, times: int = 1) -> int:
    """Returns the size of what its deeds gave."""
    deeds = (act(name + "+" * n, deed, amount) for n in range(times))
    return sum(map(len, await asyncio.gather(act(f"{name}.beside", "wait"), *deeds)))


@app.task
async def neighbour(name: str) -> int:
    return len([await act(f"{name}.{n}", "wait") for n in range(NEIGHBOURS_STEPS)])


@app.task
async def witness(name: str, count: int) -> list[int]:
    return [await wait_signal("count", int) for _ in range(count)]


def serve(environment, log):
    """A worker process, which runs until it is killed."""

    async def forever():
        async with AsyncExitStack() as stack:
            # A worker refuses to start without its server. A process manager would try again.
            while True:
                try:
                    await stack.enter_async_context(app.worker(concurrency=32, lease=LEASE))
                    break
                except Unavailable:
                    await asyncio.sleep(0.1)
            await asyncio.Event().wait()

    os.environ.update(environment)
    if "PERDURE_HISTORY_URL" in environment:  # only an actor that has been let go of can move
        activation.LINGER_SECONDS, activation.LINGER_FACTOR = 0.02, 0
    logging.basicConfig(filename=log, format="%(asctime)s %(process)d %(levelname)s %(message)s")
    asyncio.run(forever())
