"""Bringing back the record of a run that a command needs."""

import asyncio
from contextlib import suppress

from perdure_streams.errors import Unreadable
from perdure_streams.history.rows import Mark, MovedRun
from perdure_streams.protocol import constants
from perdure_streams.protocol.commands import Command
from perdure_streams.store.operations import moving, reading
from perdure_streams.store.store import Store


async def restore(store: Store, mark: Mark, run_id: str, token: bytes, then: Command) -> bytes:
    """Restore a run, or find that there is none. Returns the reply to the command that follows."""
    run = (await store.history.call(lambda database: database.runs(mark, [run_id]))).get(run_id)
    outcome = await _outcome(store, run)
    return await moving.restore_run(store, mark.partition, run_id, token, run, outcome, then)


async def restore_wanted(store: Store, partition: int) -> None:
    """Restore some of the runs that commands are waiting for."""
    mark, tokens = await moving.wanted(store, partition)
    runs = await store.history.call(lambda database: database.runs(mark, list(tokens)))

    async def one(run_id: str, token: bytes) -> None:
        outcome = await _outcome(store, runs.get(run_id))
        await moving.restore_run(store, partition, run_id, token, runs.get(run_id), outcome)

    for result in await asyncio.gather(*map(one, tokens, tokens.values()), return_exceptions=True):
        if result is not None:
            raise result


async def _outcome(store: Store, run: MovedRun | None) -> bytes:
    """Empty if it cannot be read, so that a damaged run can still be deleted."""
    if run is not None and run.fields["phase"] == constants.PHASE_DONE:
        with suppress(Unreadable):
            return await reading.payload_at(store, run.fields["actor"], run.fields["ended"]) or b""
    return run.failure if run else b""
