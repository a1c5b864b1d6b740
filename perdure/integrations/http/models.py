"""What a request to a model means to the run: its usage, its text, and an error in mid-stream."""

import codecs
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

from perdure.integrations.common.credentials import Secrets
from perdure.integrations.common.pricing import Meter, StreamUsage
from perdure.integrations.http.requests import Outgoing
from perdure_actors.lowlevel import Reader
from perdure_actors.public import ConfigError, current_step

log = logging.getLogger("perdure")

#: The ends of the paths at which models are paid for.
_PAID = re.compile(
    r"(?i)(?:/(?:completions|responses|messages|embeddings|chat|converse|invoke)"
    r"|:(?:stream)?(?:generateContent|rawPredict))/?\Z"
).search
_FREE = re.compile(r"(?i)(?:count_?tokens|input_tokens|moderations)/?\Z").search
_MODEL_IN_PATH = re.compile(r"/models/([^/:]+):\w+\Z|/model/(.+)/(?:converse|invoke)\Z").search
_MODEL_IN_FORM = re.compile(rb'name="model"\r\n\r\n([\w./:-]+)\r\n').search
#: These end a chat's stream with its usage without being asked.
_ALWAYS_COUNT = ("api.mistral.ai", "api.groq.com", "api.deepseek.com", "openrouter.ai")
_ASK_FOR_USAGE = 'Pass stream_options={"include_usage": True}.'
_LINE_END = re.compile(r"\r\n|\n|\r(?!\Z)")


async def meter_for(outgoing: Outgoing) -> Meter | None:
    """None unless the request is to a model. Refuses one whose cost could not be counted."""
    request, fields = outgoing.request, outgoing.fields
    path = request.url.path
    if request.method != "POST" or _FREE(path) or (model := _model(outgoing)) is None:
        return None
    meter = Meter(model, url=outgoing.origin + path)
    if not _PAID(path):
        return meter if _has_prices() else None
    if not _has_prices():
        raise ConfigError(
            f"The model {model} was not called: counting its usage needs the package "
            "genai-prices. Install perdure's extra `http`."
        )
    await meter.require_price()
    if path.endswith("/completions") and fields.get("stream"):
        is_counted = _at(fields, "stream_options", "include_usage")
        if not is_counted and request.url.host not in _ALWAYS_COUNT:
            if await _has_budget():
                raise ConfigError(
                    f"The model {model} was not called: its stream would have no usage, so the "
                    f"run's budget could not be kept. {_ASK_FOR_USAGE}"
                )
            _warn_of_no_usage(model)
    return meter


def _model(outgoing: Outgoing) -> str | None:
    if isinstance(model := outgoing.fields.get("model"), str) and model:
        return model
    if in_path := _MODEL_IN_PATH(outgoing.request.url.path):
        return in_path[1] or in_path[2]
    in_form = None if outgoing.fields else _MODEL_IN_FORM(outgoing.request.content)
    return in_form[1].decode() if in_form else None


@cache
def _has_prices() -> bool:
    return find_spec("genai_prices") is not None


async def _has_budget() -> bool:
    run = current_step().run
    if run is None or run.options.get("budgets") or run.project is None:
        return bool(run and run.options.get("budgets"))
    settings = await Reader.of().project_settings(run.project)
    return settings.tokens is not None or settings.cost is not None


@lru_cache(256)
def _warn_of_no_usage(model: str) -> None:
    log.warning("The tokens of streams from %s may not be counted. %s", model, _ASK_FOR_USAGE)


class Reading:
    """Follows the body of one reply as it arrives."""

    def __init__(self, response: Any, meter: Meter | None, publish: Secrets | None) -> None:
        """With `publish`, text goes to the run's events, less those secrets."""
        kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
        self._is_events, self._is_text = kind == "text/event-stream", kind == "text/plain"
        self._is_lines = kind.endswith(("ndjson", "jsonl", "jsonlines"))
        self._meter, self._publish = meter, publish if response.is_success else None
        encoding = response.encoding if self._is_text else "utf-8-sig"
        self._decode = codecs.getincrementaldecoder(encoding or "utf-8")("replace").decode
        self._usage = StreamUsage()
        self._line: list[str] = []
        self._event: list[str] = []
        self._held = ""
        #: The event with which the server gave up a stream that it had begun.
        self.error: bytes | None = None

    def feed(self, chunk: bytes) -> None:
        if self._is_events or self._is_lines:
            self._line.append(self._decode(chunk))
            if b"\n" in chunk or b"\r" in chunk:
                *lines, rest = _LINE_END.split("".join(self._line))
                self._line = [rest]
                for line in lines:
                    self._take_line(line)
        elif self._is_text:
            self._say(self._decode(chunk))

    def close(self, body: bytes) -> None:
        """Call this however the reply ends: what has come so far has been paid for."""
        if self._is_events or self._is_lines:
            self._take_line("".join(self._line).rstrip("\r"))
            self._take_line("")
        elif self._meter or self._publish:
            whole = _parsed(body)
            for part in whole if isinstance(whole, list) else [whole]:
                self._usage.add(part)
                self._say("".join(_whole_text(part)) if self._meter else "")
        self._say("", last=True)
        if self._meter is not None:
            self._meter.charge_reply(self._usage.reply)

    def _take_line(self, line: str) -> None:
        if self._is_lines:
            self._take(_parsed(line))
        elif line:
            self._event.append(line)
        elif self._event:
            lines, self._event = self._event, []
            data = "\n".join(x[5:].removeprefix(" ") for x in lines if x.startswith("data:"))
            event = _parsed(data)
            if _at(event, "error") or _at(event, "type") in ("error", "response.failed"):
                self.error = "\n".join([*lines, "", ""]).encode()
            if isinstance(event, dict):
                self._take(event)
            elif self._meter is None and data != "[DONE]":
                self._say(data)

    def _take(self, event: Any) -> None:
        self._usage.add(event)
        if self._publish is not None:
            self._say("".join(_new_text(event)))

    def _say(self, text: str, last: bool = False) -> None:
        if self._publish is None or not (text or last):
            return
        text = self._publish.masked(self._held + text, failed=False)
        end = len(text) - (0 if last else self._publish.unfinished(text))
        self._held = text[end:]
        if end:
            current_step().stream(text[:end])


def _parsed(text: str | bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _items(value: Any, *path: str) -> list[Any]:
    return items if isinstance(items := _at(value, *path), list) else []


def _new_text(event: Any) -> Iterator[str]:
    """The answer's text in an event of OpenAI's two APIs, Anthropic's, Gemini's or Ollama's."""
    found = [_at(event, "response")]
    if _at(event, "type") == "response.output_text.delta":
        found.append(_at(event, "delta"))
    found += [_at(event, "delta", "text"), _at(event, "message", "content")]
    for choice in _items(event, "choices"):
        if not _at(choice, "index"):
            found += [_at(choice, part, "content") for part in ("delta", "message")]
            found.append(_at(choice, "text"))
    for candidate in _items(event, "candidates")[:1]:
        parts = _items(candidate, "content", "parts")
        found += [_at(part, "text") for part in parts if not _at(part, "thought")]
    return (text for text in found if isinstance(text, str))


def _whole_text(reply: Any) -> Iterator[str]:
    yield from _new_text(reply)
    for message in (reply, *_items(reply, "output")):
        for block in _items(message, "content"):
            if _at(block, "type") in ("text", "output_text"):
                yield str(_at(block, "text") or "")
