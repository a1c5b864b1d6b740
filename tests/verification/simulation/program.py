"""The app that is simulated.

Each step call has a label of its own, and each execution returns a receipt of its own, `label#n`.
So a receipt that turns up anywhere tells which execution it came from.
"""

import asyncio
from contextlib import nullcontext, suppress

from perdure import (
    Actor,
    App,
    Denied,
    Limit,
    OutcomeUnknown,
    ResumeRefused,
    Retry,
    RunCancelled,
    RunFinished,
    RunNotFound,
    Supervisor,
    continue_as_new,
    current_step,
    drain_signals,
    emit,
    handler,
    lock,
    require_approval,
    step,
    take_messages,
    wait_signal,
)

app = App("sim")

STEP_TOKENS = 10


class Broken(Exception):
    pass


def world():
    return asyncio.get_running_loop().scheduler.world


async def _slowly(receipt):
    with world().tenancy.running():
        await asyncio.sleep(world().step_seconds())
    return receipt


@step
async def work(label: str, after: str = "") -> str:
    return await _slowly(world().effect("work", label, after))


@step
def crunch(label: str, after: str = "") -> str:
    with world().tenancy.running():
        return world().effect("crunch", label, after)


@step(at_most_once=True)
async def pay(label: str, after: str = "") -> str:
    return await _slowly(world().effect("pay", label, after))


@step(retry=Retry(attempts=3, backoff=0.1))
async def flaky(label: str, after: str = "") -> str:
    receipt = await _slowly(world().effect("flaky", label, after))
    if current_step().attempt < 3:
        raise Broken(label)
    return receipt


@step
async def fragile(label: str, after: str = "") -> str:
    """Fails the first time that it is executed."""
    receipt = await _slowly(world().effect("fragile", label, after))
    if receipt.endswith("#1"):
        raise Broken(label)
    return receipt


@step(limit=Limit("api", concurrency=1, rate=1, per=0.2))
async def limited(label: str, after: str = "") -> str:
    return await _slowly(world().effect("limited", label, after))


@step
async def stubborn(label: str, reaction: str) -> str:
    """Takes a while to unwind from a cancel, and then "unwinds", "raises" or "returns"."""
    with world().span(label) as span, world().tenancy.running():
        try:
            await asyncio.sleep(world().rng.choice((0.1, 3, 3)) * world().rng.random())
        except asyncio.CancelledError:
            span.cancelled = True
            await asyncio.sleep(0.005 + world().step_seconds())
            if reaction == "raises":
                raise Broken(span.receipt) from None
            if reaction == "unwinds":
                raise
        return span.receipt


@step
async def busy_until(moment: float) -> None:
    await asyncio.sleep(moment - world().scheduler.now)


@step
async def hurdle(name: str) -> None:
    """Fails while the scenario wants it to. It has no receipt, since a fresh start repeats it."""
    await _slowly(name)
    if name in world().hurdles:
        raise Broken(name)


@step
async def goes_by_courier(name: str) -> bool:
    """A scenario may change the answer between attempts, as a model might."""
    return name in world().by_courier


async def perform(kind: str, label: str, after: str) -> str:
    if kind == "sleep":
        await asyncio.sleep(0.3)
        return after
    if kind == "emit":
        emit(label, after)
        return after
    if kind == "gather":
        return (await asyncio.gather(work(label + "a", after), crunch(label + "b", after)))[0]
    if kind == "timeout":
        try:
            async with asyncio.timeout(0.05):
                return await work(label, after)
        except TimeoutError:
            return after
    if kind == "pay":
        try:
            return await pay(label, after)
        except OutcomeUnknown:
            return after
    steps = {each.name: each for each in (work, crunch, flaky, fragile, limited)}
    return await steps[kind](label, after)


MOVES = ("work", "work", "crunch", "pay", "flaky", "sleep", "emit", "gather", "timeout")


@app.task
async def chain(name: str, moves: list[str]) -> list[str]:
    receipts = [""]
    for n, kind in enumerate(moves):
        receipts.append(await perform(kind, f"{name}.{n}", receipts[-1]))
    return receipts[1:]


@app.actor
class Book(Actor):
    lines: list[str] = []

    @handler
    async def write(self, name: str, kind: str) -> int:
        self.lines.append(name)
        if kind == "commit":
            await self.commit()
            await work(name)
        elif kind == "fail":
            await work(name)
            raise Broken(name)
        elif kind != "plain":
            await perform(kind, name, "")
        return len(self.lines)


