"""What steps were asked: stored whole, read exactly, and what repeats stored once."""

import asyncio
import copy
import random
import threading
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from perdure import (
    Actor,
    App,
    NotDurable,
    Omitted,
    Retry,
    RunNotFound,
    continue_as_new,
    current_step,
    handler,
    step,
)
from perdure_actors.arguments import transcript as format
from perdure_actors.arguments.capture import Repeated, captured_from
from perdure_actors.arguments.transcript import Transcript
from perdure_actors.arguments.transcript_reader import REMOVED, TranscriptReader
from perdure_streams.codec.packing import pack
from perdure_streams.protocol import entries as kinds
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.operations import reading
from perdure_streams.vault import PIECE_DIGEST_BYTES, Vault
from tests.actors.runs import outcome
from tests.support.processes import until as eventually
from tests.support.stored import noise, readable

pytestmark = pytest.mark.anyio

PROSE = " ".join(path.read_text("utf-8") for path in sorted(Path("docs").glob("*.md"))).split()
SYSTEM = " ".join(PROSE[:400])


def said(number):
    start = 400 + number * 37 % (len(PROSE) - 500)
    return f"{number} " + " ".join(PROSE[start : start + 35])


class Message(BaseModel):
    role: str
    text: str


@step
async def model(system: str, messages: list[Message], temperature: float = 0.0) -> Message:
    current_step().usage(len(messages), 1, 0.5)
    return Message(role="assistant", text=said(len(messages)))


def chat_of(app):
    @app.actor
    class Chat(Actor):
        messages: list[Message] = []

        @handler
        async def say(self, text: str) -> None:
            self.messages.append(Message(role="user", text=text))
            self.messages.append(await model(SYSTEM, self.messages))

    return Chat


async def transcript_bytes(app, address):
    entries = [e async for e in reading.history(app.client.store, address, 0)]
    own = (e for e in entries if type(e) is kinds.Arguments)
    return sum(len(e.payload) + len(e.head()) + len(e.run) + 32 for e in own)


async def test_steps_give_exact_arguments_results_errors_attempts_and_usage(app):
    when, tries = datetime(2026, 5, 1, tzinfo=UTC), []

    @step(retry=Retry(attempts=3, backoff=0.001))
    async def flaky(price: Decimal, at: datetime, *rest: int, **more: str) -> Decimal:
        current_step().usage(1, 2, 0.25)
        if len(tries) < 2:
            tries.append(1)
            raise ConnectionError
        return price

    @step
    async def broken() -> None:
        raise KeyError("gone")

    @app.task
    async def job() -> None:
        await model(SYSTEM, [Message(role="user", text="hi")], temperature=0.0)
        await flaky(Decimal("1.10"), when, 1, 2, note="n")
        await broken()

    async with app.worker():
        run = await job.spawn()
        with pytest.raises(KeyError):
            await outcome(run)
        first, second, third = await run.steps()
    assert first.arguments == {
        "system": SYSTEM,
        "messages": [Message(role="user", text="hi")],
        "temperature": 0.0,
    }
    assert (first.name, first.result) == ("model", Message(role="assistant", text=said(1)))
    assert second.arguments == {
        "price": Decimal("1.10"),
        "at": when,
        "rest": [1, 2],
        "more": {"note": "n"},
    }
    assert (second.attempts, second.usage.tokens, second.usage.cost) == (3, 9, 0.75)
    assert first.ended <= second.started < second.ended
    assert (third.arguments, third.result, type(third.error)) == ({}, None, KeyError)
    assert first.seq < second.seq < third.seq


