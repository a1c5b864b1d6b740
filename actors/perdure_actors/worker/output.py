"""What a step reports while it runs, from the event loop or its thread: text and usage."""

import math
import threading
from functools import partial
from typing import Any

from perdure_actors.model.messages import CHECKPOINT_DEPTH
from perdure_actors.model.quoting import quote
from perdure_actors.model.status import NANO
from perdure_actors.worker.step_link import StepLink
from perdure_streams.errors import InvalidArguments, LimitExceeded
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.constants import CARRIED_CEILINGS
from perdure_streams.protocol.limits import MIB, PAYLOAD_BYTES

CHUNK_CHARS = MIB
# A longer text stays in its chunks, so a step that streams for ever does not fill its worker.
MERGED_BYTES = PAYLOAD_BYTES


class StepOutput:
    """Gathers one attempt's text and usage, and writes them as entries.

    Text goes out in chunks, the first at once and the others as the worker's `Pacer` says.
    At the attempt's end one merged entry replaces them.
    """

    def __init__(self, link: StepLink) -> None:
        self._link, self._number = link, link.attempt
        self._worker, self._place = link.worker, link.place
        self._lock = threading.Lock()
        self._text: list[str] = []
        self._usage: list[list[int]] = []
        self._due = self._closed = self.streamed = False
        # What has gone into chunks: how many characters, their text, and each chunk with its
        # position in its commit.
        self._length = 0
        self._written: list[str] = []
        self._chunks: list[tuple[kinds.Chunk, int]] = []

    def stream(self, text: str) -> None:
        # This needs no lock: `_take` clears `_due` first, and then removes only what it has seen.
        if not isinstance(text, str):
            raise InvalidArguments(f"stream() takes a str, and got {type(text).__name__}.")
        if self._closed:
            return
        self._text.append(text)
        if not self._due:
            self._due = True
            if self._worker.pacer.is_here():
                self._await_flush()
            else:
                self._worker.loop.call_soon_threadsafe(self._await_flush)

    def _await_flush(self) -> None:
        if self._length:
            self._worker.pacer.add(self, self._link.is_read)
        else:
            self._worker.loop.call_soon(self.flush)

    def usage(self, input_tokens: int, output_tokens: int, cost: float) -> None:
        try:
            amounts = [int(input_tokens), int(output_tokens), round(cost * NANO)]
            if not all(0 <= amount < 2**53 for amount in amounts) or math.isnan(cost):
                raise ValueError
        except (TypeError, ValueError, OverflowError):
            raise InvalidArguments(
                "usage() takes counts of tokens and a cost, each a number that is 0 or more."
            ) from None
        with self._lock:
            self._usage.append(amounts)
        self._worker.loop.call_soon_threadsafe(self._charge)

    def close(self, result: Any = None) -> None:
        """Write all that is left. A `result`, as plain data, must be the next entry's payload."""
        self._charge()
        rest = self._take(last=True)
        if rest is None or not (rest or self._length):
            return
        self.streamed = True
        if self._length + len(rest) > MERGED_BYTES or not self._merge(rest, result):
            self._write(rest, last=True)

    def _take(self, last: bool = False) -> str | None:
        """The text that has gathered, or None once the attempt has ended."""
        if self._closed:
            return None
        self._due, self._closed = False, last
        pieces = self._text[:]
        del self._text[: len(pieces)]
        return "".join(pieces)

    def flush(self) -> None:
        if text := self._take():
            self._write(text)

    def _write(self, text: str, last: bool = False) -> None:
        for at in range(0, len(text) or 1, CHUNK_CHARS):
            piece = text[at : at + CHUNK_CHARS]
            payload = self._worker.store.vault.seal(piece, "A chunk")
            more = not last or at + CHUNK_CHARS < len(text)
            chunk = kinds.Chunk(*self._place, payload, 0, 0, self._number, self._length, more)
            self._chunks.append((chunk, self._link.stream(chunk)))
            self._written.append(piece)
            self._length += len(piece)
        if self._length > MERGED_BYTES:
            self._written, self._chunks = [], []

    def _merge(self, rest: str, result: Any) -> bool:
        """Returns False if the text is too large for one entry."""
        parts = quote("".join(self._written) + rest, result)
        try:
            payload = self._worker.store.vault.seal(parts, "Streamed text", MERGED_BYTES)
        except LimitExceeded:
            return False
        merged = kinds.Merged(*self._link.place, payload, attempt=self._number)
        merged.quotes = not all(type(part) is str for part in parts)
        commit = self._link.commit
        if self._chunks:
            commit.retract(commit.append(kinds.Reset(merged.run)))
            commit.late += (partial(self._remove_chunks, commit, merged),)
        commit.append(merged)
        return True

    def _remove_chunks(self, commit: Commit, merged: kinds.Merged) -> None:
        """Readers rely on all going at once. Those that have no number yet are in `commit`."""
        first = self._chunks[0][0]
        merged.first, merged.since = first.seq, first.time
        commit.remove([chunk.seq for chunk, _ in self._chunks if chunk.seq])
        for chunk, position in self._chunks:
            if not chunk.seq:
                commit.retract(position)

    def _charge(self) -> None:
        with self._lock:
            reports, self._usage = self._usage, []
        for amounts in reports:
            commit, run = self._link.commit, self._link.run
            commit.append(kinds.Usage(*self._link.place, b"", 0, 0, *amounts))
            deep = run.options.get("depth", 0) >= CHECKPOINT_DEPTH
            owners = [owner for owner, *_ in run.options.get(CARRIED_CEILINGS, ())] if deep else []
            commit.charge(run.id, amounts, deep, owners, self._day(run.project))

    def _day(self, project: str | None) -> str:
        if project is None:
            return ""
        store = self._worker.store
        now = store.batcher(store.partition_of(self._link.run.id)).now()
        return f"{self._worker.client.project_settings.last_known(project).local(now):%Y-%m-%d}"
