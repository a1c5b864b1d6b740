"""Errors as problem details (RFC 9457), which tell nothing of the code or of other callers."""

import json
import logging
from collections.abc import Mapping
from http.client import responses

from starlette.exceptions import HTTPException
from starlette.responses import Response

from perdure.approvals.types import ApprovalNotFound, ScopeRefused
from perdure_actors.errors import Busy, Conflict, ProjectErasing, RunFinished, RunNotFound
from perdure_actors.worker.failure_log import masked
from perdure_streams.errors import InvalidArguments, LimitExceeded, Unavailable, Unstorable
from perdure_streams.redact.sanitizer import Sanitizer

log = logging.getLogger("perdure")

MEDIA_TYPE = "application/problem+json"
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
DETAIL_CHARS = 1000
RETRY_SECONDS = 1


class Problem(Exception):
    """A refusal. `code` is for programs, and `detail` for people."""

    def __init__(
        self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail, self.headers = status, code, detail, headers or {}

    def response(self) -> Response:
        body = {
            "type": "about:blank",
            "title": responses.get(self.status, "Error"),
            "status": self.status,
            "code": self.code,
            "detail": self.detail[:DETAIL_CHARS],
        }
        return Response(json.dumps(body), self.status, {**HEADERS, **self.headers}, MEDIA_TYPE)


def not_found(what: str) -> Problem:
    """The one answer for what does not exist, what is not exposed, and what is another's."""
    return Problem(404, "not_found", f"There is no such {what}.")


def invalid(detail: str) -> Problem:
    return Problem(422, "invalid", detail)


def problem_of(error: Exception, sanitizer: Sanitizer) -> Problem:
    """An error's own text is passed on only where it is made of the request and the schema."""
    later = {"Retry-After": str(RETRY_SECONDS)}
    match error:
        case Problem():
            return error
        case HTTPException():  # from `authorize`
            return Problem(error.status_code, "refused", str(error.detail), error.headers)
        case InvalidArguments() | Unstorable() | ScopeRefused():
            return invalid(str(error))
        case RunNotFound():
            return not_found("run")
        case ApprovalNotFound():
            return not_found("pending approval")
        case Conflict():
            detail = "This Idempotency-Key has been used for another call. Use a new one."
            return Problem(409, "conflict", detail)
        case Busy():
            return Problem(409, "busy", "The actor is at work. Send the message again later.")
        case RunFinished():
            return Problem(409, "finished", "The run has ended, so it takes no more signals.")
        case ProjectErasing():
            return Problem(409, "erasing", "The project is being erased, and takes no new work.")
        case LimitExceeded():
            log.warning("The HTTP API refused a request: %r", sanitizer.text(str(error)))
            return Problem(429, "limit", "The app is at one of its limits. Try later.", later)
        case Unavailable():
            log.warning("The HTTP API could not answer a request: %r", sanitizer.text(str(error)))
            detail = "The app's storage cannot be reached. Retry with the same Idempotency-Key."
            return Problem(503, "unavailable", detail, later)
    return internal(error, sanitizer)


def internal(error: Exception, sanitizer: Sanitizer) -> Problem:
    log.error("The HTTP API failed to answer a request.", exc_info=masked(error, sanitizer))
    return Problem(500, "internal", "The request failed. The server's log has the reason.")
