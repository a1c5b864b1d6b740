"""Scenarios about what has moved to the history store. They try again while that is away."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from perdure import RunParked, Unavailable
from tests.verification.simulation import program
from tests.verification.simulation.checker import check_forgotten, require
from tests.verification.simulation.program import Diary, app, meddle

LINKS = ("called", "spawned", "named")


async def patiently(call, *args):
    while True:
        with suppress(Unavailable, RunParked):
            return await call(*args)
        await asyncio.sleep(0.2)


async def rest(world):
    """For no time, until a turn is under way, or for long enough that everything has moved."""
    rng = world.rng
    if rng.random() < 0.4:
        with suppress(TimeoutError):
            async with asyncio.timeout(0.7):
                await world.history.next_turn()
    else:
        await asyncio.sleep(rng.choice((0, 0.05, 0.5, 1.5)) * rng.random())


async def outcome(run):
    return await patiently(meddle, run, "result")


async def start_meddling(world, run, deeds):
    """From the client and from runs. Returns a task for each, which gives what came of it."""

    async def one(deed, by_a_run):
        await asyncio.sleep(world.rng.choice((0, 0.003, 0.03, 0.3)) * world.rng.random())
        if not by_a_run:
            return await patiently(meddle, run, deed)
        return await patiently((await program.meddler.spawn(run.id, deed)).result)

    chosen = world.rng.choices(deeds, k=world.rng.randint(0, 3))
    # A run that is given a result keeps it, so only the client asks for one that may be deleted.
    return [asyncio.create_task(one(d, d != "result" and world.rng.random() < 0.5)) for d in chosen]


def forgotten(world, secret):
    world.secrets.add(secret)
    world.deleted.update(world.stores.tasks_given(secret))
    check_forgotten(world.stores, [secret])


async def revivals(world, name):
    """A line of runs fails at several depths, and is resumed. Nobody in it may pay twice."""
    rng = world.rng
    links = rng.choices(LINKS[:2], k=rng.randint(0, 2))
    depths = [n for n in range(len(links), -1, -1) if rng.random() < 0.7]
    world.hurdles.update(name + "c" * depth for depth in depths)
    named = rng.random() < 0.6
    start = world.placed(program.family.options(id=name) if named else program.family)
    run = await patiently(start.spawn, name, "kept", links, name)
    for depth in depths:
        require(await outcome(run) == "Broken", "result", f"{name} passed its hurdle")
        await rest(world)
        meddling = await start_meddling(world, run, ("signal",))
        world.hurdles.remove(name + "c" * depth)
        await patiently(run.resume)
        await asyncio.gather(*meddling)
    for _ in range(2):
        require(await outcome(run) == "kept", "result", f"{name} lost its result")
        await rest(world)
    awaiting = await program.meddler.spawn(run.id, "result")
    require(await outcome(awaiting) == "kept", "result", f"a run did not get the result of {name}")
    if named:
        again = await patiently(start, name, "kept", links, name)
        require(again == "kept", "result", f"the id {name} gave {again}")
    status = await patiently(run.status)
    sound = status.phase == "done" and len(status.children) == len(links[:1])
    require(sound, "result", f"{name} has the status {status}")


async def erasures(world, name):
    """A tree is deleted while others act on it, and its id is used again."""
    rng = world.rng
    for life in range(rng.randint(1, 3)):
        label, secret = f"{name}.{life}", f"secret of {name}.{life}"
        links = rng.choices(LINKS, k=rng.randint(0, 2))
        fails = rng.random() < 0.4
        if fails:
            world.hurdles.add(label)
        start = world.placed(program.family).options(id=name)
        run = await patiently(start.spawn, label, secret, links, name)
        if finished := rng.random() < 0.85:
            got = await outcome(run)
            require(got == ("Broken" if fails else secret), "result", f"{label} gave {got}")
        await rest(world)
        if finished and rng.random() < 0.3:
            for child in (await patiently(run.status)).children:
                await patiently(app.get_run(child).delete)
                await rest(world)
        meddling = await start_meddling(world, run, ("signal", "cancel", "resume", "result"))
        await asyncio.sleep(rng.choice((0, 0, 0.02, 0.3)) * rng.random())
        await patiently(run.delete)
        require(await outcome(run) == "RunNotFound", "deleted", f"{label} is still there")
        await asyncio.gather(*meddling)
        forgotten(world, secret)
        await rest(world)


async def diaries(world, name):
    """An actor's messages are repeated, resumed and deleted, and so is the actor."""
    rng, diary = world.rng, Diary.ref(name)
    for life in range(rng.randint(1, 2)):
        pages, runs = [], {}
        for n in range(rng.randint(2, 4)):
            label, kind = f"{name}.{life}.{n}", rng.choice(("plain", "narrate", "child", "wait"))
            secret, fails = f"secret of {label}", kind != "child" and rng.random() < 0.3
            if fails:
                world.hurdles.add(label)
            options = {"id": str(n)} if n % 2 else {"delay": rng.choice((0, 0, 0.5))}
            note = world.placed(diary.note).options(**options)
            run = runs[secret] = await patiently(note.send, label, secret, kind)
            if kind == "wait":
                await rest(world)
                await patiently(run.signal, "go")
            if fails:
                require(await outcome(run) == "Broken", "result", f"{label} passed its hurdle")
                await rest(world)
                world.hurdles.remove(label)
                await patiently(run.resume)
            require(await outcome(run) == secret, "result", f"{label} lost its result")
            pages.append(label)
            await rest(world)
            if n % 2:
                again = await patiently(note, label, secret, kind)
                require(again == secret, "handled once", f"the id of {label} gave {again}")
            if rng.random() < 0.4:
                await delete_message(world, runs, rng.choice(list(runs)))
            state = (await patiently(app.state, Diary, name)).pages
            require(state == pages, "handled once", f"{name} has {state}, and not {pages}")
        for secret, run in runs.items():
            require(await outcome(run) == secret, "result", f"{run.id} lost its result")
        if life == 0 and rng.random() < 0.7:
            await delete_actor(world, name, runs)
        else:
            return


