"""Typed stubs of the operations that move data to the history store, and restore runs from it."""

from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple

import msgpack

from perdure_streams.history.rows import Mark, MovedRun, MovedStream, Order, Segment, Turn
from perdure_streams.protocol.commands import Arg, Command
from perdure_streams.store.operations.requester import Requester

#: In place of how long something must have been quiet: carry out orders, and move nothing.
ONLY_ORDERS = -1
#: The most actors and runs that one call may look at.
MOST_MEMBERS = 256


class Backlog(NamedTuple):
    """Where one partition stands with the history store."""

    #: The id of the app's history store, once it has one. Only the first partition says.
    paired: str
    #: The last turn known to be stored, or -1 before `enrol`, and the last to have been begun.
    stored: int
    issued: int
    #: For how many milliseconds the next thing to move has been quiet, or -1 if there is none.
    quiet_for: int
    orders: int
    wanted: int  # runs that wait to be restored
    #: Rises with every delete that concerns the history store.
    ordered: int
    unsealed: int  # runs whose records keep something of format 1 in the clear


async def backlog(store: Requester, partition: int) -> Backlog:
    paired, *numbers = await store.request(partition, "history_backlog")
    return Backlog(paired.decode(), *numbers)


async def enrol(store: Requester, partition: int) -> bool:
    """Have the partition list what goes quiet. Returns whether to call this again."""
    return bool(await store.request(partition, "enrol", patient=True))


async def pair(store: Requester, history: str) -> str:
    """Record the app's history store, unless it has one. Returns the one that it has."""
    paired: bytes = await store.request(0, "pair", history)
    return paired.decode()


async def accept_turn(store: Requester, mark: Mark) -> None:
    await store.request(mark.partition, "accept_turn", mark.turn)


async def begin_turn(
    store: Requester, partition: int, quiet_ms: int, most: int = MOST_MEMBERS
) -> Turn | None:
    """None if another process is in the middle of one."""
    return _turn(partition, await store.request(partition, "begin_turn", quiet_ms, most, bulk=True))


async def extend_turn(store: Requester, turn: Turn, quiet_ms: int, most: int) -> Turn | None:
    """More for the same turn. None if it must be given up, as when a reply was lost."""
    partition, so_far = turn.mark.partition, (turn.number, turn.passed, _pack(turn.addresses))
    reply = await store.request(partition, "extend_turn", quiet_ms, most, *so_far, bulk=True)
    return _turn(partition, reply)


def _turn(partition: int, reply: list[Any]) -> Turn | None:
    if not reply:
        return None
    number, stored, more, orders, streams, runs, plan, passed = reply
    return Turn(
        number,
        Mark(partition, stored),
        bool(more),
        [*map(Order, orders[::2], orders[1::2])],
        [*map(_stream, streams)],
        [MovedRun(run_id.decode(), *rest) for run_id, *rest in runs],
        [plan],
        passed,
    )


def _stream(reply: list[Any]) -> MovedStream:
    address, incarnation, was_filed, after, segments, base, snapshot = reply
    whose = address.decode(), incarnation.decode()
    parts = [Segment(*whose, *segment) for segment in segments]
    return MovedStream(*whose, bool(was_filed), after, parts, base, snapshot)


async def end_turn(
    store: Requester, turn: Turn, done: Sequence[Order], staying: Sequence[str]
) -> None:
    """The history store has the turn. The runs that are `staying` are left in Redis."""
    orders = [word for order in done for word in order]
    packed = _pack(orders), _pack(staying), *turn.plans
    await store.request(turn.mark.partition, "end_turn", turn.number, *packed, bulk=True)


def _pack(words: Sequence[Arg]) -> bytes:
    packed: bytes = msgpack.packb(words, use_bin_type=False)
    return packed


async def give_up_turn(store: Requester, turn: Turn) -> None:
    await store.request(turn.mark.partition, "give_up_turn", turn.number, bulk=True)


async def unsealed(store: Requester, partition: int) -> dict[str, list[bytes]]:
    """Some such runs. Each has the reason that it is parked for, and then three payloads."""
    found = await store.request(partition, "unsealed", bulk=True)
    return {run_id.decode(): kept for run_id, kept in found}


async def reseal(
    store: Requester, partition: int, run_id: str, old: list[bytes], new: list[bytes]
) -> None:
    """Replace what `unsealed` gave, unless it has changed."""
    size = sum(map(len, old + new))
    await store.request(partition, "reseal", run_id, *old, *new, size=size, bulk=True)


async def hot_runs(store: Requester, partition: int, ids: Sequence[str]) -> list[str]:
    """Those that have a record in Redis."""
    return [run_id.decode() for run_id in await store.request(partition, "hot_runs", *ids)]


async def wanted(store: Requester, partition: int) -> tuple[Mark, dict[str, bytes]]:
    """Some runs that wait to be restored, each with its token."""
    stored, found = await store.request(partition, "wanted")
    return Mark(partition, stored), {run_id.decode(): token for run_id, token in found}


def restore_run(
    store: Requester,
    partition: int,
    run_id: str,
    token: bytes,
    run: MovedRun | None,
    outcome: bytes,
    then: Command = (),
) -> Awaitable[bytes]:
    """Put a run's record back, or say that it has no row. The reply is that of `then`, if given."""
    row = (run.record, outcome, run.pinned, run.adoptions, run.task) if run else (b"",) * 5
    size = sum(len(word) for word in (*row, *then) if type(word) is bytes)
    return store.request(partition, "restore_run", run_id, token, *row, *then, size=size)


async def reserve_value(store: Requester, partition: int, value: str, home: str) -> None:
    """Have a large value deleted in a while, unless an entry comes to refer to it."""
    await store.request(partition, "reserve_value", value, home)


async def erase_filed(store: Requester, partition: int, ids: Sequence[str]) -> None:
    """Have these runs of actors that are being deleted erased, wherever they are."""
    await store.request(partition, "erase_filed", *ids)
