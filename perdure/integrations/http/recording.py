"""`record_http`, and what a handler does with each request inside it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

from perdure.integrations.common.calls import StepOptions, checked, recorded
from perdure.integrations.common.credentials import MASK
from perdure.integrations.common.mocking import Described
from perdure.integrations.common.results import HTTP
from perdure.integrations.common.unadapted import http_recording
from perdure.integrations.http import clients, replies
from perdure.integrations.http.attempts import Sender, for_requests
from perdure.integrations.http.replies import RequestFailed
from perdure.integrations.http.requests import Outgoing
from perdure.integrations.http.transcripts import given_reply, request_of
from perdure_actors.lowlevel import (
    exception_chain,
    handler_context,
    in_handler,
    noting_refusals,
    run_in_place,
)
from perdure_actors.public import ConfigError, NotDurable, OutcomeUnknown, PerdureError, Retry
from perdure_supervisor import Limit

STEP = "http"
#: Clients ask these in a thread at their first request, for a header. They may start `uname`.
_PLATFORM = [f"{name}._base_client.get_platform" for name in ("openai", "anthropic", "groq")]
#: These only turn a reply into a framework's own types.
_PARSERS = [
    "langchain_core.language_models.chat_models.generate_from_stream",
    "langchain_openai.chat_models.base.BaseChatOpenAI._create_chat_result",
    "langchain_openai.chat_models.base.ChatOpenAI._create_chat_result",
    "langchain_openai.chat_models.azure.AzureChatOpenAI._create_chat_result",
    "langchain_openai.chat_models.base._oai_structured_outputs_parser",
    *(
        f"langchain_core.output_parsers.{parser}.parse_result"
        for parser in (
            "base.BaseOutputParser",
            "json.JsonOutputParser",
            "pydantic.PydanticOutputParser",
            "openai_tools.JsonOutputToolsParser",
            "openai_tools.JsonOutputKeyToolsParser",
            "openai_tools.PydanticToolsParser",
        )
    ),
]


@contextmanager
def record_http(
    *,
    retry: Retry | None = None,
    timeout: float | timedelta | None = None,
    at_most_once: bool = False,
    limit: Limit | None = None,
    identity: Callable[[Any], object] | None = None,
    stream: bool = False,
    transcript: bool = True,
) -> Iterator[None]:
    """In this block of a handler, each request of an async httpx or httpx2 client is a step.

    The first four options are those of `@step`. `identity` is a function of the request, which
    tells it from others in place of its address and body. With `stream`, the text of replies goes
    to the run's events as it arrives. Without `transcript`, no request's body or query is stored.
    Outside a handler this does nothing.

    A body is stored decompressed, and the responses in `history` have no bodies. Requests that are
    alike are matched in the order in which they were made.
    """
    options = StepOptions(retry=retry, timeout=timeout, at_most_once=at_most_once, limit=limit)
    options["transcript"] = transcript
    checked(options, "record_http")
    if identity is not None and not callable(identity):
        raise ConfigError(f"record_http has identity={identity!r}. Give a function of a request.")
    if not in_handler():
        yield
        return
    clients.install()
    options["retry"] = retry and for_requests(retry)
    recording = Recording(options, retry, identity, stream)
    token = http_recording.set(recording)
    try:
        with (
            run_in_place(*_PLATFORM, guarded=False),
            run_in_place(*_PARSERS),
            noting_refusals() as recording.blocked,
        ):
            yield
        recording.check_guards()
    except Exception as error:
        for each in list(exception_chain(error)):
            replies.blame(each)
        # Some clients turn any error into a connection error of their own.
        cause = error.__cause__
        if cause in (*recording.refusals.values(), *recording.blocked) and hasattr(
            error, "request"
        ):
            raise cause from cause.__cause__
        raise
    finally:
        http_recording.reset(token)


@dataclass
class Recording:
    """One `record_http` block."""

    options: StepOptions
    retry: Retry | None
    identity: Callable[[Any], object] | None
    publish: bool
    #: perdure's own errors, by the identity of the request that got each.
    refusals: dict[tuple[str, ...], BaseException] = field(default_factory=dict)
    #: What the guards have refused in the block.
    blocked: list[NotDurable] = field(default_factory=list)
    #: Under `at_most_once`, the errors of requests that may have reached their server.
    _unanswered: dict[tuple[str, ...], Exception] = field(default_factory=dict)
    #: The credentials in the queries so far, by origin and name.
    _keys: dict[tuple[str, str], str] = field(default_factory=dict)

    def check_guards(self) -> None:
        """Frameworks tell the model of a tool's error and go on, to an answer without the tool."""
        if self.blocked:
            raise self.blocked[0]

    async def send(
        self,
        library: Any,
        client: Any,
        request: Any,
        send: Callable[[Any], Awaitable[Any]],
        stream: bool,
        has_auth: bool,
    ) -> Any:
        self.check_guards()
        context = handler_context("record_http")
        vault, logins = context.vault, clients.state_of(client).logins
        await request.aread()
        outgoing = self._unmasked(Outgoing(library, request))
        send = partial(logins.send, context.info.id, client, outgoing, has_auth, send)
        sender = Sender(outgoing, send, self.retry, self.publish, stream, vault.payload_limit)
        failure = None
        try:
            reply = await self._call(outgoing.identity(vault, self.identity), sender)
        except RequestFailed as error:
            reply, failure = error.reply, error
            if reply is None:  # its headers alone were too large for a stored error
                raise library.ReadError(str(error), request=outgoing.public) from error
        except library.RequestError as error:
            error.request = outgoing.public
            raise
        logins.note(context.info.id, outgoing, reply, replayed=not sender.has_sent)
        response = replies.rebuilt(outgoing, client, reply, failure)
        if not stream or "raised" in reply:
            await response.aread()
        if "raised" in reply:
            raised = library.HTTPStatusError(
                reply["raised"], request=response.request, response=response
            )
            replies.blame(raised)
            raise raised
        return response

    async def _call(self, identity: dict[str, str], sender: Sender) -> Any:
        key, library = tuple(identity.values()), sender.outgoing.library
        is_retry = sender.outgoing.request.headers.get("x-stainless-retry-count", "0") != "0"
        # A client's own retries must not get past a refusal, or repeat an at-most-once request.
        if (refusal := self.refusals.get(key)) is not None:
            if isinstance(refusal, OutcomeUnknown) or is_retry:
                raise refusal
            del self.refusals[key]
        if is_retry and key in self._unanswered:
            raise self._unanswered[key]
        asked = partial(request_of, sender.outgoing, handler_context("record_http").vault)
        body = Described(sender.attempt, HTTP, asked, given_reply)
        try:
            return await recorded(STEP, identity, body, self.options)
        except PerdureError as error:
            self.refusals[key] = error
            raise
        except (library.ConnectError, library.ConnectTimeout, library.PoolTimeout):
            raise  # nothing was sent
        except library.RequestError as error:
            if self.options["at_most_once"]:
                self._unanswered[key] = error
            raise

    def _unmasked(self, outgoing: Outgoing) -> Outgoing:
        """A request to `response.url`, or to a redirect's address, gets its key back."""
        request, url = outgoing.request, outgoing.request.url
        for place, value in outgoing.credentials.items():
            if place.endswith(" quoted"):
                continue
            if value != MASK:
                self._keys[outgoing.origin, place] = value
            elif place.startswith("query") and (outgoing.origin, place) in self._keys:
                name = place.partition(" ")[2]
                url = url.copy_set_param(name, self._keys[outgoing.origin, place])
            else:
                raise NotDurable(
                    f"The {place} of {outgoing.line} comes from an earlier reply, in which it was "
                    "masked because credentials are not stored. Get it in the client's auth flow, "
                    "or make both requests in one @step."
                )
        if url is request.url:
            return outgoing
        request = outgoing.copy()
        request.url = url
        return Outgoing(outgoing.library, request)
