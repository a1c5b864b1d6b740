"""Export, import and rotation of the seal key. The app need not be connected."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import IO

from perdure.app import App
from perdure.connections import wanted_partitions
from perdure.ops.archive.format import Archive, Header, Summary, Writer
from perdure_streams.errors import ConfigError
from perdure_streams.protocol.entries import FORMAT
from perdure_streams.store.admin.export import dump
from perdure_streams.store.admin.importing import restoring
from perdure_streams.store.admin.pause import Exclusive, existing_settings
from perdure_streams.store.admin.rotation import rewrap
from perdure_streams.store.operations import reading
from perdure_streams.store.settings import open_key, seal_key

#: Is told how much has been done, out of how much.
Progress = Callable[[int, int], None]


async def export_app(
    app: App,
    path: str | os.PathLike[str],
    *,
    pause: bool = False,
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
) -> Summary:
    """Write the app as it is at one moment. Its other processes wait while Redis is read.

    Unless `pause` is set, that is refused while it has workers.
    """
    summary = Summary()
    with _new_file(Path(path), overwrite) as file, _scratch(Path(path).parent) as scratch:
        async with app.open_topology() as topology:
            settings = await existing_settings(topology, app.name)
            async with Exclusive.on(app.name, topology, settings, history=app.history_url) as store:
                if not pause and (workers := await store.live_workers()):
                    raise ConfigError(
                        f"{app.name} has running workers ({workers}), and a consistent copy needs "
                        "it to stand still. Stop them, or add --pause to hold up the app's calls "
                        "while Redis is read."
                    )
                if settings.has_history:  # one that is wrong or down costs no pause
                    await store.history.call(lambda _: None)
                await store.pause(range(store.partitions))
                total = sum(count.runs for count in (await reading.counts(store)).values())
                header = Header(
                    app.name, FORMAT, store.batcher(0).time, settings.wrapped_key, settings.masks
                )
                writer = Writer(file, header)
                async with aclosing(dump(store, scratch)) as pages:
                    async for records in pages:
                        await asyncio.to_thread(writer.add, records)
                        summary.count(records)
                        progress(min(summary.runs, total), total)
        writer.finish()
    return summary


@contextmanager
def _new_file(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """It is private, and takes its name only when it is whole and on disk."""
    _check_name(path, overwrite)
    if not path.parent.is_dir():
        raise ConfigError(f"There is no folder {path.parent}. Create it first.")
    descriptor, name = tempfile.mkstemp(".partial", ".perdure-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        _check_name(path, overwrite)  # an export takes long enough for another to take the name
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """The name of a private file that is removed afterwards."""
    with tempfile.TemporaryDirectory(".partial", ".perdure-", folder) as name:
        yield Path(name) / "spool"


def _check_name(path: Path, overwrite: bool) -> None:
    if path.exists() and not (overwrite and path.is_file()):
        fix = ", or add --overwrite" if path.is_file() else ""
        raise ConfigError(f"{path} exists. Give another name{fix}.")


async def import_app(
    app: App, path: str | os.PathLike[str], *, progress: Progress = lambda done, total: None
) -> Summary:
    """Fill an app that has no data. The whole file is checked before anything is written."""
    return await import_into(app, path, app.history_url, progress)


async def import_into(
    app: App,
    path: str | os.PathLike[str],
    history: str | None,
    progress: Progress = lambda done, total: None,
) -> Summary:
    """The same with this history store, whichever the app has been given."""
    archive = Archive(path)
    size = archive.path.stat().st_size
    summary = await asyncio.to_thread(archive.verify, lambda read: progress(read // 4, size))
    async with app.open_topology() as topology:
        if summary.large_values and not (history or topology.history_url):
            raise ConfigError(
                f"{archive.path} has large values ({summary.large_values:,}), which only a history "
                "store can hold. Set PERDURE_HISTORY_URL, and import again."
            )
        try:
            data_key = open_key(archive.header.wrapped_key, seal_key(topology))
        except ConfigError as error:
            raise _wrong_key(archive) if topology.seal_key else error from None
        async with restoring(
            topology, app.name, data_key, wanted_partitions(), archive.header.masks, history
        ) as restorer:
            for records, position in archive.pages():
                await restorer.add(records)
                progress((size + 3 * position) // 4, size)
    progress(size, size)
    return summary


def _wrong_key(archive: Archive) -> ConfigError:
    return ConfigError(
        f"{archive.path} was sealed with another key than PERDURE_SEAL_KEY. Set "
        "PERDURE_OLD_SEAL_KEY to that key: the embedded server keeps it in its folder's seal.key."
    )


async def rotate_seal_key(app: App) -> bool:
    """Move the app from PERDURE_OLD_SEAL_KEY to PERDURE_SEAL_KEY. False if it was there already."""
    async with app.open_topology() as topology:
        settings = await existing_settings(topology, app.name)
        if not (
            os.environ.get("PERDURE_OLD_SEAL_KEY") or settings.is_wrapped_in(seal_key(topology))
        ):
            raise ConfigError(
                f"{app.name} has another seal key than PERDURE_SEAL_KEY. Give the key that "
                "it has now as PERDURE_OLD_SEAL_KEY."
            )
        return await rewrap(topology, app.name)
