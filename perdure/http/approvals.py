"""The endpoints that list requests for approval and answer them."""

from starlette.responses import Response

from perdure.approvals.types import ApprovalRequest
from perdure.http import shapes
from perdure.http.exchange import Exchange, no_content, reply
from perdure.http.problems import Problem, not_found
from perdure.http.reach import Readable


async def list_approvals(exchange: Exchange) -> Response:
    limit, caller = exchange.query(shapes.ApprovalsQuery).limit, exchange.caller
    # For a session of no project, the filter also matches the projects' sessions of that name.
    exact = caller.may_approve and (caller.project is not None or caller.session is None)
    found = await exchange.app.approvals.pending(
        caller.project, caller.session, limit if exact else None
    )
    own, readable = list[ApprovalRequest](), Readable(exchange)
    for request in filter(caller.owns, found):
        if len(own) < limit and (caller.may_approve or await readable.has_id(request.run_id)):
            own.append(request)
    return reply({"approvals": [shapes.fields_of(each, shapes.PendingApproval) for each in own]})


async def grant(exchange: Exchange, id: str) -> Response:
    body, caller = await exchange.body(shapes.GrantBody), exchange.caller
    if body.scope == "project" and caller.session is not None:
        detail = "A grant for the project would reach other sessions. Use a narrower scope."
        raise Problem(403, "forbidden", detail)
    await _check_may_decide(exchange, id)
    given = await exchange.app.approvals.grant(id, body.scope, body.expires_in, caller.name)
    return reply(shapes.fields_of(given, shapes.Granted))


async def deny(exchange: Exchange, id: str) -> Response:
    body = await exchange.body(shapes.DenyBody)
    await _check_may_decide(exchange, id)
    await exchange.app.approvals.deny(id, body.reason, exchange.caller.name)
    return no_content()


async def _check_may_decide(exchange: Exchange, id: str) -> None:
    if not exchange.caller.may_approve:
        raise Problem(403, "forbidden", "This caller may not answer approvals.")
    if not await exchange.app.approvals._decidable(id, exchange.caller.owns):
        raise not_found("pending approval")
