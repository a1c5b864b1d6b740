"""What an approver needs beyond the inbox: what a mask hides, and how a request has ended."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from perdure.app import App
from perdure.approvals.types import ApprovalNotFound
from perdure.ops.inspect import decisions
from perdure.ops.inspect.timeline import Timeline, timeline
from perdure.ops.inspect.views import jsonable
from perdure_actors.errors import RunNotFound
from perdure_streams.errors import HistoryTrimmed


def proof_of_revealing(app: App, request_id: str) -> str:
    """It is handed out only together with the request's exact arguments."""
    return app.client.store.vault.digest(["revealed", request_id]).hex()


@dataclass
class Revealed:
    """A request's exact arguments, or why they cannot be had."""

    args: Any = None
    proof: str = ""
    problem: str = ""

    @classmethod
    async def of(cls, app: App, request_id: str) -> "Revealed":
        try:
            exact = await app.approvals.reveal(request_id)
        except HistoryTrimmed as error:
            return cls(problem=str(error))
        except ApprovalNotFound:
            return cls(problem="This request is no longer pending.")
        return cls(jsonable(exact, secrets=True), proof_of_revealing(app, request_id))


async def outcome(app: App, request_id: str, run_id: str) -> str | None:
    """How a request that is not pending has ended, if that can be found."""
    if decision := await app.approvals.undelivered(request_id):
        return decisions.in_words(request_id, decision, app.sanitizer)
    with suppress(RunNotFound):
        for span in (await timeline(app.client.store, run_id)).spans if run_id else ():
            if span.request == request_id and span.state != "open":
                return span.detail or "withdrawn by its run"
    return None


async def show_undelivered(app: App, line: Timeline) -> None:
    """End the waits whose requests have been decided, though no worker has told the run yet."""
    for span in line.spans:
        id = span.request if span.state == "open" else None
        if id and (decision := await app.approvals.undelivered(id)):
            span.end, span.state = line.end, decisions.state_of(decision)
            span.detail = decisions.in_words(id, decision, app.sanitizer)
