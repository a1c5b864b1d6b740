"""An app's versions: which gets new runs, which are still needed, and moving a run between them."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from perdure_actors import fixes
from perdure_actors.api.run import Run
from perdure_actors.client.dry_run import DryRun
from perdure_actors.client.reader import client_of
from perdure_actors.errors import MoveRefused
from perdure_actors.model.definitions import Registry
from perdure_actors.model.status import moment
from perdure_streams.codec.exceptions import failure_line
from perdure_streams.errors import InvalidArguments, Unreadable
from perdure_streams.protocol import commands
from perdure_streams.store.operations import fleet, versions
from perdure_streams.store.store import Store


@dataclass(frozen=True)
class Version:
    """One version that has live workers, or unfinished runs that are pinned to it."""

    name: str
    workers: int
    runs: int
    #: When it first had a worker, or was last preferred. None if it has had none on this server.
    since: datetime | None
    #: Whether new runs go to it.
    newest: bool


class Versions:
    """`app.versions`. None of this needs a worker."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def list(self) -> list[Version]:
        """Newest first. An old version's workers may stop once it has no runs."""
        return await list_versions(client_of(self._registry).store)

    async def runs(self, version: str) -> AsyncIterator[Run[Any]]:
        """The unfinished runs that are pinned to this version."""
        async for run_id in versions.pinned_runs(client_of(self._registry).store, version):
            yield Run(run_id, self._registry)

    async def prefer(self, version: str) -> None:
        """Count this version as the newest, to roll back to it. A later deploy is newer again."""
        store = client_of(self._registry).store
        if version not in (known := await versions.ranks(store)):
            latest = ", ".join(sorted(known, key=known.__getitem__, reverse=True)[:5]) or "none"
            raise InvalidArguments(
                f"No worker of the version {version!r} has run. The latest versions are: {latest}."
            )
        await versions.list_version(store, version, preferred=True)

    async def move(self, run: Run[Any], force: bool = False) -> None:
        """Pin a run to this app's version, if its records replay on this code or with `force`."""
        self._registry.check_version()  # or a missing variable would take the pin off
        client = client_of(self._registry)
        status = await client.status(run.id)
        if status.version is None:
            raise MoveRefused(f"The run {run.id} is not pinned, so it goes to the newest version.")
        dry_run = None if force else await DryRun.of_current(client, status.address)
        # A run that has ended, or has not begun, meets the code only when it is next given a turn.
        if dry_run and dry_run.mail.run == run.id and (problem := await why_unmovable(dry_run)):
            raise MoveRefused(
                f"The run {run.id} was not moved, as this code cannot carry it on. {problem}\n"
                f"Let it finish on {status.version}, or {fixes.FORCE_MOVE}."
            )
        await client.order(commands.move, run.id, self._registry.version or "")


async def list_versions(store: Store) -> list[Version]:
    ranks, runs = await versions.ranks(store), await versions.pinned_counts(store)
    live = (await fleet.live_workers(store)).values()
    workers = Counter(about["version"] for about in live if about.get("version"))
    names = sorted({*workers, *runs}, key=lambda name: ranks.get(name, 0), reverse=True)
    newest = next((name for name in names if workers[name]), None)
    return [
        Version(n, workers[n], runs[n], moment(ranks[n]) if n in ranks else None, n == newest)
        for n in names
    ]


async def why_unmovable(dry_run: DryRun) -> str | None:
    """What this code would do wrong with the run's records, if anything."""
    try:
        outcome = await dry_run.play()
    except Unreadable as error:
        return str(error)
    vault = dry_run.client.store.vault
    if outcome.failure is not None:
        return (
            f"It would fail with {vault.sanitizer.text(failure_line(vault.open(outcome.failure)))}"
        )
    if outcome.added:
        return f"It would call {', '.join(outcome.added)} at a point that it has already passed."
    if outcome.divergence is None:
        return None
    # The advice to resume is for a run that has parked, which this one has not.
    return vault.sanitizer.text(outcome.divergence.partition(fixes.RESTORE)[0].rstrip())