async def test_what_is_no_data_too_large_or_opted_out_is_a_placeholder(app, server):
    @step(identity=lambda client, query, options: query)
    async def search(client, query: Message, options: dict) -> int:
        return 1

    @step(identity=lambda rows, name: name)
    async def count(rows, name: str) -> int:
        return sum(1 for _ in rows)

    @step(identity=lambda blob, name: name)
    async def upload(blob: bytes, name: str) -> int:
        return len(blob)

    @step(transcript=False)
    async def log_in(password: str) -> bool:
        return True

    @step(transcript=lambda card: {"card": card[-4:]})
    async def charge(card: str) -> bool:
        return True

    @step(transcript=lambda: 1 / 0)
    async def odd() -> bool:
        return True

    query, limit = Message(role="user", text="q"), 2**20

    @app.task
    async def job() -> list:
        size = limit + 1
        return [
            await search(threading.Lock(), query, {"depth": 2, "on_hit": print}),
            await count(iter(range(3)), "rows"),
            await upload(bytes(size), "big") == size,
            await log_in("open " + "sesame"),
            await charge("4000 1111 " + "2222 3333"),
            await odd(),
        ]

    async with app.worker() as worker:
        worker.store.vault.payload_limit = limit
        run = await job.spawn()
        assert await outcome(run) == [1, 3, True, True, True, True]
        assert [each.arguments for each in await run.steps()] == [
            {
                "client": Omitted("lock, which is not data"),
                "query": query,
                "options": {
                    "depth": 2,
                    "on_hit": Omitted("builtin_function_or_method, which is not data"),
                },
            },
            {"rows": Omitted("range_iterator, which is not data"), "name": "rows"},
            {"blob": format.TOO_LARGE, "name": "big"},
            {"password": Omitted("not recorded")},
            {"card": "3333"},
            {"*": Omitted("its transcript= raised ZeroDivisionError")},
        ]
        assert not await readable(server, app, "open sesame", "4000 1111")


