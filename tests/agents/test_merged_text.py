"""Streamed text is stored once when its attempt ends, and readers still get all of it."""

import asyncio
import random
import secrets
import time
from contextlib import aclosing

import pytest

from perdure import Retry, current_step, step
from perdure.ops.inspect.timeline import timeline
from perdure.testing import env
from perdure_actors.client.masked_texts import MaskedTexts
from perdure_actors.model.quoting import quote, unquote
from perdure_actors.worker import output, pacing
from perdure_streams.protocol import entries as kinds
from perdure_streams.store.operations import reading
from tests.agents.test_events import fold
from tests.support.processes import phase
from tests.support.speakers import Speaker

ONE, TWO = "The first paragraph of it. ", "And then a second one, \ud800 東京."


@pytest.fixture(autouse=True)
def every_word_a_chunk(monkeypatch):
    for window in ("SHORTEST_SECONDS", "LONGEST_SECONDS", "UNREAD_SECONDS"):
        monkeypatch.setattr(pacing, window, 0)


async def told(events, kinds=("chunk", "reset", "step", "retry")):
    return [e.data if e.kind == "chunk" else e.kind async for e in events if e.kind in kinds]


async def stored(app, run):
    address = (await run.status()).address
    return [entry async for entry in reading.history(app.client.store, address, 0)]


async def first_chunk(events):
    while (event := await anext(events)).kind != "chunk":
        pass
    return event


@pytest.mark.parametrize(
    ("result", "kept"),
    [
        (ONE + TWO, ""),
        ({"id": "r", "choices": [{"message": {"content": ONE + TWO}}]}, ""),
        (f"<answer>{ONE}{TWO}</answer>", ""),
        ([{"text": TWO}, {"tool": "look"}, ({"text": ONE},)], ""),
        (ONE.strip(), " " + TWO),
        ({ONE + TWO}, ONE + TWO),
        (None, ONE + TWO),
    ],
    ids=["same", "nested", "wrapped", "parts", "some", "set", "none"],
)
def test_only_what_the_result_lacks_is_kept(result, kept):
    parts = quote(ONE + TWO, result)
    assert "".join(part for part in parts if isinstance(part, str)) == kept
    assert unquote(parts, result) == ONE + TWO


async def test_a_finished_step_leaves_its_text_once_and_a_later_reader_gets_one_chunk(app):
    speaker, words = Speaker(app), [secrets.token_hex(200) for _ in range(10)]
    async with app.worker():
        run = await speaker.start()
        await speaker.say(*words[:-1])
        speaker.end({"output": [{"text": "".join(words)}]}, words[-1])
        await run.result()
        entries = await speaker.stored()
        assert [e.kind for e in entries] == ["message", "start", "merged", "step", "end"]
        assert len(entries[2].payload) < 100
        assert await told(run.events()) == ["".join(words), "step"]


async def test_a_reader_that_lags_gets_the_rest_and_one_that_comes_back_gets_a_reset(app):
    speaker = Speaker(app)
    async with app.worker():
        run = await speaker.start()
        await speaker.say("one ")
        cursor = (await first_chunk(lagging := run.events())).seq
        await speaker.say("two ")
        await first_chunk(came_back_early := run.events(after=cursor))
        await speaker.say("three ")
        speaker.end("one two three and four", "and four")
        await run.result()
        # A chunk may have been sent to them with its notification, before it was merged.
        assert "".join(await told(lagging)) == "two three and four" + "step"
        assert "".join(await told(came_back_early)) == "three and four" + "step"
        reset, chunk, *_ = [event async for event in run.events(after=cursor)]
        assert (reset.kind, reset.call, chunk.data) == (
            "reset",
            chunk.call,
            "one two three and four",
        )
        assert await told(run.events(after=reset.seq)) == [chunk.data, "step"]
        assert await told(run.events(after=chunk.seq)) == ["step"]


async def test_failed_attempts_keep_their_text(app):
    speaker = Speaker(app, retry=Retry(attempts=2, backoff=0.001))
    async with app.worker():
        run = await speaker.start()
        await speaker.say("a", "b")
        speaker.end(ConnectionError())
        speaker.end(ValueError(), "cd")
        await phase(run, "failed")
        assert await told(run.events()) == ["ab", "retry", "reset", "cd", "step"]
        await run.resume()
        speaker.end(None, "ef")
        await run.result()
        assert (await told(run.events()))[-3:] == ["reset", "ef", "step"]


async def test_a_cancelled_step_keeps_its_text_and_its_timeline_shows_it(app):
    speaker = Speaker(app)
    async with app.worker():
        run = await speaker.start()
        await speaker.say("Dear ", "jo@exam", "ple.com")
        began = (await speaker.stored(kinds.Chunk))[0].time
        await run.cancel()
        await phase(run, "cancelled")
        assert await told(run.events()) == ["Dear jo@example.com"]
        [span] = [s for s in (await timeline(app.client.store, run.id)).spans if s.kind == "step"]
        assert (span.value, span.start, span.state) == ("Dear [email]", began, "dropped")


async def test_a_timeline_shows_no_half_of_a_secret_that_is_being_streamed(app):
    speaker = Speaker(app)
    async with app.worker():
        run = await speaker.start()
        for piece, shown in [("Use the", "Use the"), (" sk-proj-a1B2c3", "Use the ")]:
            await speaker.say(piece)
            assert (await timeline(app.client.store, run.id)).spans[-1].value == shown
        await run.cancel()
        await phase(run, "cancelled")


