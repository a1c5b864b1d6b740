"""The reads and writes of the SDK's sessions as steps."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from hashlib import sha256
from types import CodeType
from typing import Any

from agents import OpenAIConversationsSession, OpenAIResponsesCompactionSession, SQLiteSession
from agents.memory.session import SessionABC, _current_history_window
from agents.run_internal.items import fingerprint_input_item

from perdure.integrations.common.calls import recorded
from perdure.integrations.common.lending import ChangeLost
from perdure.integrations.openai_agents import compaction, results
from perdure.integrations.openai_agents.memory import keeps_in_memory
from perdure.integrations.openai_agents.methods import for_each_subclass, wrap_method
from perdure.integrations.openai_agents.scope import OPTIONS
from perdure_actors.lowlevel import handler_context, in_handler, run_in_place
from perdure_actors.public import ConfigError, unguarded

_STEP = "agent.session."
_PROTOCOL = ("get_items", "add_items", "pop_item", "clear_session", "run_compaction")
_MADE_IN = "_perdure_made_in"
#: How many of a session's latest items show whether a write has been made.
_TAIL = 16
#: What a session's calls leave in it for later ones, and a replay would lack.
_CARRIED = {
    OpenAIConversationsSession: ("_session_id",),
    OpenAIResponsesCompactionSession: (
        "_mutation_generation", "_response_id", "_deferred_response_id",
        "_last_unstored_response_id", "_tail_id",
    ),
}  # fmt: skip


def record_sessions() -> None:
    for_each_subclass(SessionABC, _adapt)
    wrap_method(OpenAIResponsesCompactionSession, "_defer_compaction", partial(_call, "defer"))
    compaction.record_compaction()


def record_session(session: Any) -> None:
    """A session need not be derived from the SDK's class."""
    if session is not None and not isinstance(session, SessionABC):
        for name in _PROTOCOL:
            wrap_method(type(session), name, partial(_call, name))


def _adapt(cls: type) -> None:
    is_the_sdks = cls.__module__.startswith("agents.")
    for name in [name for name in vars(cls) if name[0] != "_"] if is_the_sdks else _PROTOCOL:
        if name != "close":
            wrap_method(cls, name, partial(_call, name))
    if is_the_sdks and issubclass(cls, SQLiteSession):
        cls.__init__ = _opening(cls.__init__)  # type: ignore[method-assign]


def _opening(init: Callable[..., None]) -> Any:
    @wraps(init)
    def wrapper(session: Any, /, *args: Any, **kwargs: Any) -> None:
        with unguarded():  # it only creates the tables that are missing
            init(session, *args, **kwargs)
        setattr(session, _MADE_IN, handler_context("A session") if in_handler() else None)

    return wrapper


