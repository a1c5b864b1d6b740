"""A graph's checkpointer, store and cache, as the handler sees them: each use of one is a step."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import wrapt
from langgraph.cache.base import BaseCache
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.base.id import UUID
from langgraph.pregel import _loop
from langgraph.store.base import BaseStore

from perdure.integrations.common.calls import recorded
from perdure.integrations.langgraph.scope import CONF, Invocation
from perdure.integrations.langgraph.values import dump, load, outline
from perdure_actors.lowlevel import handler_context, in_handler
from perdure_actors.public import NotDurable

#: From the start of the Gregorian calendar to 1970, in the 100 ns ticks of a UUID.
_UUID_EPOCH = 0x01B21DD213814000


async def _step(name: str, identity: dict[str, Any], call: Callable[[], Awaitable[Any]]) -> Any:
    async def body() -> Any:
        return dump(await call())

    return load(await recorded(name, identity, body, {}))


def install() -> None:
    """LangGraph's ids depend on the last one that the process has made, so replay's would differ.

    A save that is made again must overwrite the first, and not add to it.
    """

    def make(plain: Any, instance: None, args: Any, kwargs: Any) -> Any:
        checkpoint = plain(*args, **kwargs)
        if in_handler() and kwargs.get("id") is None:
            checkpoint["id"] = _id_after(args[0]["id"] if args else None)
        return checkpoint

    for name in ("create_checkpoint", "empty_checkpoint"):
        wrapt.wrap_function_wrapper(_loop, name, make)


def _id_after(last: str | None) -> str:
    """A UUID of version 6, by the run's clock, that sorts after the last."""
    context = handler_context("A graph")
    ticks = context.now() * 10_000 + _UUID_EPOCH
    if last is not None:
        ticks = max(ticks, UUID(last).time + 1)
    high = ticks >> 12 << 16 | ticks & 0xFFF
    return str(UUID(int=high << 64 | context.random("checkpoint").getrandbits(62), version=6))


class RecordedSaver(BaseCheckpointSaver[Any]):
    """Reads in a step, and writes in one after each superstep.

    A step writes all that this execution has not. After a deploy the checkpoints may have other ids
    than the recorded steps wrote, and each needs its parent.
    """

    def __init__(self, invocation: Invocation) -> None:
        self._invocation, self._saver = invocation, invocation.saver
        self._prefix, self._place = invocation.prefix, invocation.place
        self.serde = self._saver.serde
        self._writes: list[Callable[[], Awaitable[Any]]] = []

    def with_allowlist(self, extra_allowlist: Any) -> "RecordedSaver":
        self._saver = self._saver.with_allowlist(extra_allowlist)
        self.serde = self._saver.serde
        return self

    def get_next_version(self, current: Any, channel: Any) -> Any:
        return self._saver.get_next_version(current, channel)

    async def aget_tuple(self, config: Any) -> CheckpointTuple | None:
        async def read() -> Any:
            if (found := await self._saver.aget_tuple(config)) is None:
                return None
            places = {"config": _where(found.config), "parent_config": _where(found.parent_config)}
            return found._asdict() | places

        found = await self._read("checkpoint", read)
        return found and CheckpointTuple(**found)

    async def aget_delta_channel_history(self, *, config: Any, channels: Sequence[str]) -> Any:
        read = partial(self._saver.aget_delta_channel_history, config=config, channels=channels)
        return await self._read("history", read)

    async def _read(self, part: str, read: Callable[[], Awaitable[Any]]) -> Any:
        """In the checkpointer's own encoding, which is known to hold whatever it has stored."""

        async def encoded() -> Any:
            return self.serde.dumps_typed(await read())

        identity = {"at": self._place, "part": part}
        return self.serde.loads_typed(await _step(f"{self._prefix}.thread.load", identity, encoded))

    async def aput(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        self._writes.append(partial(self._saver.aput, config, checkpoint, metadata, new_versions))
        await self.save("save")
        return {CONF: {**_where(config)[CONF], "checkpoint_id": checkpoint["id"]}}

    async def aput_writes(
        self, config: Any, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        self._writes.append(partial(self._saver.aput_writes, config, writes, task_id, task_path))
        # Another task may yet fail, and a run that takes a step after that cannot be resumed.
        if self._invocation.running and not self._invocation.failing:
            await self.save("save")

    async def save(self, name: str) -> None:
        async def write_all() -> None:
            for write in list(self._writes):
                await write()
                self._writes = [other for other in self._writes if other is not write]

        await _step(f"{self._prefix}.thread.{name}", {"at": self._place}, write_all)


def _where(config: Any) -> Any:
    names = ("thread_id", "checkpoint_ns", "checkpoint_id")
    return config and {CONF: {name: config[CONF][name] for name in names if name in config[CONF]}}


class RecordedStore(BaseStore):
    """For an entrypoint, a router or a middleware. A step is given the store itself."""

    def __init__(self, store: BaseStore, prefix: str) -> None:
        self.store, self._name = store, f"{prefix}.store"
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config

    async def abatch(self, ops: Iterable[Any]) -> Any:
        ops = list(ops)
        identity = {"ops": [[type(op).__name__, outline(op)] for op in ops]}
        return await _step(self._name, identity, partial(self.store.abatch, ops))

    def batch(self, ops: Iterable[Any]) -> Any:
        if in_handler():
            raise NotDurable(
                "A handler used a graph's store without awaiting it, so the answer could not be "
                "recorded. Await aget, aput or asearch, or use the store in a node."
            )
        return self.store.batch(ops)


class RecordedCache(BaseCache[Any]):
    """What is in a cache changes, so a replay has to be told what was found."""

    def __init__(self, cache: BaseCache[Any], prefix: str, place: str) -> None:
        self.cache, self._prefix, self._identity = cache, prefix, {"at": place}

    async def aget(self, keys: Sequence[Any]) -> dict[Any, Any]:
        # By position, since a key is the hash of a pickle, which may differ in another process.
        async def read() -> list[Any]:
            found = await self.cache.aget(keys)
            return [[at, [*map(tuple, found[key])]] for at, key in enumerate(keys) if key in found]

        found = await _step(f"{self._prefix}.cache.get", self._identity, read)
        return {keys[at]: writes for at, writes in found}

    async def aset(self, pairs: Mapping[Any, Any]) -> None:
        await _step(f"{self._prefix}.cache.set", self._identity, partial(self.cache.aset, pairs))

    def get(self, keys: Sequence[Any]) -> NoReturn:
        raise NotDurable("A graph in a handler uses its cache only through aget and aset.")

    set = clear = aclear = get  # type: ignore[assignment]
