"""Which entries of a run's tree make up its answer, and what its steps were asked."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from perdure_actors.arguments.transcript_reader import TranscriptReader
from perdure_actors.client.tree_feed import Passage
from perdure_streams.protocol import entries
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store


async def standing(passages: AsyncGenerator[Passage], run: RunRecord) -> AsyncGenerator[Passage]:
    """Without what the run has gone back on.

    What came before the run's last resume is held until that is read, since a resume may undo it.
    """
    held: list[Passage] = []
    #: By key: outcomes of steps that stand only if the run makes the same call again.
    spare: dict[str, Passage] = {}
    is_past = run.mail > run.origin
    async with aclosing(passages):
        async for passage in passages:
            last = passage.entries[-1]
            if last.run == run.id:
                is_past &= last.seq < run.mail
                if type(last) is entries.Resume and (last.rewind or last.name == "fresh"):
                    held, undone = _split(held, run.id, last.rewind["at"] if last.rewind else 0)
                    spare |= _steps(undone, run.id)
                elif type(last) is entries.Claimed:
                    passage = spare.pop(last.key, passage)
            held.append(passage)
            if not is_past:
                for each in held:
                    yield each
                held.clear()


def _split(held: list[Passage], run: str, at: int) -> tuple[list[Passage], list[Passage]]:
    """Those that stay when the run goes back to the number `at`, and the others."""
    later = (n for n, p in enumerate(held) if p.entries[-1].run == run and p.entries[-1].seq >= at)
    cut = next(later, len(held))
    ended = _steps(held[:cut], run)

    def stays(entry: Entry) -> bool:
        return not isinstance(entry, entries.Chunk) or entry.run != run or entry.key in ended

    # A follow-up's message starts where it was taken, and it stays taken.
    taken = [passage for passage in held[cut:] if type(passage.entries[-1]) is entries.Taken]
    return [passage for passage in held[:cut] if stays(passage.entries[-1])] + taken, held[cut:]


def _steps(passages: list[Passage], run: str) -> dict[str, Passage]:
    lasts = ((passage.entries[-1], passage) for passage in passages)
    return {e.key: p for e, p in lasts if type(e) is entries.Step and e.run == run}


class LongArguments:
    """Reads the arguments of steps that are too long to be in the steps' own entries."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: dict[tuple[str, str], entries.Arguments] = {}
        #: By run: what has been read of its stream, from which number and up to which.
        self._read: dict[str, tuple[TranscriptReader, int, int]] = {}

    def note(self, entry: Entry) -> None:
        if type(entry) is entries.Arguments:
            self._last[entry.run, entry.key] = entry

    async def of(self, step: entries.Step) -> dict[str, Any] | None:
        """They may share parts with any earlier arguments of the actor's, so those are read too."""
        entry, store = self._last.get((step.run, step.key)), self._store
        record = await reading.run_record(store, step.run)
        if entry is None or record is None:
            return None
        reader, base, after = self._read.get(step.run) or (None, 0, 0)
        if reader is None or base != entry.base:
            reader, after = TranscriptReader(store.vault), entry.base
        while after < entry.seq:
            found = await reading.read(store, record.actor, after, entry.seq)
            if found is None or found.page.top < entry.seq:
                return None
            after = found.page.through
            for earlier in found.page.entries:
                if type(earlier) is entries.Arguments:
                    reader.add(earlier)
        self._read[step.run] = reader, entry.base, after
        return reader.read(entry)