@app.task
async def tree(name: str, depth: int, ids: bool, book: str) -> int:
    """Each leaf writes a line. Children with ids of their own may live in other partitions."""
    if depth == 0:
        await Book.ref(book).write(name, "plain")
        return 1
    left, right = (tree.options(id=name + side) if ids else tree for side in "lr")
    spawned = await left.spawn(name + "l", 0, ids, book)
    await work(name)
    return await right(name + "r", depth - 1, ids, book) + await spawned.result()


@app.task
async def collect(name: str, left: int, heard: list[int]) -> list[int]:
    if not left:
        return heard
    heard = [*heard, await wait_signal("n", int)]
    await work(f"{name}.{left}")
    return continue_as_new(name, left - 1, heard)


@app.task
async def booking(name: str, depth: int) -> None:
    """Waits for ever, and compensates when it is cancelled."""
    receipt = await work(name + ".book")
    try:
        if depth:
            await booking.options(id=name + "c").spawn(name + "c", depth - 1)
        await wait_signal("never")
    finally:
        await work(name + ".undo", receipt)


@app.task
async def locker(name: str, door: str) -> None:
    async with lock(door):
        await work(name + ".out", await work(name + ".in"))


@app.task
async def asker(name: str) -> bool:
    try:
        await require_approval("pay", {"name": name})
    except Denied:
        return False
    await work(name + ".allowed")
    return True


@app.task
async def overseer(name: str, plans: list[list[str]]) -> list[list[str]]:
    async with Supervisor(max_restarts=5, backoff=0.05) as sup:
        children = [await sup.spawn(chain, f"{name}.{n}", plan) for n, plan in enumerate(plans)]
    return [await child.result() for child in children]


async def give_up(how: str, label: str, reaction: str) -> str:
    """Cancel a stubborn step, or let the client do so, and say how its await ended."""
    try:
        if how == "left behind":
            left = asyncio.create_task(stubborn(label, reaction))
            await asyncio.wait([left], timeout=0.05)
            return ""
        if how == "task group":
            with suppress(ExceptionGroup):
                async with asyncio.TaskGroup() as group:
                    task = group.create_task(stubborn(label, reaction))
                    await work(label + ".sibling")
                    raise Broken(label)
            return task.result()
        async with asyncio.timeout(0.05 if how == "timeout" else None):
            return await stubborn(label, reaction)
    except Broken as error:
        return "raised " + str(error).replace("#", " ")  # only a step's result is a receipt
    except (TimeoutError, asyncio.CancelledError) as error:
        return type(error).__name__


@app.actor
class Desk(Actor):
    @handler
    async def abandon(self, name: str, how: str, reaction: str, locked: bool, tidy: bool) -> None:
        async with lock(name) if locked else nullcontext():
            ending = await give_up(how, name + ".slow", reaction)
            if tidy:
                await work(name + ".cleanup", ending)
                await asyncio.sleep(2.5)  # long enough to be unloaded, and so replayed
                await work(name + ".replayed", ending)

    @handler
    async def serve(self, name: str) -> None:
        await work(name + ".next")

    @handler
    async def listen(self, name: str, style: str, moment: float) -> list[int]:
        return await listening(name, style, moment)


async def listening(name: str, style: str, moment: float) -> list[int]:
    await busy_until(moment)
    heard = []
    while style != "never drains" and (more := drain_signals("n", int)):
        heard += more
        if style != "only drains":
            await work(f"{name}.{len(heard)}", str(more))
        if style == "drains once":
            break
    return heard


listener = app.task(listening)


@app.task
async def pester(run_id: str, numbers: list[int], moment: float) -> list[int]:
    await busy_until(moment)
    return await send_all(app.get_run(run_id), numbers)


async def send_all(run, numbers):
    """Returns the signals that were accepted."""
    accepted = []
    with suppress(RunFinished):
        for number in numbers:
            await run.signal("n", number)
            accepted.append(number)
    return accepted


@app.task
async def courier(name: str) -> None:
    await perform("pay", name + ".pay", "")


