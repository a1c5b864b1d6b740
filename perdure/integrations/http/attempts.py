"""The body of a request's step: the client's own `send`, and the whole of its reply."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from time import time
from typing import Any

from perdure.integrations.common.credentials import Secrets, without_likely_keys
from perdure.integrations.common.pricing import Meter
from perdure.integrations.http import replies
from perdure.integrations.http.models import Reading, meter_for
from perdure.integrations.http.replies import FAILED_BODY_BYTES, Reply, RequestFailed, RequestPutOff
from perdure.integrations.http.requests import Outgoing
from perdure_actors.public import LimitExceeded, PerdureError, Retry

_TRANSIENT = frozenset({408, 425, 429})
_LONGEST_WAIT_SECONDS = 24 * 3600


@dataclass
class Sender:
    """Makes the attempts at one request."""

    outgoing: Outgoing
    #: The client's own `send`, with its options, for a reply that has yet to be read.
    send: Callable[[Any], Awaitable[Any]]
    retry: Retry | None
    #: Whether the reply's text goes to the run's events.
    publish: bool
    #: Whether the caller reads the reply piece by piece.
    streamed: bool
    most_bytes: int
    has_sent: bool = False

    async def attempt(self) -> Reply:
        meter = await meter_for(self.outgoing)
        secrets, request = Secrets(self.outgoing.credentials), self.outgoing.copy()
        self.has_sent = True
        try:
            response = await self.send(request)
            secrets.add_request(request)
            secrets.add_response(response)
            async with aclosing(response):
                return await self._read(response, secrets, meter)
        except RequestFailed as error:
            failure: Exception = error
        except Exception as error:
            secrets.add_request(request)
            failure = self._without_secrets(error, secrets)
        raise failure  # here, where the error with the secrets is not its context

    async def _read(self, response: Any, secrets: Secrets, meter: Meter | None) -> Reply:
        reading = Reading(response, meter, secrets if self.publish else None)
        chunks: list[bytes] = []
        broken = None
        try:
            await self._gather(response, reading, chunks)
        except self.outgoing.library.RequestError as error:
            broken = error
        finally:
            reading.close(body := b"".join(chunks))
        if broken is not None or response.is_error or reading.error is not None:
            raise self._failure(response, body, secrets, broken, reading.error)
        reply = replies.stored(self.outgoing, response, body, secrets, failed=False)
        if self.streamed and len(chunks) > 1:
            reply["sizes"] = [len(chunk) for chunk in chunks[:-1]]
        return reply

    async def _gather(self, response: Any, reading: Reading, chunks: list[bytes]) -> None:
        size = 0
        async with aclosing(response.aiter_bytes()) as arriving:
            async for chunk in arriving:
                if (size := size + len(chunk)) > self.most_bytes:
                    raise LimitExceeded(
                        f"The reply to {self.outgoing.line} is over the limit of "
                        f"{self.most_bytes >> 20} MiB, so it cannot be recorded. Make the request "
                        "in a @step of your own, which keeps the data in a file or an object store."
                    )
                chunks.append(chunk)
                reading.feed(chunk)

    def _failure(
        self,
        response: Any,
        body: bytes,
        secrets: Secrets,
        broken: Exception | None = None,
        last_event: bytes | None = None,
    ) -> RequestFailed:
        library, what = self.outgoing.library, f"got {response.status_code}"
        secrets.add_likely_keys(response.request)
        if len(body) > FAILED_BODY_BYTES:
            # Masked first, or the cut could leave the start of a credential.
            body = secrets.masked(body.decode("latin-1")).encode("latin-1")[:FAILED_BODY_BYTES]
            if last_event is not None:  # without it the stream would seem to have ended well
                end = max(body.rfind(b"\n\n"), body.rfind(b"\r\n\r\n"), 0)
                body = body[:end] + b"\n\n" + last_event
        reply = replies.stored(self.outgoing, response, body, secrets, failed=True)
        if broken is not None:
            reply["broken"] = [type(broken).__name__, secrets.masked(str(broken))]
            what += ", and then {}: {}".format(*reply["broken"])
        elif last_event is not None:
            what += ", and then an error in its stream"
        message = f"{self.outgoing.line} {what}"
        seen = library.Response(response.status_code, content=body, request=self.outgoing.public)
        seen.headers = response.headers
        error = broken or library.HTTPStatusError(message, request=seen.request, response=seen)
        wait = _retry_after(response.headers) if self.retry else None
        if self.retry and wait is not None and _is_retried(self.retry, error):
            put_off = RequestPutOff(message, reply, error)
            put_off.seconds = wait
            return put_off
        return RequestFailed(message, reply, error)

    def _without_secrets(self, error: Exception, secrets: Secrets) -> Exception:
        if type(error) is not self.outgoing.library.HTTPStatusError:
            secrets.scrub(error)
            return error
        # An event hook or an auth flow has called `raise_for_status`.
        response, body = error.response, b""  # type: ignore[attr-defined]
        secrets.add_response(response)
        with suppress(self.outgoing.library.ResponseNotRead):
            body = response.content
        failure = self._failure(response, body, secrets)
        failure.reply["raised"] = without_likely_keys(secrets.masked(str(error)))
        return failure


@lru_cache(256)
def for_requests(retry: Retry) -> Retry:
    """The same policy, whose `on` is shown httpx's errors."""
    return replace(retry, on=partial(_is_retried, retry))


def _is_retried(retry: Retry, error: Exception) -> bool:
    if isinstance(error, RequestFailed):
        error = error.original()
    if isinstance(error, PerdureError):
        return False
    if retry.on is not Exception:
        return retry.covers(error)
    status = getattr(getattr(error, "response", None), "status_code", 500)
    return not 400 <= status < 500 or status in _TRANSIENT


def _retry_after(headers: Any) -> float | None:
    text = headers.get("retry-after", "")
    for read in (float, _seconds_until):
        with suppress(ValueError, OverflowError):
            if 0 <= (wait := read(text)) <= _LONGEST_WAIT_SECONDS:
                return float(wait)
    return None


def _seconds_until(date: str) -> float:
    return max(parsedate_to_datetime(date).timestamp() - time(), 0)
