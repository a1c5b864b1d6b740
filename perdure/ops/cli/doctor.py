"""`perdure doctor`."""

import asyncio
import shlex
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Literal

import typer
import uvloop

from perdure.app import App
from perdure.connections import wanted_partitions
from perdure.ops.cli import options
from perdure.ops.cli.apps import find_app
from perdure.ops.cli.errors import FAILED
from perdure.ops.cli.output import coloured, draw, print_json, table, text
from perdure.ops.inspect.text import duration
from perdure.versions import list_versions
from perdure_actors.api.system_actors import SYSTEM_QUEUE
from perdure_actors.model.status import Phase
from perdure_streams.errors import ConfigError, PerdureError, Unreadable
from perdure_streams.store.admin.pause import NoSuchApp, existing_settings
from perdure_streams.store.operations import fleet, reading, stats
from perdure_streams.store.servers.durability import Durability, check_durability, describe
from perdure_streams.store.servers.topology import Topology
from perdure_streams.store.settings import Settings
from perdure_streams.store.store import Store
from perdure_streams.vault import Vault

# A worker beats several times a second, so this is worth a word even while its lease lasts.
SILENT_MS = 2000
# Workers look for what is due every few seconds at most.
LATE_SECONDS = 60
# With a problem in one of these, the app cannot be opened.
_ESSENTIAL = ("version", "role", "scripts")


@dataclass(frozen=True)
class Check:
    """One line of the report."""

    topic: str
    level: Literal["ok", "warning", "problem"]
    text: str
    fix: tuple[str, ...] = ()


def doctor(app: options.AppOption = None, as_json: options.JsonOption = False) -> None:
    """Check both stores, the seal key and the workers. It exits with 1 on a problem."""
    checks = uvloop.run(_examine(find_app(app)))
    if as_json:
        print_json([asdict(check) for check in checks])
    else:
        rows = table("", "", "")
        for check in checks:
            words = "\n  ".join((check.text, *check.fix))
            rows.add_row(coloured(check.level), text(check.topic), text(words, lines=True))
        draw(rows)
    if any(check.level == "problem" for check in checks):
        raise typer.Exit(FAILED)


async def _examine(app: App) -> list[Check]:
    async with app.open_topology() as topology:
        checks = [check async for check in _server(topology, app.name)]
        if any(check.topic in _ESSENTIAL and check.level != "ok" for check in checks):
            return checks
        return checks + await _data(app, topology)


async def _data(app: App, topology: Topology) -> list[Check]:
    try:
        settings = Settings.new(topology, None)
    except ConfigError as error:
        return [Check("seal key", "problem", str(error))]
    try:
        # Opening the app would create it, and bind it to this seal key and these partitions.
        settings = await existing_settings(topology, app.name)
    except NoSuchApp as error:
        return [
            Check("app", "warning", f"{error} Its first use creates it."),
            Check("seal key", "ok", "It would do for a new app."),
            await _unused_history(app, topology, settings),
        ]
    except ConfigError as error:
        return [Check("app", "problem", str(error))]
    # The server has been judged already, and the rest is worth knowing even if it failed.
    relaxed, partitions = Durability(topology, relaxed=True), wanted_partitions()
    try:
        async with Store.open(
            app.name,
            topology,
            app.sanitizer,
            partitions,
            relaxed,
            app.history_url,
            check_history=False,
        ) as store:
            checks = [Check("seal key", "ok", f"It opens the data of {app.name}.")]
            if settings.has_history:
                checks += [await _history(store), await _moving(app, store)]
            else:
                checks.append(await _unused_history(app, topology, settings))
            checks += [check async for check in _fleet(app, store)]
            return checks + [check async for check in _versions(store)]
    except (ConfigError, Unreadable) as error:
        return [Check("seal key", "problem", str(error))]


async def _server(topology: Topology, app: str) -> AsyncIterator[Check]:
    yield Check("server", "ok", f"Reached {topology.label}.")
    reports = await describe(topology, app)
    try:
        accepted = (await check_durability(topology)).relaxed
    except ConfigError:
        accepted = False
    for report in reports:
        for found in report.findings:
            words = f"{report.node}: {found.text}" if len(reports) > 1 else found.text
            if found.level == "ok" or found.level == "warning":
                yield Check(found.topic, found.level, words, found.fix)
            else:
                waived = accepted and found.level == "unsafe"
                yield Check(found.topic, "warning" if waived else "problem", words, found.fix)


