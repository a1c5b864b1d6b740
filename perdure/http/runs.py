"""The endpoints that start runs, read them and steer them."""

import logging
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from pydantic_core import to_json
from sse_starlette import EventSourceResponse
from starlette.responses import Response

from perdure.agents.sse import UNAUTHORIZED
from perdure.http import shapes
from perdure.http.exchange import Exchange, no_content, reply, too_large
from perdure.http.exposure import ExposedCall
from perdure.http.problems import Problem, invalid, not_found
from perdure.http.reach import Readable, while_authorized
from perdure_actors.api.run import Run
from perdure_actors.arguments.signature import Arguments
from perdure_actors.client.listing import Filter, statuses
from perdure_actors.model.definitions import Target
from perdure_actors.model.messages import run_id_for
from perdure_actors.model.options import Options
from perdure_actors.model.status import Phase
from perdure_streams.codec.codec import explain
from perdure_streams.errors import Unreadable
from perdure_streams.protocol.ids import random_id
from perdure_streams.protocol.search import END_OF_TIME
from perdure_streams.protocol.tags import parse_tags
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord

log = logging.getLogger("perdure")

IDEMPOTENCY_KEY_CHARS = 255
_NO_RESULT = object()


async def start_task(exchange: Exchange, name: str) -> Response:
    call = exchange.exposure.calls.get(name)
    if call is None or call.definition.actor is not None:
        raise not_found("task")
    return await _start(exchange, call, None, exchange.query(shapes.WaitQuery).wait, Options())


async def send_message(exchange: Exchange, type: str, key: str, handler: str) -> Response:
    call = exchange.exposure.calls.get(f"{type}.{handler}")
    if call is None or (actor := call.definition.actor) is None or actor.name != type:
        raise not_found("handler")
    query = exchange.query(shapes.MessageQuery)
    with too_large(422):
        address = exchange.app.address(actor.cls, exchange.caller.scoped(key))
    return await _start(exchange, call, address, query.wait, Options(when_busy=query.when_busy))


async def _start(
    exchange: Exchange, call: ExposedCall, address: str | None, wait: float, options: Options
) -> Response:
    caller, client = exchange.caller, exchange.app.client
    key = _idempotency_key(exchange)
    arguments = call.arguments(await exchange.json({}))
    options = call.options | options
    # A message's id starts with its actor's address, which has the caller's prefix already.
    options["id"] = random_id() if key is None else key if address else caller.scoped(key)
    if caller.project is not None or caller.session is not None:
        options.pop("project", None)  # the run has to be the caller's own
    if caller.project is not None:
        options["project"] = caller.project
    if caller.session is not None:
        options["session"] = caller.session
    target = Target(call.definition, address, options, numbered=key is None)
    run_id = run_id_for(target, "")
    if wait:
        return await _call(exchange, call, target, run_id, arguments, wait)
    await client.send(target, *arguments)
    if key is None:
        return reply({"id": run_id, "name": call.definition.name, "phase": Phase.QUEUED}, 202)
    return await _started(exchange, await reading.run_record(client.store, run_id))


async def _call(
    exchange: Exchange,
    call: ExposedCall,
    target: Target,
    run_id: str,
    arguments: Arguments,
    wait: float,
) -> Response:
    """One command both sends and watches, so a run that succeeds in time costs no other."""
    client, refusal, result = exchange.app.client, None, _NO_RESULT
    try:
        async with exchange.waits.at_most(wait):
            result = await client.call(target, *arguments)
    except Exception as error:
        refusal = error
    # An id that was given may be that of a run which the app itself has started.
    if result is not _NO_RESULT and (
        target.numbered or _owned(exchange, await reading.run_record(client.store, run_id))
    ):
        state = shapes.RunState(id=run_id, name=call.definition.name, phase=Phase.DONE)
        return reply(_with_result(state, call, result))
    # A run can fail with any error, so only its record tells a failure from a refusal.
    record = await reading.run_record(client.store, run_id)
    if record is None and refusal is not None:
        raise refusal
    if record is None or not target.numbered:
        # Its message may not have gone yet, or the record may be of a call with other arguments.
        await client.send(target, *arguments)
        record = await reading.run_record(client.store, run_id)
    return await _started(exchange, record)


def _idempotency_key(exchange: Exchange) -> str | None:
    key = exchange.request.headers.get("idempotency-key")
    if key is None:
        return None
    # Clients take "." and ".." out of a path, so no request could name such a run.
    fits = len(key) <= IDEMPOTENCY_KEY_CHARS and key.isascii() and key.isprintable()
    if not (fits and key.strip(".")):
        raise invalid(
            f"Idempotency-Key must be 1 to {IDEMPOTENCY_KEY_CHARS} printable ASCII characters, "
            "and not only dots."
        )
    return key


async def _started(exchange: Exchange, record: RunRecord | None) -> Response:
    if record is not None and record.is_tombstone:
        detail = "The run with this Idempotency-Key has ended, and is no longer kept."
        raise Problem(410, "expired", detail)
    if record is None or not _owned(exchange, record):
        raise not_found("run")
    return reply(await _described(exchange, record), 200 if record.finished else 202)


def _owned(exchange: Exchange, record: RunRecord | None) -> bool:
    return record is not None and not record.is_tombstone and exchange.caller.owns(record)


