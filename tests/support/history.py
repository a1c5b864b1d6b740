"""Looking at what an app has in Redis and in its history store."""

from contextlib import aclosing

from sqlalchemy import func, select

from perdure_streams.history import tables
from perdure_streams.store.admin.scanning import scan
from perdure_streams.store.operations import moving
from tests.support.processes import until

TIMEOUT = 30


async def keys(app, pattern="?:*"):
    """The names of the keys of its actors and runs, without their prefix."""
    async with aclosing(scan(app.client.store, pattern)) as pages:
        found = {key async for page in pages for _, key in page}
    return sorted(
        key for key in found if not key.startswith(("q:", "j:")) and "perdure." not in key
    )


async def all_moved(app):
    """Wait until nothing is left to move, restore or delete."""
    store = app.client.store

    async def idle():
        backlogs = [await moving.backlog(store, n) for n in range(store.partitions)]
        return all(
            b.stored >= 0 > b.quiet_for and not b.orders + b.wanted + b.unsealed for b in backlogs
        )

    async def done():
        return await idle() and not await keys(app, "s:*") and await idle()

    try:
        await until(done, "everything to move", timeout=TIMEOUT)
    except AssertionError as error:
        error.add_note(f"{await moving.backlog(store, 0)}; left: {(await keys(app))[:20]}")
        raise


async def rows(app):
    """How many rows of the app each table has that has any."""

    def count(database):
        with database.reading() as connection:
            return {
                table.name.removeprefix("perdure_"): connection.execute(
                    select(func.count()).where(table.c.app == database.attached.number)
                ).scalar()
                for table in tables.metadata.tables.values()
                if "app" in table.c
            }

    return {name: n for name, n in (await app.client.store.history.call(count)).items() if n}
