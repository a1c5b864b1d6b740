"""What the client does in a seed, and what it must find. Each takes the world and a unique name."""

import asyncio
from contextlib import suppress
from itertools import takewhile

from perdure import ResumeRefused, RunCancelled, RunParked
from perdure_actors.replay.divergence import possible_repeat
from perdure_streams.store.admin.records import unpack_record
from tests.verification.simulation import program
from tests.verification.simulation.checker import require
from tests.verification.simulation.program import MOVES, Book, Broken, Desk, app

PAYING = ("at once", "soon", "in cleanup", "by either route")


async def pause(world):
    await asyncio.sleep(world.rng.choice((0, 0.005, 0.05, 0.4)) * world.rng.random())


async def started(world, starting):
    run = await starting
    world.accepted.append(run.id)
    return run


async def result(world, run):
    while True:
        try:
            value = await run.result()
        except RunParked:  # the operator resumes it, or finds it a fault
            await asyncio.sleep(0.5)
        else:
            world.saw(run.id, value)
            return value


async def chains(world, name):
    moves = world.rng.choices(MOVES, k=world.rng.randint(2, 5))
    delay = world.rng.choice((0, 0, 0.2))
    run = await started(
        world, world.placed(program.chain).options(id=name, delay=delay).spawn(name, moves)
    )
    require(len(await result(world, run)) == len(moves), "result", f"{name} skipped a move")
    events = [event.name async for event in run.events() if event.kind == "event"]
    emitted = [f"{name}.{n}" for n, move in enumerate(moves) if move == "emit"]
    require(events == emitted, "handled once", f"{name} emitted {events}, and not {emitted}")


async def mailbox(world, name):
    rng, book, runs = world.rng, Book.ref(name), []
    kinds = rng.choices(("plain", "plain", "commit", "fail", *MOVES), k=rng.randint(3, 6))
    for n, kind in enumerate(kinds):
        write = world.placed(book.write.options(id=str(n)) if n % 2 else book.write)
        runs.append(await started(world, write.send(f"{name}.{n}", kind)))
        if n % 2 and rng.random() < 0.5:
            await write.send(f"{name}.{n}", kind)
        # The longest pause is about when an idle actor is released.
        await (asyncio.sleep(rng.uniform(1, 1.01)) if rng.random() < 0.15 else pause(world))
    doomed = rng.choice(runs) if rng.random() < 0.3 else None
    if doomed:
        await doomed.cancel()
    lines = []
    for n, run in enumerate(runs):
        try:
            position = await result(world, run)
        except Broken:
            require(kinds[n] == "fail", "result", f"{run.id} failed")
        except RunCancelled:
            require(run is doomed, "result", f"{run.id} was cancelled")
            if f"{name}.{n}" in (await app.state(Book, name)).lines and kinds[n] == "commit":
                lines.append(f"{name}.{n}")
        else:
            lines.append(f"{name}.{n}")
            require(position == len(lines), "handled once", f"{run.id} wrote line {position}")
    state = (await app.state(Book, name)).lines
    require(state == lines, "handled once", f"{name} has {state}, and not {lines}")


async def trees(world, name):
    depth, ids = world.rng.randint(1, 2), world.rng.random() < 0.7
    run = await started(world, world.placed(program.tree).spawn(name, depth, ids, name))
    require(await result(world, run) == depth + 1, "result", f"{name} lost a leaf")
    leaves = [name + "r" * n + "l" for n in range(depth)] + [name + "r" * depth]
    lines = sorted((await app.state(Book, name)).lines)
    require(lines == leaves, "handled once", f"{name} has {lines}, and not {leaves}")


async def signals(world, name):
    run = await started(world, world.placed(program.collect).spawn(name, 3, []))
    for n in range(3):
        await pause(world)
        await run.signal("n", n)
    heard = await result(world, run)
    require(heard == [0, 1, 2], "handled once", f"{name} heard {heard}")


