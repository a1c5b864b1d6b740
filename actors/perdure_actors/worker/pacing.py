"""When streamed text is written: one timer serves all of a worker's steps.

A chunk costs the same however little text it has. So text is gathered for a window, which is short
while few steps stream, longer under load, and longest when nobody is reading.
"""

import asyncio
import threading
from collections import deque
from typing import Protocol

SHORTEST_SECONDS, LONGEST_SECONDS, UNREAD_SECONDS = 0.03, 0.09, 2.0
# The window widens with the number of steps that wait, to write at most so many chunks a second.
CHUNKS_A_SECOND = 4000
# What falls due within this time goes in one call to the server.
TICK_SECONDS = 0.01


class Gathered(Protocol):
    """Text that waits to be written."""

    def flush(self) -> None: ...


class Pacer:
    """Call it in the worker's loop. `is_here` tells a step whether it runs in that."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._thread = loop, threading.get_ident()
        # Each is in the order of its times, as near as matters.
        self._read: deque[tuple[float, Gathered]] = deque()
        self._unread: deque[tuple[float, Gathered]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = 0.0

    def is_here(self) -> bool:
        return threading.get_ident() == self._thread

    def add(self, text: Gathered, is_read: bool) -> None:
        if is_read:
            window = min(max(len(self._read) / CHUNKS_A_SECOND, SHORTEST_SECONDS), LONGEST_SECONDS)
        else:
            window = UNREAD_SECONDS
        due = self._loop.time() + window
        (self._read if is_read else self._unread).append((due, text))
        if self._timer is None or due < self._rings_at:
            self._ring_at(due)

    def _ring_at(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._rings_at = self._loop.call_at(due, self._ring), due

    def _ring(self) -> None:
        self._timer, until = None, max(self._loop.time(), self._rings_at) + TICK_SECONDS
        due = []
        # Text that nobody reads is in no hurry, so it goes in larger batches.
        for line, last in ((self._read, until), (self._unread, until + UNREAD_SECONDS / 20)):
            while line and line[0][0] <= last:
                due.append(line.popleft()[1])
        if waiting := [line[0][0] for line in (self._read, self._unread) if line]:
            self._ring_at(min(waiting))
        for text in due:
            text.flush()
