"""The pages for looking back: a run's transcript, one step, and a fork beside its original."""

from contextlib import suppress
from itertools import zip_longest

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from perdure.ops.console.inputs import store_of, whole_number
from perdure.ops.console.rendering import page
from perdure.ops.inspect.timeline import existing_run
from perdure.ops.inspect.transcript import WHOLE_MESSAGES, conversation, whole_exchange
from perdure.ops.inspect.views import sanitized
from perdure_actors.client.queries import status_of
from perdure_actors.client.records import step_records
from perdure_actors.errors import RunNotFound
from perdure_actors.model.status import Status, StepRecord
from perdure_streams.store.store import Store

STEPS = 40


async def _read(store: Store, run_id: str) -> tuple[Status, list[StepRecord]]:
    status = status_of(await existing_run(store, run_id), store.vault)
    return sanitized(status, store.vault.sanitizer), await step_records(store, run_id, typed=False)


async def transcript(request: Request) -> Response:
    store, query = store_of(request), request.query_params
    run, steps = await _read(store, query.get("id", ""))
    first = min(whole_number(query, "skip") or 0, max(len(steps) - 1, 0))
    exchanges = conversation(steps, first, STEPS, store.vault.sanitizer)
    values = {"first": first, "total": len(steps), "size": STEPS}
    return page(request, "transcript", run=run, exchanges=exchanges, **values)


async def step(request: Request) -> Response:
    store, query = store_of(request), request.query_params
    run, steps = await _read(store, query.get("id", ""))
    seqs, at = [each.seq for each in steps], whole_number(query, "at")
    if at is None or at not in seqs:
        raise HTTPException(
            404, f"The run {run.id} has no such step. A resume may have dropped it."
        )
    index, start = seqs.index(at), whole_number(query, "skip")
    exchange = whole_exchange(steps[index], index + 1, store.vault.sanitizer, start)
    values = {"seqs": seqs, "size": WHOLE_MESSAGES, "skip": index - index % STEPS}
    return page(request, "step", run=run, exchange=exchange, **values)


async def compare(request: Request) -> Response:
    store, query = store_of(request), request.query_params
    fork, own = await _read(store, query.get("id", ""))
    if fork.forked_from is None:
        raise HTTPException(400, f"The run {fork.id} is not a fork, so it has no original.")
    original, theirs = None, list[StepRecord]()
    with suppress(RunNotFound):  # a fork outlives its original
        original, theirs = await _read(store, fork.forked_from)
    skip, sanitizer = whole_number(query, "skip") or 0, store.vault.sanitizer
    # The steps from before the branch point keep their numbers in the fork.
    shared = [sum(each.seq < (fork.forked_at or 0) for each in steps) for steps in (theirs, own)]
    left = conversation(theirs, shared[0] + skip, STEPS, sanitizer)
    right = conversation(own, shared[1] + skip, STEPS, sanitizer)
    has_more = max(len(theirs) - shared[0], len(own) - shared[1]) > skip + STEPS
    values = {"shared": shared[1], "skip": skip, "size": STEPS, "has_more": has_more}
    rows = list(zip_longest(left, right))
    return page(request, "compare", run=fork, original=original, rows=rows, **values)