async def cancels(world, name):
    force = world.rng.random() < 0.25
    run = await started(world, world.placed(program.booking).options(id=name).spawn(name, 1))
    await pause(world)
    await run.cancel(force=force)
    with suppress(RunCancelled):
        await result(world, run)
        require(False, "result", f"{name} outlived its cancel")
    if not force:
        world.implied.append((name + ".book", name + ".undo", name))


async def resumes(world, name):
    rng = world.rng
    moves = [rng.choice(MOVES), rng.choice(("fragile", "work")), rng.choice(MOVES)]
    run = await started(world, world.placed(program.chain).spawn(name, moves))
    if moves[1] != "fragile":
        await pause(world)
        await run.cancel()
    try:
        await result(world, run)
    except (Broken, RunCancelled):
        await run.resume()
        await result(world, run)


async def locks(world, name):
    names = [f"{name}.{n}" for n in range(world.rng.randint(2, 3))]
    runs = [await started(world, world.placed(program.locker).spawn(each, name)) for each in names]
    world.exclusive.append(names)
    if world.rng.random() < 0.4:
        await pause(world)
        await runs.pop(world.rng.randrange(len(runs))).cancel(force=world.rng.random() < 0.5)
    for run in runs:
        await result(world, run)


async def approvals(world, name):
    allow = world.rng.random() < 0.7
    world.forbidden.add(name + ".allowed")
    run = await started(world, program.asker.options(project=name).spawn(name))
    while not (pending := await app.approvals.pending(project=name)):
        await asyncio.sleep(0.3)
    require(len(pending) == 1, "handled once", f"{name} made {len(pending)} requests")
    await pause(world)
    if allow:
        world.forbidden.remove(name + ".allowed")
    await (app.approvals.grant if allow else app.approvals.deny)(pending[0].id)
    require(await result(world, run) == allow, "approval", f"{name} got the wrong decision")


async def supervised(world, name):
    plans = [[world.rng.choice(MOVES), "fragile"], [world.rng.choice(MOVES)]]
    run = await started(world, world.placed(program.overseer).spawn(name, plans))
    sizes = [len(receipts) for receipts in await result(world, run)]
    require(sizes == [2, 1], "result", f"{name} has results of sizes {sizes}")


async def limits(world, name):
    """However their holders die, permits come back, so that every step gets its turn."""
    plans = {f"{name}.{n}": ["limited"] * (n + 1) for n in range(2)}
    runs = [
        await started(world, world.placed(program.chain).spawn(*plan)) for plan in plans.items()
    ]
    for run in runs:
        await result(world, run)


async def unwinding(world, name):
    """Whatever follows a cancelled step is noted in `world.follows`, for the checker."""
    rng, desk, slow = world.rng, Desk.ref(name), name + ".slow"
    how = rng.choice(("run.cancel", "timeout", "task group", "left behind"))
    reaction, locked = rng.choice(("unwinds", "raises", "returns")), rng.random() < 0.5
    tidy = how != "left behind" and rng.random() < 0.6
    first = await started(world, world.placed(desk.abandon).send(name, how, reaction, locked, tidy))
    others = [await started(world, world.placed(desk.serve).send(name))]
    world.follows[slow] = [name + ".cleanup", name + ".replayed", name + ".next"]
    world.endings[slow] = world.follows[slow][:2]
    for _ in range(rng.choice((0, 100, 100, 100))):
        await asyncio.sleep(0.02)
        if any(span.label == slow for span in world.spans):
            if locked:  # only now is it sure that the rival is second in line
                others.append(
                    await started(world, world.placed(program.locker).spawn(name + ".rival", name))
                )
                world.follows[slow].append(name + ".rival.in")
            break
    if how == "run.cancel":
        await pause(world)
        await first.cancel()
    try:
        await result(world, first)
    except RunCancelled:
        require(how == "run.cancel", "result", f"{first.id} was cancelled")
    for run in others:
        await result(world, run)