@pytest.mark.parametrize("turns", [60, pytest.param(2000, marks=pytest.mark.slow)])
async def test_a_chats_transcript_takes_at_most_twice_its_text(app, turns):
    Chat, runs = chat_of(app), []
    # Each worker has to learn what is stored already, from a snapshot and the entries after it.
    for part in range(4):
        async with app.worker():
            for turn in range(part * turns // 4, (part + 1) * turns // 4):
                runs.append(await Chat.ref("c").say.send(said(2 * turn)))
            async with asyncio.timeout(200):
                await runs[-1].result()
    async with app:
        messages = (await app.state(Chat, "c")).messages
        text = len(SYSTEM) + sum(len(message.text) for message in messages)
        assert text / 2 < await transcript_bytes(app, "Chat/c") <= 2 * text
        for turn in (0, 1, turns // 2, turns - 1):
            (asked,) = await runs[turn].steps()
            assert asked.arguments == {"system": SYSTEM, "messages": messages[: 2 * turn + 1]}


async def test_a_turn_hashes_only_its_new_messages(app, monkeypatch):
    chat, hashed, digests = chat_of(app).ref("long"), [], Vault.piece_digests

    def counted(vault, pieces):
        hashed.extend(found := digests(vault, pieces))
        return found

    monkeypatch.setattr(Vault, "piece_digests", counted)
    async with app.worker():
        for run in [await chat.say.send(said(turn)) for turn in range(100)]:
            await run.result()
    assert len(hashed) < 100 * 20  # each turn's whole history would be 100 * 100


async def test_deleting_a_message_takes_only_its_own_text_from_other_transcripts(app):
    Chat = chat_of(app)
    async with app.worker():
        runs = [await Chat.ref("c").say.send(said(2 * turn)) for turn in range(4)]
        await outcome(runs[-1])
    async with app:
        await runs[1].delete()
        with pytest.raises(RunNotFound):
            await runs[1].steps()
        shown = (await runs[3].steps())[0].arguments["messages"]
        assert [at for at, each in enumerate(shown) if each == REMOVED] == [1, 2]
        await runs[0].delete()
    async with app.worker():
        await outcome(last := await Chat.ref("c").say.send("again"))
        messages = (await app.state(Chat, "c")).messages
        assert (await last.steps())[0].arguments == {"system": SYSTEM, "messages": messages[:-1]}


async def test_under_retention_a_new_step_is_whole_after_the_front_has_gone(app):
    app = App(app.name, app.url, retention=0.4)
    Chat = chat_of(app)

    async def trimmed():
        await Chat.ref("c").say(noise(6000))
        return (await reading.read(app.client.store, "Chat/c", 0, 1)).trimmed

    async with app.worker():
        await eventually(trimmed)
        await outcome(last := await Chat.ref("c").say.send("now"))
        (asked,) = await last.steps()
        messages = (await app.state(Chat, "c")).messages
    assert asked.arguments == {"system": SYSTEM, "messages": messages[:-1]}


async def test_each_generation_of_a_task_has_its_own_transcript(app):
    @app.task
    async def loop(turn: int) -> None:
        await model(SYSTEM, [Message(role="user", text=said(turn))])
        if turn < 3:
            continue_as_new(turn + 1)

    async with app.worker():
        await outcome(run := await loop.spawn(0))
        (asked,) = await run.steps()
    assert asked.arguments == {"system": SYSTEM, "messages": [Message(role="user", text=said(3))]}


async def test_a_handler_reads_steps_in_a_step(app):
    @app.task
    async def nosy() -> None:
        await app.get_run("other").steps()

    async with app.worker():
        with pytest.raises(NotDurable, match="in a step"):
            await nosy()


def stored(calls):
    """Each call is written by an owner that has only what a loaded actor would have."""
    vault, known, entries = Vault(bytes(32), Sanitizer()), Transcript(), []
    writer = Transcript()
    for number, plain in enumerate(calls):
        if number % 7 == 0:
            writer = Transcript(known.stored())
        writer.write(vault, entry := kinds.Arguments("r"), plain)
        entries.append(kinds.decode(1, b"arguments", b"r", 1, entry.head(), entry.payload))
        known.fold(entries[-1])
    reader = TranscriptReader(vault)
    for entry in entries:
        reader.add(entry)
    return reader, entries


def turn(number):
    return {"role": "user", "content": said(number)}


SHAPES = {
    "a growing list": lambda n: [*map(turn, range(n))],
    "a sliding window": lambda n: [*map(turn, range(max(n - 30, 0), n))],
    "a first item that changes": lambda n: [f"It is {n} o'clock", *map(turn, range(n))],
    "a last item that changes": lambda n: [*map(turn, range(n)), f"{n} turns are left"],
    "five at once": lambda n: [turn(each) for each in range(n % 5, n, 5)],
    "a growing dict": lambda n: {f"doc{each}": said(each) for each in range(n)},
    "inside a request": lambda n: {"body": {"tools": [SYSTEM], "input": [*map(turn, range(n))]}},
    "the prompt in each item": lambda n: [{"text": said(k), "prompt": SYSTEM} for k in range(n)],
    "a growing text": lambda n: "\n".join(map(said, range(n))),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_storage_is_linear_however_a_history_grows(shape):
    calls = [{"history": SHAPES[shape](n)} for n in range(1, 301)]
    reader, entries = stored(calls)
    sizes = [len(entry.payload) + len(entry.head()) for entry in entries]
    assert sum(sizes[-50:]) < 1.3 * sum(sizes[50:100]) < 50 * 4 * len(said(0))
    assert [reader.read(entry) for entry in entries[::-13]] == calls[::-13]


def test_a_history_that_repeats_old_items_is_read_in_one_pass(monkeypatch):
    history = [turn(n // 2 if n % 2 else n) for n in range(300)]
    reader, entries = stored([{"history": history[:n]} for n in range(1, 301)])
    followed, parts = [], reader._parts
    monkeypatch.setattr(reader, "_parts", lambda *part: followed.append(part) or parts(*part))
    assert reader.read(entries[-1]) == {"history": history}
    assert len(followed) < 5 * len(history)


@pytest.mark.parametrize("seed", range(4))
def test_one_writer_follows_lists_that_are_edited_in_turn(seed):
    dice, vault, writer = random.Random(seed), Vault(bytes(32), Sanitizer()), Transcript()
    lists, reader = [[*map(turn, range(n, n + 40))] for n in (0, 20, 500)], TranscriptReader(vault)
    for number in range(200):
        items = dice.choice(lists)
        at = dice.choice((0, len(items), dice.randrange(len(items))))
        items[at : at + dice.randrange(3)] = [turn(1000 + number)] * dice.randrange(1, 3)
        writer.write(vault, entry := kinds.Arguments("r"), {"history": list(items)})
        reader.add(entry)
        assert reader.read(entry) == {"history": items}
        assert number < 20 or len(entry.digests) <= 4 * PIECE_DIGEST_BYTES


@pytest.mark.parametrize("seed", range(8))
def test_any_values_come_back_exactly(seed, monkeypatch):
    monkeypatch.setattr(format, "MOST_SEQUENCES", 12)
    dice, made = random.Random(seed), []

    def value(depth):
        if made and dice.random() < 0.4:
            old = dice.choice(made)
            return old[dice.randrange(3) :] + old[:1] if type(old) in (list, str) else old
        kind = dice.randrange(8 if depth else 5)
        items = (value(depth - 1) for _ in range(dice.choice((0, 1, 3, 20))))
        new = [
            lambda: dice.choice((1, 1.0, True, None, "", Decimal(1))),
            lambda: said(dice.randrange(9)) * dice.choice((1, 50)),
            lambda: dice.randbytes(dice.choice((3, 20_000))),
            lambda: [dice.randrange(2) for _ in range(dice.choice((3, 700)))],
            lambda: "\n" * 600 + "\ud800",
            lambda: list(items),
            lambda: tuple(items),
            lambda: dict(enumerate(items)),
        ][kind]()
        if len(pack(new)) < 50_000:
            made.append(new)
        return new

    calls = [{"a": value(2), "b": value(2)} for _ in range(40)]
    reader, entries = stored(calls)
    for at in dice.sample(range(40), 40):
        assert pack(reader.read(entries[at])) == pack(calls[at])


@pytest.mark.parametrize("seed", range(5))
def test_a_repeated_list_is_captured_as_it_is_now(seed):
    rng, lists, items, described, earlier = random.Random(seed), {}, [], [], []

    def describe(item):
        described.append(item)
        return item

    def capture():
        described.clear()
        return captured_from(lambda: {"it": Repeated("it", items, describe)}, (), {}, lists)["it"]

    for number in range(200):
        action = rng.choice(["add"] * 4 + ["edit", "drop", "copy", "swap"]) if items else "add"
        at = rng.randrange(len(items) or 1)
        if action == "add":
            items.append({"parts": [number]})
        elif action == "edit":
            items[at]["parts"].append(number)
        elif action == "drop":
            del items[at]
        elif action == "swap":
            items[at] = {"parts": [-number]}
        else:
            items[:] = copy.deepcopy(items)
        earlier.append((capture(), copy.deepcopy(items)))
        if action in ("add", "copy"):
            assert len(described) == (action == "add")
    assert all(plain == then for plain, then in earlier)


async def test_a_long_history_that_comes_at_once_is_stored_once(app):
    @step
    async def ask(history: list[dict]) -> None:
        pass

    @app.task
    async def chat() -> None:
        history = [{"text": noise(600 + number)} for number in range(2 * format.MOST_SEQUENCES)]
        for number in range(3):
            await ask([*history, {"text": str(number)}])

    async with app.worker():
        await (run := await chat.spawn()).result()
        stored = [e async for e in reading.history(app.client.store, f"/{run.id}", 0)]
    first, *later = (len(e.payload) for e in stored if type(e) is kinds.Arguments)
    assert len(later) == 2 and max(later) < 200 < first