async def delete_message(world, runs, secret):
    run = runs.pop(secret)
    meddling = await start_meddling(world, run, ("signal", "cancel", "result"))
    await patiently(run.delete)
    require(await outcome(run) == "RunNotFound", "deleted", f"{run.id} is still there")
    await asyncio.gather(*meddling)
    forgotten(world, secret)
    world.deleted.add(run.id)


async def delete_actor(world, name, runs):
    meddling = []
    for run in runs.values():
        meddling += await start_meddling(world, run, ("signal", "cancel"))
    await patiently(app.delete, Diary, name)
    for secret, run in runs.items():
        require(await outcome(run) == "RunNotFound", "deleted", f"{run.id} outlived its actor")
        forgotten(world, secret)
    await asyncio.gather(*meddling)
    world.deleted.update(s for s in world.stores.witnessed if s[0] == app.address(Diary, name))


async def stories(world, name):
    """A run streams text and waits, so it moves and wakes. Every reader gets all of its text."""
    rng = world.rng
    parts = [[f"w{n}{m} " for m in range(rng.randint(1, 4))] for n in range(rng.randint(1, 3))]
    run = await world.placed(program.storyteller).spawn(name, parts)
    following = asyncio.create_task(read_text(run))
    cancelled = rng.random() < 0.3
    for n in range(len(parts) - cancelled):
        await rest(world)
        await patiently(run.signal, "n", n)
    if cancelled:
        await read_text(run, until=len(parts))
        await rest(world)
        await patiently(run.cancel)
    got = await outcome(run)
    require(got == ("RunCancelled" if cancelled else [*range(len(parts))]), "result", f"{got}")
    await rest(world)
    for texts in (await following, await read_text(run)):
        require(texts == ["".join(words) for words in parts], "text", f"{name} told {texts}")


async def read_text(run, until=None):
    """The text of each step, up to the run's end or that of so many steps."""
    texts, cursor, steps = defaultdict(str), 0, 0

    async def read():
        nonlocal cursor, steps
        async for event in run.events(after=cursor):
            cursor, steps = event.seq, steps + (event.kind == "step")
            if event.kind in ("chunk", "reset"):
                texts[event.call] = texts[event.call] + event.data if event.kind == "chunk" else ""
            if steps == until:
                return

    await patiently(read)
    return list(texts.values())


async def listings(world, name):
    """A search gives each run once, newest first, while runs move, come back and are deleted."""
    rng, runs = world.rng, []

    async def found():
        return [run.id async for run in app.runs(tags={"of": name})]

    for n in range(rng.randint(2, 5)):
        start = program.family.options(tags={"of": name})
        runs.insert(0, await start.spawn(f"{name}.{n}", f"secret of {name}.{n}", [], name))
        await outcome(runs[0])
        await rest(world)
        meddling = await start_meddling(world, rng.choice(runs), ("signal", "cancel"))
        listed, ids = await patiently(found), [run.id for run in runs]
        require(listed == ids, "listing", f"a search found {listed}, and not {ids}")
        await asyncio.gather(*meddling)
        if rng.random() < 0.3:
            await patiently(runs.pop(0).delete)
            forgotten(world, f"secret of {name}.{n}")


SCENARIOS = (revivals, erasures, diaries, stories, listings)