async def last_signals(world, name):
    """A client and a run send signals just as their receiver's last step ends."""
    rng, moment = world.rng, world.scheduler.now + 0.3
    style = rng.choice(
        ("answers each", "only drains", "only drains", "drains once", "never drains")
    )
    task, message = map(world.placed, (program.listener, Desk.ref(name).listen))
    start = rng.choice((task.spawn, message.send))
    run = await started(world, start(name, style, moment))
    numbers = [[*range(first, first + rng.randint(0, 3))] for first in (0, 10)]
    early = moment + rng.uniform(-0.004, 0.003)
    sender = await started(world, world.placed(program.pester).spawn(run.id, numbers[0], early))
    await asyncio.sleep(moment + rng.uniform(-0.002, 0.004) - world.scheduler.now)
    accepted = await program.send_all(run, numbers[1]) + await result(world, sender)
    heard, unread = await result(world, run), (await run.status()).unread_signals.get("n", 0)
    account = f"{name} accepted {accepted}, heard {heard} and left {unread} unread"
    require(len(set(heard)) == len(heard) and set(heard) <= set(accepted), "signals", account)
    require(len(heard) + unread == len(accepted), "signals", account)
    require(not unread or style in ("drains once", "never drains"), "signals", account)


async def fresh_starts(world, name):
    """The checker sees to it that no payment is made twice, at any depth and by any route."""
    rng = world.rng
    links = rng.choices(("called", "spawned", "forgotten", "named"), k=rng.randint(0, 2))
    pays = [rng.choice(("never", when)) for when in rng.choices(PAYING, k=len(links))]
    pays.append(rng.choice(PAYING))
    # A run with an id of its own does not start over with its parent, so it is never made to fail.
    # Nor is one whose failure nobody would notice.
    depth = rng.randint(0, len([*takewhile(("called", "spawned").__contains__, links)]))
    world.hurdles.add(name + "c" * depth)

    def change_routes():
        world.by_courier ^= {name + "c" * n for n in range(len(pays)) if rng.random() < 0.6}

    change_routes()
    run = await started(world, world.placed(program.order).spawn(name, links, pays))
    for left in reversed(range(rng.randint(1, 2))):
        if rng.random() < 0.5 and "named" not in links:
            await pause(world)
            await run.cancel()
        with suppress(Broken, RunCancelled):
            await result(world, run)
            require(False, "result", f"{name} passed its hurdle")
        if not left:
            world.hurdles.remove(name + "c" * depth)
        change_routes()
        await run.resume(fresh=True)
    require(await result(world, run) == len(pays), "result", f"{name} skipped a child")
    if pays[0] == "by either route":
        rerouted = (payer(world, name) != run.id) != (name in world.by_courier)
        parked = name in world.questioned
        require(
            parked or not rerouted, "at most once", f"{name} changed its route, and never parked"
        )


def records(world, kind):
    return (r for each in world.stores.streams().values() for r in each if r.kind == kind)


def payer(world, name):
    """The run that has begun the payment of this order, if any has."""
    return next((r.run for r in records(world, "begun") if f"{name}.pay" in r.info[1]), None)


def decide(world, run_id):
    """As a person would: look up whether the payment that the run parked on was made before."""
    name = next(r.value["name"] for r in records(world, "message") if r.run == run_id)
    world.questioned[name] = "keep" if payer(world, name) else "rerun"
    return world.questioned[name]


SCENARIOS = (
    limits,
    chains,
    mailbox,
    trees,
    signals,
    cancels,
    resumes,
    locks,
    approvals,
    supervised,
    unwinding,
    last_signals,
    fresh_starts,
)


async def operator(world):
    """Resumes the runs that park by design. No other reason to park is acceptable here."""
    while True:
        await asyncio.sleep(5)
        for key in world.server.ask("KEYS", "*"):
            run = unpack_record(world.server.ask("GET", key)) if b"}:r:" in key else {}
            if run.get("phase") == "parked":
                run_id = key.decode().split(":", 3)[3]
                reason = app.client.store.vault.show_note(run["note"])
                in_doubt = reason == possible_repeat("pay")
                expected = in_doubt or reason.startswith("Its worker died")
                require(expected, "replay", f"{run_id}: {reason}")
                with suppress(ResumeRefused):
                    await app.get_run(run_id).resume(decide(world, run_id) if in_doubt else "park")
