"""A response as it is stored, and the response that the handler gets from that."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from perdure.integrations.common.credentials import (
    MASK,
    Secrets,
    is_certain,
    joined,
    masked_url,
    without_likely_keys,
)
from perdure.integrations.http.logins import cookies_set
from perdure.integrations.http.requests import Outgoing
from perdure_actors.public import RetryAfter

#: Plain data: "status", "headers" and "body", and whichever of the other parts the response has.
Reply = dict[str, Any]

#: A stored exception has room for little more.
FAILED_BODY_BYTES = 160 * 1024
_EXTENSIONS = {"http_version": b"HTTP/1.1", "reason_phrase": b"OK"}
_ADDRESSES = (b"location", b"content-location", b"link", b"refresh")


class RequestFailed(Exception):
    """What a step fails with when it has a response, so that a resume sends the request again.

    The handler does not see it. It gets the response, as it would from a plain client.
    """

    def __init__(self, message: str, reply: Reply, error: Exception) -> None:
        Exception.__init__(self, message)
        self.reply = reply
        #: Gives httpx's own error, for `Retry(on=)`. It is a function so that it is not stored.
        self.original: Callable[[], Exception] = lambda: error


class RequestPutOff(RequestFailed, RetryAfter):
    """The same, when the server has said how long to wait before another attempt."""


def stored(sent: Outgoing, response: Any, body: bytes, secrets: Secrets, failed: bool) -> Reply:
    reply = _head(response, secrets, failed)
    reply["body"] = secrets.split(body, failed)
    if body:
        reply["headers"] = _for_decoded(reply["headers"], response, len(body))
    with suppress(RuntimeError):  # a stream that broke may have none
        reply["elapsed"] = response.elapsed.total_seconds()
    hops = [_head(hop, secrets, True) for hop in response.history]
    for hop, each in zip((*hops, reply), (*response.history, response), strict=True):
        target = each.request.method, masked_url(str(each.request.url))
        if target != (sent.request.method, masked_url(str(sent.request.url))):
            hop["target"] = [target[0], secrets.masked(target[1])]
    extras = {"history": hops, "cookies": cookies_set(sent, response)}
    return reply | {name: value for name, value in extras.items() if value}


def _head(response: Any, secrets: Secrets, failed: bool) -> Reply:
    headers = []
    for name, value in response.headers.raw:
        if name.lower() in (b"set-cookie", b"set-cookie2"):
            continue
        is_address = name.lower() in _ADDRESSES
        if is_certain(name.decode("latin-1")):
            value = MASK.encode()
        elif failed and is_address:
            value = masked_url(value.decode("latin-1")).encode("latin-1")
        headers.append([name, *secrets.split(value, failed or is_address)])
    head = {"status": response.status_code, "headers": headers}
    for name, usual in _EXTENSIONS.items():
        if (value := response.extensions.get(name, b"")) != usual:
            head[name] = joined(secrets.split(value, True), {})
    return head


def _for_decoded(headers: list[Any], response: Any, size: int) -> list[Any]:
    """The body is stored as httpx has decompressed it, so it must not be decompressed again."""
    encoding = response.headers.get("content-encoding", "").lower()
    if encoding in ("gzip", "deflate") or (encoding and response.num_bytes_downloaded != size):
        return [header for header in headers if header[0].lower() != b"content-encoding"]
    return headers


def rebuilt(sent: Outgoing, client: Any, reply: Reply, failure: RequestFailed | None) -> Any:
    """A response that has yet to be read."""
    # An error's text quotes a failed reply, or a redirect, so there the credentials stay masked.
    is_good = failure is None and reply["status"] < 300
    credentials = sent.credentials if is_good else {}
    body = joined(reply["body"], credentials)
    response = _response(sent, reply, credentials, body)
    response.default_encoding = getattr(client, "_default_encoding", "utf-8")
    response.elapsed = timedelta(seconds=reply.get("elapsed", 0))
    for hop in reply.get("history", ()):
        response.history.append(earlier := _response(sent, hop, {}, b""))
        earlier.read()
    if response.has_redirect_location:
        with suppress(AttributeError, sent.library.HTTPError):
            unmasked = _response(sent, reply, sent.credentials, b"")
            response.next_request = client._build_redirect_request(sent.request, unmasked)
    if failure is not None:
        _blame_on(failure, response)
    return response


def _response(sent: Outgoing, reply: Reply, credentials: dict[str, str], body: bytes) -> Any:
    library, request = sent.library, sent.public
    if "target" in reply:
        request = library.Request(*reply["target"], headers=request.headers)
    headers = [(name, joined(parts, credentials)) for name, *parts in reply["headers"]]
    if body:
        length = str(len(body)).encode()
        headers = [(n, length if n.lower() == b"content-length" else v) for n, v in headers]
    extensions = {name: reply.get(name, usual) for name, usual in _EXTENSIONS.items()}
    stream = _stream_class(library)(body)
    stream.sizes = reply.get("sizes", ())
    if "broken" in reply:
        kind, message = reply["broken"]
        stream.error = getattr(library, kind, library.ReadError)(message)
    return library.Response(
        reply["status"],
        headers=headers,
        stream=stream if body or stream.error else library.ByteStream(b""),
        request=request,
        extensions={name: value for name, value in extensions.items() if value},
    )


@cache
def _stream_class(library: Any) -> Any:
    class Recorded(library.AsyncByteStream):  # type: ignore[misc]
        """Gives a body in the pieces that it came in, and then what it broke off with."""

        sizes: list[int]
        error: Exception | None = None

        def __init__(self, body: bytes) -> None:
            self._body = body

        async def __aiter__(self) -> AsyncIterator[bytes]:
            for start, end in pairwise([0, *accumulate(self.sizes), len(self._body)]):
                if piece := self._body[start:end]:
                    yield piece
            if self.error is not None:
                raise self.error

    return Recorded


def _blame_on(failure: RequestFailed, response: Any) -> None:
    """Have the errors that come of this response lead to its step, which a resume then repeats."""
    response.request.perdure_failure = lambda: failure
    if (broken := getattr(response.stream, "error", None)) is not None:
        broken.__context__, broken.__suppress_context__ = failure, True
    check = response.raise_for_status

    def raise_for_status() -> Any:
        try:
            return check()
        except Exception as error:
            error.args = (without_likely_keys(str(error)),)
            blame(error)
            raise

    response.raise_for_status = raise_for_status


def blame(error: BaseException) -> None:
    """If a client raised this for a failed reply, put that reply's step behind it."""
    with suppress(Exception):  # most errors have no request, and httpx's then raise
        failure = error.request.perdure_failure()  # type: ignore[attr-defined]
        if error.__context__ is None:
            error.__context__, error.__suppress_context__ = failure, True