@app.task
async def order(name: str, links: list[str], pays: list[str]) -> int:
    """A line of runs. `links` says how each starts the next, and `pays` when each pays."""
    child = order.options(id=name + "c") if links[:1] == ["named"] else order
    arguments, below = (name + "c", links[1:], pays[1:]), 0
    try:
        if pays[0] == "soon":
            await hurdle(name + ".none")
        if pays[0] == "by either route" and await goes_by_courier(name):
            await courier(name)
        elif pays[0] in ("at once", "soon", "by either route"):
            await perform("pay", name + ".pay", "")
        if links[:1] == ["spawned"]:
            spawned = await child.spawn(*arguments)
            await hurdle(name)
            return 1 + await spawned.result()
        if links[:1] == ["forgotten"]:
            await child.spawn(*arguments)
            below = len(links)
        elif links:
            below = await child(*arguments)
        await hurdle(name)
        return 1 + below
    finally:
        if pays[0] == "in cleanup":
            await perform("pay", name + ".pay", "")


@step
async def narrate(label: str, words: list[str]) -> str:
    world().effect("narrate", label, "")
    for word in words:
        current_step().stream(word)
        await asyncio.sleep(0.03 + world().step_seconds() / 4)
    return "".join(words)


@app.task
async def family(name: str, secret: str, links: list[str], home: str) -> str:
    """A line of runs that each pay once, and fail while they have a hurdle."""
    await perform("pay", f"{name}.pay", "")
    if links:
        child = family.options(id=home + "c") if links[0] == "named" else family
        arguments = (name + "c", secret, links[1:], home + "c")
        if links[0] == "spawned":
            await (await child.spawn(*arguments)).result()
        else:
            await child(*arguments)
    await hurdle(name)
    return secret


@app.task
async def meddler(run_id: str, deed: str) -> str:
    return await meddle(app.get_run(run_id), deed)


async def meddle(run, deed):
    """Returns the run's result, or the name of what was raised."""
    try:
        if deed == "signal":
            await run.signal("nobody listens")
        else:
            return await getattr(run, deed)() or ""
    except (Broken, RunCancelled, RunFinished, RunNotFound, ResumeRefused) as error:
        return type(error).__name__
    return ""


@app.task
async def storyteller(name: str, parts: list[list[str]]) -> list[int]:
    heard = []
    for n, words in enumerate(parts):
        await narrate(f"{name}.{n}", words)
        heard.append(await wait_signal("n", int))
    return heard


@app.actor
class Diary(Actor):
    pages: list[str] = []

    @handler
    async def note(self, name: str, secret: str, kind: str) -> str:
        """Only `name` gets into the state."""
        if kind == "narrate":
            await narrate(name, [secret, "and", "more"])
        elif kind == "child":
            await family(name, secret, [], name)
        elif kind == "wait":
            await wait_signal("go")
        await hurdle(name)
        self.pages.append(name)
        emit("noted", secret)
        return secret


@step
async def spend(label: str) -> str:
    """Reports its usage before or after its work, so a kill may fall on either side."""
    receipt, early = world().effect("spend", label, ""), world().rng.random() < 0.5
    if early:
        current_step().usage(STEP_TOKENS - 1, 1)
    await _slowly(receipt)
    if not early:
        current_step().usage(STEP_TOKENS - 1, 1)
    return receipt


@app.task
async def spender(name: str, steps: int) -> None:
    try:
        for n in range(steps):
            await spend(f"{name}.{n}")
    except asyncio.CancelledError:
        await spend(name + ".cleanup")
        raise


@step
async def ponder() -> None:
    world().faults.on_activity(asyncio.get_running_loop(), 2.0)
    await _slowly("")


@step
async def blink() -> None: ...


async def follow_ups(style: str) -> list[dict]:
    if style == "debounces":
        return await take_messages(timeout=0.1)
    if style in ("steers", "takes one"):
        await ponder()
        return await take_messages(limit=1 if style == "takes one" else None)
    taking = asyncio.create_task(take_messages(timeout=5))
    await (ponder() if style == "races" else blink())
    return [] if taking.cancel() else taking.result()


@app.actor
class Chat(Actor):
    said: list[str] = []

    @handler
    async def say(self, text: str, style: str) -> list[str]:
        return await converse(self.said, text, style)

    @handler(on_failure="keep")
    async def keep(self, text: str, style: str) -> list[str]:
        return await converse(self.said, text, style)


async def converse(said: list[str], text: str, style: str) -> list[str]:
    """Returns all that this turn has heard."""
    before = len(said)
    said.append(text)
    for _ in range(2):
        said += [message["text"] for message in await follow_ups(style)]
    await hurdle(text)
    return said[before:]
