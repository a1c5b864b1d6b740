"""Replaying an exported app against the code as it is now."""

import os
from collections.abc import AsyncIterator
from tempfile import TemporaryDirectory
from urllib.parse import quote

from perdure.app import App
from perdure.ops.archive import Archive
from perdure.ops.archive.transfer import import_into
from perdure.ops.cli.dry_run import Check
from perdure.ops.cli.findings import Findings
from perdure.testing.clock import Clock
from perdure.testing.stage import Stage
from perdure_actors.client.client import Client
from perdure_actors.client.dry_run import DryRun
from perdure_actors.client.listing import Filter, statuses
from perdure_actors.model.status import Phase
from perdure_actors.replay.actor_log import ActorLog
from perdure_streams.errors import ConfigError
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading


async def replay(
    app: App,
    archive: str | os.PathLike[str],
    *,
    seal_key: str | None = None,
    finished: bool = True,
) -> int:
    """Fail if this code would not carry on a run in the archive, or load an actor's state.

    With `finished`, runs that succeeded are replayed too, up to their end. No step is executed.
    Returns how many runs were replayed.
    """
    key = seal_key or os.environ.get("PERDURE_SEAL_KEY")
    if not key:
        raise ConfigError("Give replay() the archive's seal_key, or set PERDURE_SEAL_KEY to it.")
    stage = Stage(app, Clock(Archive(archive).header.time / 1000), 1, replay=False, patience=0)
    stage.topology.seal_key = key
    with stage.in_place_of_the_server(), TemporaryDirectory() as folder:
        if Archive(archive).verify().large_values:
            stage.topology.history_url = f"sqlite:///{quote(folder)}/history.sqlite"
        await import_into(app, archive, history=None)
        async with app:
            check = Check(app.client)
            await check.unfinished_runs(Filter())
            await check.states()
            if finished:
                async for dry_run in _succeeded(app.client):
                    if dry_run.journal.version is None:  # a pinned run never meets other code
                        await check.run(dry_run)
    runs, actors = check.runs, check.actors
    if lines := _harms(runs, "runs do not replay") + _harms(actors, "actors do not load"):
        raise AssertionError("\n".join(lines))
    if not (runs.checked or actors.checked or check.pinned):
        raise AssertionError(f"{archive} has no run to replay, and no actor to load.")
    return runs.checked


def _harms(findings: Findings, what: str) -> list[str]:
    lines = [
        f"{harm.name} {harm.verdict} ({harm.count:,}, such as {', '.join(harm.examples)}): "
        + harm.reason
        for harm in findings.harms
    ]
    return [f"{findings.harmed:,} of {findings.checked:,} {what}.", *lines] if lines else []


async def _succeeded(client: Client) -> AsyncIterator[DryRun]:
    actors: dict[str, set[str]] = {}
    async for _, status in statuses(client.store, Filter(phase=Phase.DONE)):
        actors.setdefault(status.address, set()).add(status.id)
    for address, runs in actors.items():
        async for actor_log, mail in _before_each_success(client, address):
            if mail.run in runs and (run := await DryRun.of(client, address, actor_log, mail)):
                yield run


async def _before_each_success(
    client: Client, address: str
) -> AsyncIterator[tuple[ActorLog, Entry]]:
    """Folds a stream, and stops just before each run's good end to give the fold and its mail."""
    store = client.store
    loaded, first = await reading.load(store, address), await reading.read(store, address, 0, 1)
    if loaded is None or first is None:
        return  # retention has left only its tombstone
    actor_log = ActorLog(
        store.vault, *((loaded.base, loaded.snapshot) if first.trimmed else (0, b""))
    )
    mail: dict[str, Entry] = {}
    async for entry in reading.history(store, address, first.trimmed):
        if isinstance(entry, kinds.MAIL):
            mail[entry.run] = entry
        elif isinstance(entry, kinds.End):
            own = mail.pop(entry.run, None)
            if own and entry.name == "done" and entry.seq > actor_log.seen:
                yield actor_log, own
        actor_log.extend([entry], entry.seq)