async def _call(name: str, method: Any, session: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = partial(method, session, *args, **kwargs)
    if not in_handler() or getattr(session, OPTIONS, {}) is None:
        return await call()
    if (store := _in_memory(session)) is not None:
        # Each replay makes it anew, and so has to fill it again.
        if getattr(store, _MADE_IN, None) is not handler_context("A session"):
            raise ConfigError(
                "This SQLiteSession is in the memory of one process, and a crash would empty it. "
                "Give it a db_path, or keep the conversation in an actor with ListSession."
            )
        with run_in_place(*_thread_functions(store.__class__)):
            return await call()
    if name == "add_items":
        return await _add(session, args[0] if args else kwargs["items"], call, kwargs)
    if name == "pop_item":
        return await _pop(session, call, kwargs)
    if (
        name == "run_compaction"
        and method.__module__ == OpenAIResponsesCompactionSession.__module__
    ):
        return await compaction.in_steps(
            session, call, partial(_step, session), partial(_end, session)
        )
    if name == "run_compaction":
        usage = await _step(session, name, partial(compaction.counting, call))
        return compaction.count(call, usage) if "wrapper" in kwargs else usage
    return await _step(session, name, call)


async def _step(session: Any, name: str, call: Callable[[], Any]) -> Any:
    window = _current_history_window.get()

    async def body() -> dict[str, Any]:
        record = results.dump(await call())
        if window is not None:
            record["window"] = window.limit
        if carried := {field: getattr(owner, field) for owner, field in _carried(session)}:
            record["carried"] = carried
        return record

    given = getattr(session, "__dict__", {}).get("session_id")
    identity = {"session": given if isinstance(given, str) else None}
    options: Any = getattr(session, OPTIONS, {})
    record = await recorded(_STEP + name, identity, body, options)
    if window is not None:
        window.limit = record.get("window")
    for owner, field in _carried(session) if "carried" in record else ():
        setattr(owner, field, record["carried"].get(field, getattr(owner, field)))
    return results.load(record)


def _carried(session: Any) -> Iterator[tuple[Any, str]]:
    for layer in _layers(session):
        for kind, fields in _CARRIED.items():
            if kind in type(layer).__mro__:
                yield from ((layer, field) for field in fields)


# A worker may die between a write and its record. So a step first notes how the session ends, and
# the write is not made if the session has since changed in the way that the write would change it.


async def _add(session: Any, items: list[Any], add: Callable[[], Any], kwargs: Any) -> None:
    size = len(items) + _TAIL

    async def look() -> str:
        return _digest(await _tail(session, size, kwargs))

    async def add_once() -> None:
        tail = await _tail(session, size, kwargs)
        if _digest(tail) == before or not _holds(tail, items):
            await add()
            _refuse_if_in_memory(session, items)
        elif hasattr(session, "_mutation_generation"):
            session._mutation_generation += 1  # or it would not compact after this turn

    if items:
        before = await _step(session, "look", look)
        await _step(session, "add_items", add_once)


async def _pop(session: Any, pop: Callable[[], Any], kwargs: Any) -> Any:
    async def look() -> list[Any]:
        tail = await _tail(session, _TAIL, kwargs)
        return [_digest(tail), _digest(tail[1 - _TAIL : -1]), tail[-1] if tail else None]

    async def pop_once() -> Any:
        tail = await _tail(session, _TAIL, kwargs)
        is_done = _digest(tail) != before and _digest(tail[2 - _TAIL :]) == after
        return last if is_done else await pop()

    before, after, last = await _step(session, "look", look)
    return await _step(session, "pop_item", pop_once)


async def _tail(session: Any, size: int, kwargs: dict[str, Any]) -> list[Any]:
    passed = {"wrapper": kwargs["wrapper"]} if "wrapper" in kwargs else {}
    return list(await session.get_items(limit=size, **passed))


async def _end(session: Any) -> str | None:
    return _digest(tail) if (tail := await _tail(session, _TAIL, {})) else None


def _prints(items: list[Any]) -> list[str | None]:
    return [fingerprint_input_item(item, ignore_ids_for_matching=True) for item in items]


def _digest(items: list[Any]) -> str:
    return sha256(repr(_prints(items)).encode()).hexdigest()


def _holds(tail: list[Any], items: list[Any]) -> bool:
    held, wanted = _prints(tail), _prints(items)
    return any(held[at : at + len(wanted)] == wanted for at in range(len(held)))


def _refuse_if_in_memory(session: Any, items: list[Any]) -> None:
    store = _store(session)
    if hasattr(session, OPTIONS) or type(store).__module__.startswith("agents."):
        return
    if keeps_in_memory(store, items[-1]):
        raise ChangeLost(
            f"The session {type(store).__name__} keeps its items in memory, where a crash would "
            "lose them. Keep them in an actor with ListSession. If the handler makes the session "
            "and its list, pass not_a_step(session). If they are a cache, pass as_step()(session)."
        )


def _layers(session: Any) -> list[Any]:
    """A session that encrypts or compacts has another beneath it."""
    inner = getattr(session, "__dict__", {}).get("underlying_session")
    return [session] if inner is None else [session, *_layers(inner)]


def _store(session: Any) -> Any:
    return _layers(session)[-1]


def _in_memory(session: Any) -> Any:
    store = _store(session)
    return store if str(getattr(store, "db_path", "")) == ":memory:" else None


@cache
def _thread_functions(cls: type) -> tuple[str, ...]:
    """The names of the functions that the SDK's SQLite sessions hand to a thread."""

    def names(code: CodeType) -> Iterator[str]:
        yield code.co_qualname
        for constant in code.co_consts:
            yield from names(constant) if isinstance(constant, CodeType) else ()

    return tuple(
        f"{owner.__module__}.{name}"
        for owner in cls.__mro__
        if owner.__module__.startswith("agents.")
        for member in vars(owner).values()
        if inspect.isfunction(member)
        for name in names(inspect.unwrap(member).__code__)
    )
