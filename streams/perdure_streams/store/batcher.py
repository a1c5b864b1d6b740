"""One partition's calls: one in flight, and what queues up meanwhile is the next.

Calls are numbered and the server keeps the last reply, so after a fault the same bytes are sent
again, for as long as the server is away. There are three ways out of that. A caller that is not
patient is told after a while. A script that failed after it had written is never sent again. And a
large call that keeps failing while the server takes small ones is sent in halves, until the
operation that the server will not take has been found and refused.
"""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgpack
import redis
from redis.asyncio import Connection

from perdure_streams.errors import LimitExceeded, MustRestart, PerdureError, Unavailable, Unreadable
from perdure_streams.process import clock
from perdure_streams.protocol.commands import Arg, Word
from perdure_streams.protocol.constants import (
    BULK_NUMBERS,
    FAULT_PREFIX,
    FORGOTTEN_MS,
    HEADER_WORDS,
    MOST_WORDS,
)
from perdure_streams.protocol.limits import MIB
from perdure_streams.store.progress import Progress
from perdure_streams.store.script import BATCH, FAULTS, key_prefix, pack_command
from perdure_streams.store.servers.durability import Durability
from perdure_streams.store.servers.topology import Topology

log = logging.getLogger("perdure")

BATCH_OPERATIONS, BATCH_WORDS = 512, 8192
# While the server works on one half of a busy process's operations, the process works on the other.
HALVED_FROM = 16
# A pass of the event loop each for the replies, the handlers that they wake, and their steps.
GATHERING_PASSES = 3
BATCH_BYTES = 32 * MIB
# A connection on which nothing has moved for this long is given up. Buffers on the way can hide a
# slow call's progress, so each time that happens the same call gets twice as long.
REPLY_SECONDS = 15.0
PATIENCE_SECONDS = 30.0
RETRY_SECONDS = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2)
# Only a call of this size is suspected of being more than the server takes. One operation is
# refused when it has failed this often, and each time the server took a small call just afterwards.
LARGE_BYTES, MOST_REJECTIONS = 64 * 1024, 3
# Both sides read one packed word faster than many, but a server limits the size of a word.
PACKED_FROM, WORDS_TO_A_PACK = 32, 256
_HEADER_ROOM = [""] * HEADER_WORDS
_FAULT = FAULT_PREFIX.encode()
_OVER_A_LIMIT = re.compile(r"protocol error|too (big|large|long|many)|exceed", re.IGNORECASE)


class Operation(Protocol):
    """One item of a batch: it writes its words as the batch leaves, and is told the outcome."""

    #: Whether it waits for the server however long that takes.
    patient: bool

    def write(self, into: list[Arg]) -> int | None:
        """Add its name, count and arguments, as it leaves. Returns its rough size in bytes.

        It may instead add nothing and return None, and is then forgotten.
        """

    def answered(self, reply: Any) -> None: ...

    def failed(self, error: PerdureError) -> None: ...


class Host(Protocol):
    """What a batcher needs of the store that it belongs to."""

    app: str
    app_id: str
    label: str
    session: str
    partitions: int
    leaving: bool
    topology: Topology
    durability: Durability
    on_call: Callable[[int, float], None] | None

    async def reopen(self, partition: int) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def distrust(self, partition: int) -> None: ...

    def on_loss(self, partition: int) -> None: ...

    def on_posted(self, partition: int) -> None: ...

    def report_outage(self, error: BaseException | None) -> None: ...

    def report_full_memory(self) -> None: ...

    def report_no_notifications(self, reason: str) -> None: ...


class Request(asyncio.Future[Any]):
    """An operation that is awaited."""

    def __init__(self, name: str, words: Sequence[Word], patient: bool, size: int = 0) -> None:
        super().__init__()
        self.patient = patient
        self._words = (name, len(words), *words)
        self._size = size

    def write(self, into: list[Arg]) -> int:
        # One that has been given up still needs a place among the replies.
        into += ("nothing", 0) if self.done() else self._words
        return self._size

    def answered(self, reply: Any) -> None:
        if not self.done():
            self.set_result(reply)

    def failed(self, error: PerdureError) -> None:
        if not self.done():
            self.set_exception(error)


class Goodbye(Request):
    """Has the server forget this process's calls, unless a copy of one may still be on its way."""

    def __init__(self, batcher: "Batcher") -> None:
        super().__init__("goodbye", (), patient=False)
        self._batcher = batcher

    def write(self, into: list[Arg]) -> int:
        if self._batcher.has_been_cut:
            self.answered(b"")
        return super().write(into)