async def _history(store: Store) -> Check:
    try:
        label = await stats.ask_history(store)
    except PerdureError as error:
        return Check("history", "problem", str(error))
    return Check("history", "ok", f"Reached {label}, which is that of {store.app}.")


async def _unused_history(app: App, topology: Topology, settings: Settings) -> Check:
    """Using the database would bind the app to it, and the URL may be wrong."""
    if app.history_url is None and topology.history_url is None:
        words = "There is no history store, so Redis keeps all of the past in memory. Give it one:"
        fix = ("PERDURE_HISTORY_URL=postgresql://USER:PASSWORD@HOST/DATABASE",)
        return Check("history", "warning", words, fix)
    if app.history_url is None and not topology.has_history:
        return Check("history", "ok", "The embedded server's own will be made when it is needed.")
    from perdure_streams.history.database import Database

    url = app.history_url or topology.history_url or ""
    vault = Vault(settings.data_key(topology), app.sanitizer)
    try:
        with closing(Database(url, app.name, settings.id, settings.partitions, vault)) as database:
            await asyncio.to_thread(database.try_attaching)
    except PerdureError as error:
        return Check("history", "problem", str(error))
    return Check("history", "ok", f"Reached {database.label}. {app.name} has yet to use it.")


async def _moving(app: App, store: Store) -> Check:
    waiting = await stats.to_move(store)
    late = waiting.late(app.hot)
    words = f"It is {duration(late * 1000)} behind." if late >= 1 else "It is up to date."
    words += f" Pending: {waiting.deletes:,} deletes and {waiting.restores:,} restores."
    if late < LATE_SECONDS and not waiting.deletes:
        return Check("moving", "ok", words)
    return Check("moving", "warning", f"{words} That needs a worker, and the history store.")


async def _fleet(app: App, store: Store) -> AsyncIterator[Check]:
    workers, counts = (await fleet.workers(store)).values(), await reading.counts(store)
    live = [worker for worker in workers if worker["live"]]
    runs = Counter[str]()
    for (_, phase), count in counts.items():
        runs[phase] += count.runs
    level: Literal["warning", "problem"]
    level = "problem" if runs[Phase.QUEUED] or runs[Phase.RUNNING] else "warning"
    served = {queue for worker in live for queue in worker["queues"]} - {SYSTEM_QUEUE}
    if not live:
        yield Check("workers", level, "None is running. Start one:", ("perdure worker MODULE:APP",))
    else:
        yield Check("workers", "ok", f"{len(live)} running, for: {', '.join(sorted(served))}.")
        declared = {definition.queue for definition in app.registry.definitions.values()}
        for queue in sorted(declared - served):
            fix = (f"perdure worker MODULE:APP --queue {queue}",)
            yield Check("workers", "warning", f"None serves the queue {queue}. Start one:", fix)
    for worker in workers if live else ():
        if not worker["live"] or worker["silent"] >= SILENT_MS:
            silence = duration(worker["silent"])
            words = f"Process {worker['pid']} on {worker['host']} has been silent for {silence}."
            yield Check("workers", "warning", words)
    tally = ", ".join(f"{runs[phase]:,} {phase}" for phase in Phase if runs[phase])
    if runs[Phase.PARKED]:
        fix = ("perdure ls --phase parked",)
        yield Check("runs", "warning", f"{tally}. The parked wait for you:", fix)
    else:
        yield Check("runs", "ok", f"{tally or 'None yet'}.")


async def _versions(store: Store) -> AsyncIterator[Check]:
    live = (await fleet.live_workers(store)).values()
    served = {SYSTEM_QUEUE}  # by the newer versions
    for version in await list_versions(store):
        name, runs = version.name, f"{version.runs:,} pinned run{'s' * (version.runs != 1)}"
        queues = {queue for each in live if each.get("version") == name for queue in each["queues"]}
        if not version.workers:
            words = f"{name} has {runs} and no worker. Start one with its code, or move the runs:"
            yield Check("versions", "problem", words, (f"perdure move --from {shlex.quote(name)}",))
        elif version.newest:
            yield Check("versions", "ok", f"{name} is the newest, and has {runs}.")
        elif version.runs:
            yield Check("versions", "ok", f"{name} is still needed, for {runs}.")
        elif alone := ", ".join(sorted(queues - served)):
            yield Check("versions", "ok", f"{name} is still needed: no newer one serves {alone}.")
        else:
            yield Check("versions", "warning", f"{name} has no pinned runs. Its workers may stop.")
        served |= queues
