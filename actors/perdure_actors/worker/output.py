"""What a step reports while it runs, from the event loop or its thread: text and usage."""

import math
import threading

from perdure_actors.model.messages import CHECKPOINT_DEPTH
from perdure_actors.model.status import NANO
from perdure_actors.worker.step_link import StepLink
from perdure_streams.errors import InvalidArguments
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import CARRIED_CEILINGS
from perdure_streams.protocol.limits import MIB

# Text is gathered for this long, so that a token at a time is not a commit at a time.
COALESCE_SECONDS = 0.02
CHUNK_CHARS = MIB


class StepOutput:
    """Gathers one attempt's text and usage, and writes them as entries."""

    def __init__(self, link: StepLink) -> None:
        self._link, self._number = link, link.attempt
        self._worker = link.worker
        self._masker = self._worker.store.vault.sanitizer.stream()
        self._lock = threading.Lock()
        self._text: list[str] = []
        self._usage: list[list[int]] = []
        self._due = self._closed = self.streamed = False

    def stream(self, text: str) -> None:
        if not isinstance(text, str):
            raise InvalidArguments(f"stream() takes a str, and got {type(text).__name__}.")
        with self._lock:
            if self._closed:
                return
            self._text.append(text)
            due, self._due = self._due, True
        if not due:
            loop = self._worker.loop
            loop.call_soon_threadsafe(lambda: loop.call_later(COALESCE_SECONDS, self._flush))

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

    def close(self) -> None:
        """Write all that is left, ahead of the attempt's outcome."""
        self._flush(last=True)
        self._charge()

    def _flush(self, last: bool = False) -> None:
        with self._lock:
            if self._closed:
                return
            pieces, self._text, self._due, self._closed = self._text, [], False, last
        text = self._masker.feed("".join(pieces)) + (self._masker.flush() if last else "")
        for at in range(0, len(text), CHUNK_CHARS):
            # Personal data may straddle two chunks, where no scan of either would find it.
            payload = self._worker.store.vault.seal(text[at : at + CHUNK_CHARS], "A chunk")
            self._link.commit.append(kinds.Chunk(*self._link.place, payload, attempt=self._number))
            self.streamed = True

    def _charge(self) -> None:
        with self._lock:
            reports, self._usage = self._usage, []
        for amounts in reports:
            commit, run = self._link.commit, self._link.run
            commit.append(kinds.Usage(*self._link.place, b"", 0, 0, *amounts))
            deep = run.options.get("depth", 0) >= CHECKPOINT_DEPTH
            owners = [owner for owner, *_ in run.options.get(CARRIED_CEILINGS, ())] if deep else []
            commit.charge(run.id, amounts, deep, owners)