async def _own_run(exchange: Exchange, id: str) -> RunRecord:
    """By its id, or by the Idempotency-Key that the caller started a task with."""
    for run_id in dict.fromkeys((id, exchange.caller.scoped(id))):
        record = await reading.run_record(exchange.app.client.store, run_id)
        if record is not None and _owned(exchange, record):
            return record
    raise not_found("run")


async def _readable_run(exchange: Exchange, id: str) -> RunRecord:
    record = await _own_run(exchange, id)
    if not await Readable(exchange).has(record):
        raise not_found("run")
    return record


async def _described(exchange: Exchange, record: RunRecord) -> bytes:
    client, call = exchange.app.client, exchange.exposure.calls.get(record.name)
    state = shapes.RunState(id=record.id, name=record.name, phase=Phase(record.phase))
    if record.failure and record.phase == Phase.FAILED:
        # The text of an exception tells of the code, and may hold what it was working on.
        state["error"] = client.store.vault.open(record.failure)["type"]
    if call is None or record.phase != Phase.DONE:
        return to_json(state)
    try:
        result = await client.result(record.id, call.definition.signature.result)
    except Unreadable as error:
        return _without_result(state, error)
    return _with_result(state, call, result)


def _with_result(state: shapes.RunState, call: ExposedCall, result: Any) -> bytes:
    try:
        return b'%s,"result":%s}' % (to_json(state)[:-1], call.result_json(result))
    except Exception as error:  # a serializer may raise anything
        return _without_result(state, error)


def _without_result(state: shapes.RunState, error: Exception) -> bytes:
    """The run has succeeded, so an error status would only make its caller start it again."""
    log.error(
        "The result of the run %r cannot be sent as JSON (%s). Annotate %s with a type that fits "
        "it and has a JSON form.", state["id"], type(error).__name__, state["name"],
    )  # fmt: skip
    return to_json(state | {"error": "UnsendableResult"})


async def get_run(exchange: Exchange, id: str) -> Response:
    wait, record = exchange.query(shapes.WaitQuery).wait, await _readable_run(exchange, id)
    if wait and not record.finished:
        with suppress(Exception):  # the record says how it has ended, if it has
            async with exchange.waits.at_most(wait):
                await Run(record.id, exchange.app.registry).result()
        record = await _own_run(exchange, record.id)
    return reply(await _described(exchange, record))


async def list_runs(exchange: Exchange) -> Response:
    query, caller = exchange.query(shapes.RunsQuery), exchange.caller
    tags = parse_tags(exchange.request.query_params.getlist("tag")) or None
    where = Filter(query.phase, query.name, None, caller.project, caller.session, tags)
    before = min(int(query.cursor or END_OF_TIME), END_OF_TIME)
    page, last = shapes.RunPage(runs=[], next=None), 0
    readable = Readable(exchange)
    async with aclosing(statuses(exchange.app.client.store, where, before)) as found:
        async for place, run in found:
            if not await readable.has(run):
                continue
            if len(page["runs"]) == query.limit:
                page["next"] = str(last)
                break
            last = place
            page["runs"].append(shapes.fields_of(run, shapes.ListedRun))
    return reply(page)


async def signal_run(exchange: Exchange, id: str, name: str) -> Response:
    codec = exchange.exposure.signals.get(name)
    if codec is None:
        raise not_found("signal")
    given = await exchange.json(None)
    try:
        value = codec.coerce(given, from_json=True)
    except Exception as error:  # a validator may raise anything
        raise invalid(f"The body does not fit the signal {name} ({explain(error)}).") from None
    record = await _own_run(exchange, id)
    await exchange.app.client.signal(record.id, name, codec.dump(value, f"the signal {name}"))
    return no_content()


async def cancel_run(exchange: Exchange, id: str) -> Response:
    record = await _readable_run(exchange, id)
    if record.name not in exchange.exposure.calls:
        raise Problem(403, "forbidden", f"{record.name} is not exposed, so it cannot be cancelled.")
    await Run(record.id, exchange.app.registry).cancel()
    return no_content()


async def run_events(exchange: Exchange, id: str) -> Response:
    record = await _readable_run(exchange, id)
    return await _events(exchange, Run(record.id, exchange.app.registry))


async def actor_events(exchange: Exchange, type: str, key: str) -> Response:
    actor = exchange.exposure.actors.get(type)
    if actor is None:
        raise not_found("type of actor")
    with too_large(422):
        return await _events(exchange, actor.cls, exchange.caller.scoped(key))


async def _events(exchange: Exchange, *subject: object) -> Response:
    query = exchange.query(shapes.EventsQuery)
    response: Response = await exchange.app.event_stream(
        exchange.request,
        *subject,
        results=exchange.exposure.results,
        descendants=query.descendants,
        protocol=query.protocol,
        include=exchange.caller.owns,
    )
    if response.status_code == 404:
        raise not_found("run")
    if response.status_code >= 400:
        raise invalid(bytes(response.body).decode())
    if isinstance(response, EventSourceResponse):
        ask, last = partial(exchange.authorize, exchange.request), UNAUTHORIZED[query.protocol]
        response.body_iterator = while_authorized(
            response.body_iterator, exchange.caller, ask, last
        )
    return response
