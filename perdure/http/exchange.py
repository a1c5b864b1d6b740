"""One request as an endpoint sees it: its caller, its checked input, and ways to reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive

from perdure.approvals.client import Approvals
from perdure.http.caller import Caller
from perdure.http.exposure import Exposure
from perdure.http.problems import HEADERS, Problem, invalid
from perdure.ops.strict_json import load_json
from perdure_actors.api.actor import Actor
from perdure_actors.client.client import Client
from perdure_actors.model.definitions import Registry
from perdure_streams.codec.codec import explain
from perdure_streams.errors import LimitExceeded
from perdure_streams.protocol.limits import MIB
from perdure_streams.redact.sanitizer import Sanitizer

M = TypeVar("M", bound=BaseModel)

JSON = "application/json"


class Host(Protocol):
    """What the API needs of its app."""

    name: str
    registry: Registry
    sanitizer: Sanitizer

    @property
    def client(self) -> Client: ...
    @property
    def approvals(self) -> Approvals: ...
    @property
    def event_stream(self) -> Any: ...
    def address(self, cls: type[Actor], key: str) -> str: ...
    async def __aenter__(self) -> object: ...
    async def __aexit__(self, *exc_info: object) -> None: ...


class Waits:
    """The requests that are waiting for a run to end."""

    def __init__(self) -> None:
        self._timeouts: set[asyncio.Timeout] = set()
        self._ended = False

    @asynccontextmanager
    async def at_most(self, seconds: float) -> AsyncIterator[None]:
        """When the time is up, the block is left with no error."""
        try:
            async with asyncio.timeout(0 if self._ended else seconds) as timeout:
                self._timeouts.add(timeout)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            self._timeouts.discard(timeout)

    def end(self) -> None:
        self._ended = True
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)


@dataclass(slots=True)
class Exchange:
    """A request that has been authorised, and matched to a route."""

    app: Host
    exposure: Exposure
    waits: Waits
    request: Request
    caller: Caller
    #: Asks who a request's caller is now. It raises if there is none.
    authorize: Callable[[Request], Awaitable[Caller]]

    def query(self, model: type[M]) -> M:
        given = parse_qsl(self.request.scope["query_string"].decode("latin-1"), True)
        return _validated(model, dict(given), "query")

    async def body(self, model: type[M]) -> M:
        return _validated(model, await self.json({}), "body")

    async def json(self, empty: Any) -> Any:
        """The body's value, or `empty` if there is no body."""
        if not (body := await self.request.body()):
            return empty
        if not is_json(self.request):
            raise Problem(415, "not_json", f"Send the body as JSON, with Content-Type: {JSON}.")
        try:
            value = load_json(body)
        except (ValueError, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise Problem(400, "malformed", f"The body is not valid JSON: {reason}.") from None
        if len(body) > MIB:  # a smaller one cannot grow past the limit of a payload
            with too_large(413):
                self.app.client.store.vault.check_size(value, "The body")
        return value


def _validated(model: type[M], given: Any, what: str) -> M:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise invalid(f"The {what} does not fit the schema ({explain(error)}).") from None


@contextmanager
def too_large(status: int) -> Iterator[None]:
    """For a block in which a limit is the request's fault, so that trying later would not help."""
    try:
        yield
    except LimitExceeded as error:
        raise Problem(status, "too_large", str(error)) from None


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def is_json(request: Request) -> bool:
    kind = media_type(request)
    return kind == JSON or (kind.startswith("application/") and kind.endswith("+json"))


def limited(receive: Receive, declared: str, limit: int) -> Receive:
    """Refuses a body by its declared length before any of it is read, or else as it arrives."""
    fits = not declared.isdecimal() or (len(declared) < 20 and int(declared) <= limit)
    left = limit if fits else -1

    async def receive_within_limit() -> Message:
        nonlocal left
        if left >= 0:
            message = await receive()
            left -= len(message.get("body", b""))
            if left >= 0:
                return message
        detail = f"The body is over the limit of {limit:,} bytes. Send where the data is instead."
        # The connection stays open: a client that is still sending would see only a reset.
        raise Problem(413, "too_large", detail)

    return receive_within_limit


def reply(body: object, status: int = 200) -> Response:
    """`body` is a value, or JSON already."""
    if not isinstance(body, bytes):
        body = to_json(body, bytes_mode="base64", inf_nan_mode="null", fallback=str)
    return Response(body, status, HEADERS, JSON)


def no_content() -> Response:
    return Response(None, 204, HEADERS)
