"""A step that streams what a test tells it to, and ends when it is told to."""

import asyncio

from perdure import Actor, current_step, handler, step
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading


class Speaker:
    """Its actor is `Chat` with the key "c". `options` are the step's."""

    def __init__(self, app, **options):
        self.app, self._orders = app, asyncio.Queue()
        orders = self._orders

        @step(**options)
        async def speak():
            while True:
                verb, value = await orders.get()
                if verb == "say":
                    current_step().stream(value)
                elif isinstance(value, Exception):
                    raise value
                else:
                    return value

        @app.actor
        class Chat(Actor):
            @handler
            async def say(self) -> None:
                await speak()

        self.Chat = Chat

    async def start(self):
        return await self.Chat.ref("c").say.send()

    async def say(self, *pieces):
        """Returns once each has been committed as a chunk of its own."""
        for piece in pieces:
            before = len(await self.stored(kinds.Chunk))
            self._orders.put_nowait(("say", piece))
            async with asyncio.timeout(60):
                while len(await self.stored(kinds.Chunk)) == before:
                    await asyncio.sleep(0.001)

    def end(self, outcome=None, last_words=""):
        self._orders.put_nowait(("say", last_words))
        self._orders.put_nowait(("end", outcome))

    async def stored(self, kind=Entry):
        entries = reading.history(self.app.client.store, self.app.address(self.Chat, "c"), 0)
        return [entry async for entry in entries if isinstance(entry, kind)]