class Batcher:
    """Sends one partition's operations in order, as numbered calls of the batch script."""

    def __init__(self, store: Host, partition: int, bulk: bool = False) -> None:
        self.partition = partition
        self.prefix = key_prefix(store.app, partition)
        #: When the call that was last answered had been sent, on `uptime`.
        self.confirmed = 0.0
        #: The time at which the server carried that call out, in milliseconds.
        self.time = 0
        self.memory_full = False
        self.replicas = 0
        self.has_been_cut = False
        self._store, self._loop = store, asyncio.get_running_loop()
        self._command = BATCH.command(self.prefix)
        self._queue: list[Operation] = []
        self._flying: list[Operation] = []
        #: Where the words of each operation in flight end.
        self._ends: list[int] = []
        self._size = 0
        #: While a call is on the wire, the checks that have found it there.
        self._waiting: Progress | None = None
        self._in_call = False
        self._reply_seconds = REPLY_SECONDS
        self._wakeup: asyncio.Future[None] | None = None
        self._connection: Connection | None = None
        self._number = BULK_NUMBERS if bulk else 0
        self._recorded = self._recorded_at = 0
        self._counted = 0.0
        self._server_offset = time.time() - clock.monotonic()

    def now(self) -> int:
        """The server's time in milliseconds, as near as its last reply tells."""
        return int((clock.monotonic() + self._server_offset) * 1000)

    @property
    def has_a_backlog(self) -> bool:
        """Whether enough is queued to be worth a call of its own."""
        return len(self._queue) >= 2 * HALVED_FROM

    def submit(self, operation: Operation) -> None:
        self._queue.append(operation)
        if (wakeup := self._wakeup) is not None:
            self._wakeup = None
            if not wakeup.done():
                wakeup.set_result(None)

    async def run(self) -> None:
        expected = 0
        try:
            while True:
                if not self._queue:
                    self._wakeup = self._loop.create_future()
                    await self._wakeup
                    expected = 0
                elif len(self._queue) < HALVED_FROM:
                    # What the last replies set off may be about to queue more.
                    for _ in range(GATHERING_PASSES):
                        await asyncio.sleep(0)
                try:
                    words = self._take(expected)
                    expected = len(self._flying)
                    await self._call(words)
                except MustRestart as error:
                    self._fail(error, True)
                    self._store.fail(error)
                except Exception as error:
                    await self._start_over(error)
                self._flying = []
        finally:
            self._fail(Unavailable("The app was closed before the server had answered."), True)
            await self._disconnect()

    def suspend(self, restart: Callable[[], None]) -> None:
        """Call this when `run` has been cancelled. The next operation has it started again."""
        self._fail(Unavailable("perdure's tasks were cancelled before the call was made."), True)
        self._flying = []
        self._wakeup = self._loop.create_future()
        self._wakeup.add_done_callback(lambda _: restart())

    async def _start_over(self, error: Exception) -> None:
        """If this task ended instead, a live worker would keep leases that it could not serve."""
        if not isinstance(error, Unavailable):
            log.error("A call to %s could not be made.", self._store.label, exc_info=error)
            error = Unavailable(f"The call could not be made: {error!r}.")
        self._fail(error, True)
        self._flying = []
        await self._disconnect()
        await asyncio.sleep(RETRY_SECONDS[-1])
        self._store.distrust(self.partition)

    async def check(self, seconds: float) -> None:
        """Give up on a connection that has gone silent, such as one to a lost host.

        Call it every so many `seconds`. Time for which the process was blocked then does not count.
        """
        if self._in_call and self._connection is not None:
            self._waiting = self._waiting or Progress(self._connection)
            if self._waiting.silence(seconds) > self._reply_seconds:
                self._reply_seconds *= 2
                await self._disconnect()

    def _take(self, expected: int) -> list[Arg]:
        """The next batch. About `expected` more operations will follow from the last replies."""
        words: list[Arg] = []
        ends: list[int] = []
        size = 0
        most = min(max((len(self._queue) + expected + 1) // 2, HALVED_FROM), BATCH_OPERATIONS)
        flying, taken = [], 0
        for operation in self._queue:
            taken += 1
            if (added := operation.write(words)) is None:
                continue
            size += added
            flying.append(operation)
            ends.append(len(words))
            if len(ends) == most or size > BATCH_BYTES or ends[-1] > BATCH_WORDS:
                break
        self._flying, self._queue = flying, self._queue[taken:]
        self._ends, self._size = ends, size
        return words

    async def _call(self, words: list[Arg]) -> None:
        """Have the operations in flight carried out, in order, and tell each of its outcome."""
        count, start, rejections = len(self._flying), 0, 0
        while self._flying:
            count = min(count, len(self._flying))
            stop = self._ends[count - 1]
            part = words if stop - start == len(words) else words[start:stop]
            if (error := await self._send(part, count)) is not None:
                rejections += 1
                if count > 1 or rejections < MOST_REJECTIONS:
                    count, rejections = max(count // 2, 1), rejections if count == 1 else 0
                    continue
                self._flying[0].failed(_too_large(self._store.label, _size(part), error))
            del self._flying[:count], self._ends[:count]
            start, rejections = stop, 0

    async def _send(self, words: list[Arg], count: int) -> BaseException | None:
        """One numbered call. Returns an error if the server would not take it, and never will."""
        self._number += 1
        self._reply_seconds = REPLY_SECONDS
        store, app_id = self._store, self._store.app_id
        asked, started = clock.uptime(), clock.monotonic()
        faults, failing_since, large = 0, 0.0, False
        error: BaseException | None = None  # a call is voided only after a fault
        while True:
            # A large call alternates with a small one, which tells whether the server is there.
            voiding = large and faults % 2 == 0
            try:
                mode = "void" if voiding else "resent" if faults else "plain"
                reply = await self._exchange([] if voiding else words, app_id, mode)
                if reply[0] in (b"ok", b"void", b"failed"):
                    break
                large = False
                if reply[0] != b"done" and not await self._recover(reply, app_id):
                    return None
            except MustRestart:
                raise
            except (*FAULTS, PerdureError) as fault:
                failing_since = failing_since or clock.monotonic()
                error = error if voiding else fault
                # After silence it is given longer, and a refusal in words says nothing of its size.
                large = _is_a_cut(fault) and self._reply_seconds == REPLY_SECONDS
                large = large and _size(words) > LARGE_BYTES
                if faults and (voiding or not large):  # the server is away, and not just refusing
                    store.report_outage(fault)
                await self._endure(fault, faults, clock.monotonic() - failing_since)
                faults += 1
        if faults > 1:
            store.report_outage(None)
        if reply[0] == b"failed":
            raise _failed_midway(store.label, reply[1])
        if reply[0] == b"void":
            return error
        self._answer(reply, count, asked, started)
        return None

    def _answer(self, reply: list[Any], count: int, asked: float, started: float) -> None:
        store = self._store
        _, self._recorded, now, full, posted, unpublished, replies = reply
        if self._recorded == self._number:
            self._recorded_at = now
        self.memory_full = bool(full)
        if full:
            store.report_full_memory()
        if unpublished:
            store.report_no_notifications(unpublished.decode(errors="replace"))
        finished = clock.monotonic()
        self._server_offset = (now + 0.5) / 1000 - finished
        if posted:
            store.on_posted(self.partition)
        if store.on_call is not None:
            store.on_call(len(replies), finished - started)
        # If the next call is ready it leaves first, so that the server works while these are read.
        answers = zip(self._flying[:count], replies, strict=True)
        self._loop.call_soon(self._hand_out, list(answers), now, asked)

    def _hand_out(self, answers: list[tuple[Operation, Any]], now: int, asked: float) -> None:
        self.time, self.confirmed = now, asked
        for operation, result in answers:
            try:
                if type(result) is bytes and result[:1] == _FAULT:
                    operation.failed(_script_fault(result))
                else:
                    operation.answered(result)
            except Exception as error:
                self._not_understood(operation, error)

    def _not_understood(self, operation: Operation, error: Exception) -> None:
        log.error("Could not act on the server's reply.", exc_info=error)
        try:
            operation.failed(Unreadable(f"The server's reply was not understood: {error!r}."))
        except Exception:
            # The other operations still get their replies, and this one's owner starts over.
            log.exception("Could not report that an operation has failed.")
            self._loop.call_soon(self._store.distrust, self.partition)

    async def _exchange(self, words: list[Arg], app_id: str, mode: str) -> Any:
        store = self._store
        connection = self._connection or await self._connect()
        recheck = store.durability.recheck
        if recheck is not None and clock.monotonic() - self._counted > recheck:
            self.replicas = await store.durability.replicas_to_wait_for(connection)
            self._counted = clock.monotonic()
        if self.replicas and mode == "plain":
            mode = "marked"
        if len(words) > MOST_WORDS or (len(words) > PACKED_FROM and self._size < LARGE_BYTES):
            words = _packed(words, WORDS_TO_A_PACK if self._size >= LARGE_BYTES else len(words))
        numbers = (self._number, self._recorded, mode)
        header = (self.prefix, self.partition, store.partitions, store.session, *numbers, app_id)
        self._in_call = True
        try:
            try:
                reply = await _ask(connection, (*self._command, *header, *words))
            except redis.exceptions.NoScriptError:
                command = BATCH.command(self.prefix, cached=False)
                reply = await _ask(connection, (*command, *header, *words))
            if (
                self.replicas
                and await _ask(connection, ("WAIT", self.replicas, 1000)) < self.replicas
            ):
                raise redis.ResponseError(f"fewer than {self.replicas} replicas have the write")
        finally:
            self._in_call = False
            if self._waiting is not None:
                self._waiting.close()
                self._waiting = None
        return reply

    async def _recover(self, reply: list[Any], app_id: str) -> bool:
        """Deal with a server that has lost data. Returns whether to send the call again."""
        store = self._store
        if reply[0] == b"foreign":
            await store.reopen(self.partition)
            self._recorded = 0
        elif reply[0] == b"behind":
            self._recorded = reply[1]
            if store.leaving or reply[2] - self._recorded_at > FORGOTTEN_MS:
                return True
            log.error("%s has lost writes that it had acknowledged.", store.label)
        else:
            raise redis.ConnectionError("the server has seen a later call than this one")
        store.on_loss(self.partition)
        if store.app_id == app_id:
            return True
        # What is queued was sealed with a key that the app no longer has.
        self._fail(Unavailable(f"{store.label} was emptied. Make the call again."), True)
        self._flying = []
        return False

    async def _endure(self, error: BaseException, faults: int, waited: float) -> None:
        await self._disconnect()
        if waited > PATIENCE_SECONDS:
            message = (
                f"{self._store.label} has not answered for {PATIENCE_SECONDS:.0f} s ({error}). "
                "The call may yet take effect: give it an id to repeat it safely."
            )
            self._fail(Unavailable(message), False)
        await asyncio.sleep(RETRY_SECONDS[min(faults, len(RETRY_SECONDS) - 1)])
        await self._store.topology.refresh()

    def _fail(self, error: PerdureError, everything: bool) -> None:
        queued, self._queue = self._queue, []
        for operation in self._flying + queued:
            if everything or not operation.patient:
                operation.failed(error)
        if not everything:
            self._queue[:0] = [operation for operation in queued if operation.patient]

    async def _connect(self) -> Connection:
        topology = self._store.topology
        self._connection = await topology.connect(topology.node(self.prefix))
        self._counted = 0.0
        return self._connection

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self.has_been_cut = True
            await connection.disconnect(nowait=True)


async def _ask(connection: Connection, command: tuple[Arg, ...]) -> Any:
    await connection.send_packed_command(_encoded(pack_command, command), check_health=False)
    return await connection.read_response()


def _packed(words: list[Arg], count: int) -> list[Arg]:
    """Lua's msgpack has one type for text and bytes.

    The first pack leaves room for the header, so that the script can use it as it is.
    """
    packs = [words[at : at + count] for at in range(0, len(words), count)]
    packs[0][:0] = _HEADER_ROOM
    pack = msgpack.Packer(use_bin_type=False).pack
    return ["packed", *(_encoded(pack, each) for each in packs)]


def _encoded(encode: Callable[[Any], bytes], words: Sequence[Arg]) -> bytes:
    try:
        return encode(words)
    except UnicodeEncodeError:
        # Ids are checked when they are given, so this is a query, which will match nothing.
        raw = (w.encode(errors="surrogatepass") if isinstance(w, str) else w for w in words)
        return encode(tuple(raw))


def _size(words: list[Arg]) -> int:
    return sum(len(word) for word in words if not isinstance(word, int))


def _is_a_cut(fault: BaseException) -> bool:
    """Whether it is what a server or a proxy does to a request that is over a limit of its own."""
    if isinstance(fault, redis.ResponseError):
        return type(fault) is redis.ResponseError and bool(_OVER_A_LIMIT.search(str(fault)))
    return isinstance(fault, redis.ConnectionError | OSError)


def _too_large(label: str, size: int, error: BaseException) -> LimitExceeded:
    return LimitExceeded(
        f"{label} does not take a call of {size / MIB:.1f} MiB ({str(error).rstrip('.')}), and "
        "nothing of it was written. Raise the server's proto-max-bulk-len and "
        "client-query-buffer-limit, or the limit of a proxy on the way, or use smaller values."
    )


def _failed_midway(label: str, reason: bytes) -> Unavailable:
    error = Unavailable(
        f"{label} stopped a call midway: {reason.decode(errors='replace')}. Part of it may have "
        "taken effect, so it was not sent again. Check the user's permissions against "
        "docs/servers.md, and that nothing but perdure writes to the app's keys."
    )
    log.error("%s", error)
    return error


def _script_fault(result: bytes) -> Unreadable:
    return Unreadable(
        f"The server could not carry out an operation: {result[1:].decode(errors='replace')}. "
        "Check the user's permissions, and that nothing but perdure changes the app's keys."
    )