async def test_holes_do_not_make_a_run_too_long_for_its_timeline(app, monkeypatch):
    monkeypatch.setattr("perdure.ops.inspect.timeline.MOST_ENTRIES", 15)
    speaker = Speaker(app)
    async with app.worker():
        run = await speaker.start()
        await speaker.say(*"a long answer, by the letter")
        speaker.end("done")
        await run.result()
        for after in (None, 0):
            line = await timeline(app.client.store, run.id, after)
            assert (line.more_after, line.spans[1].value) == (None, "done")


@pytest.mark.parametrize("letter", ["x", "東"])
async def test_text_too_large_for_one_entry_stays_in_its_chunks(app, monkeypatch, letter):
    monkeypatch.setattr(output, "MERGED_BYTES", 100)
    speaker, pieces = Speaker(app), [letter * (90 // len(letter.encode()))] * 2
    async with app.worker():
        run = await speaker.start()
        await speaker.say(*pieces)
        speaker.end(None, "!")
        await run.result()
        assert await told(run.events()) == [*pieces, "!", "step"]


async def test_chunks_that_are_unsent_or_in_flight_at_the_end_go_too(app):
    @step
    async def talk(passes: int) -> str:
        for n in range(passes):
            current_step().stream(f"{n} ")
            await asyncio.sleep(0)
        return "said"

    @app.task
    async def agent() -> None:
        for passes in range(1, 30):
            await talk(passes)

    async with app.worker():
        await (run := await agent.spawn()).result()
        assert {e.kind for e in (await stored(app, run))[2:-1]} == {"merged", "step"}
        texts = ["".join(f"{n} " for n in range(passes)) for passes in range(1, 30)]
        assert await told(run.events(), ["chunk"]) == texts


async def test_after_a_crash_in_the_test_kit_only_the_dead_attempts_chunks_stay(app):
    speaker = Speaker(app)
    async with env(app) as t:
        run = await speaker.start()
        await speaker.say("Use ", "sk-a1B2")
        await t.crash()
        await speaker.say(ONE)
        speaker.end(ONE + TWO, TWO)
        await run.result()
        assert await told(run.events()) == ["Use ", "sk-a1B2", "reset", ONE + TWO, "step"]
        masked = MaskedTexts(app.client.store, "", 0, app.sanitizer.stream, run.id)
        shown = [entry for stored in await speaker.stored() for entry in masked.read(stored)]
        assert [e.text for e in shown if e.kind == "chunk"] == ["Use ", "", ONE + TWO]


@pytest.mark.parametrize("seed", range(3))
async def test_readers_that_lag_drop_and_come_back_end_with_whole_answers(app, seed):
    def words(call, attempt):
        return [
            f"{call}.{attempt}.{n} " for n in range(random.Random(f"{seed}{call}").randrange(40))
        ]

    def outcome(call):
        attempt = current_step().attempt
        if attempt <= call % 3:
            raise ConnectionError
        text = "".join(words(call, attempt))
        return [text, {"parts": [text[:40], text[40:]]}, None, text[9:]][call % 4]

    @step(retry=Retry(backoff=0.001))
    async def talk(call: int):
        for word in words(call, current_step().attempt):
            current_step().stream(word)
            await asyncio.sleep(0.002)
            if word.endswith("7 "):
                current_step().usage(1, 1)  # an entry that stays, among the holes
        return outcome(call)

    @step(retry=Retry(backoff=0.001))
    def talk_in_a_thread(call: int):
        for word in words(call, current_step().attempt):
            current_step().stream(word)
            time.sleep(0.002)
        return outcome(call)

    @app.task
    async def agent() -> None:
        for calls in (range(6), range(6, 12)):
            await asyncio.gather(*((talk if n % 5 else talk_in_a_thread)(n) for n in calls))

    async def reader(run, rng, drops):
        texts, cursor, resets = {}, 0, 0
        while True:
            async with aclosing(run.events(after=cursor)) as events:
                async for event in events:
                    assert event.seq > cursor
                    cursor, resets = event.seq, resets + (event.kind == "reset")
                    fold(texts, event)
                    if event.kind == "retry" and event.call in texts:
                        call, attempt, _ = map(int, texts[event.call].split()[0].split("."))
                        assert texts[event.call] == "".join(words(call, attempt))
                    if event.kind == "end":
                        return sorted(texts.values()), resets
                    if rng.random() < 0.05:
                        await asyncio.sleep(rng.random() / 20)
                    if rng.random() < drops:
                        break

    async with app.worker():
        run, chances = await agent.spawn(), [0, 0, 0.02, 0.1, 0.3, 1]
        live = [reader(run, random.Random(f"{seed}{n}"), p) for n, p in enumerate(chances)]
        found = [*await asyncio.gather(*live), await reader(run, random.Random(seed), 0.5)]
        assert not any(type(entry) is kinds.Chunk for entry in await stored(app, run))
    spoken = [call for call in range(12) if words(call, 1)]
    whole = sorted("".join(words(call, call % 3 + 1)) for call in spoken)
    assert [texts for texts, _ in found] == [whole] * len(found)
    retries = sum(call % 3 for call in spoken)
    assert [resets for _, resets in found[:2]] == [retries] * 2
    assert found[-1][1] > retries
