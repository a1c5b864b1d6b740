"""What an app has on its server."""

from perdure_streams.store.admin.pause import Exclusive

# These are as many as the app's partitions, queues and names, whatever it has done.
FIXED = {"meta", "calls", "offers", "workers", "fleet", "queues", "q", "names", "swept"}
FIXED |= {"outbox", "relay", "sent", "received", "projects", "counts", "versions"}


async def data_keys(app):
    """The keys of a connected app that grow with its runs, without their prefix."""
    store = app.client.store
    async with Exclusive.on(app.name, store.topology, store._settings) as scanner:
        keys = [key async for page in scanner.key_pages() for _, key in page]
    return {key for key in keys if key.partition(":")[0] not in FIXED}
