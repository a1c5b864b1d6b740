"""Finding a conversation in a step's plain arguments and result, whichever library wrote it.

It knows the shapes of OpenAI's two APIs, Anthropic's, Gemini's, pydantic-ai's and LangChain's. They
are told apart by their keys, so a step that calls an SDK itself is understood too. Nothing here is
sanitized, and no shape is an error: what is not recognized stays data.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from perdure_streams.codec.ext_types import Mark

_HISTORY = ("messages", "input", "contents", "history")
_INSTRUCTIONS = ("instructions", "system_instructions", "system", "systemInstruction")
_REQUESTS = ("body", "json", "request", "kwargs")
# The keys under which a step's record or an SDK's response has the model's reply.
_WRAPPERS = (
    "value",
    "response",
    "body",
    "output",
    "choices",
    "candidates",
    "messages",
    "message",
    "content",
)
_MOST_WRAPPERS = 6
_ROLES = {
    **dict.fromkeys(("user", "human", "user-prompt", "request"), "user"),
    **dict.fromkeys(
        ("assistant", "ai", "AIMessage", "AIMessageChunk", "model", "response"), "assistant"
    ),
    **dict.fromkeys(("system", "developer", "system-prompt"), "system"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_CALLS = ("tool_use", "tool-call", "tool_call", "function_call", "function", "custom_tool_call")
_RESULTS = ("tool_result", "tool-return", "retry-prompt", "retry-feedback", "function_call_output")


class Part(NamedTuple):
    kind: Literal["text", "thinking", "call", "result", "data"]
    value: Any
    #: That of the tool.
    name: Any = ""


class Message(NamedTuple):
    #: user, assistant, system or tool.
    role: str
    parts: list[Part]


@dataclass
class Prompt:
    """What a model was asked."""

    #: As they are stored. `messages_of` reads one.
    history: list[Any]
    instructions: Any = None
    #: The step's other arguments, such as its tools and settings.
    rest: dict[str, Any] = field(default_factory=dict)


def prompt_in(arguments: dict[str, Any]) -> Prompt | None:
    """None unless the arguments, or the body of the request that they are, have messages."""
    for fields in (arguments, *(_decoded(arguments.get(key)) for key in _REQUESTS)):
        if not isinstance(fields, dict):
            continue
        told = next((key for key in _INSTRUCTIONS if key in fields), None)
        for key in _HISTORY:
            history = fields.get(key)
            if isinstance(history, str) and (told or "model" in fields):
                history = [{"role": "user", "content": history}]
            if isinstance(history, list | tuple) and any(map(messages_of, history[-3:])):
                rest = {name: fields[name] for name in fields if name not in (key, told)}
                return Prompt(list(history), told and fields[told], rest)
    return None


def reply_in(result: Any, depth: int = 0) -> list[Message]:
    """The model's own messages in what a step gave."""
    result = _decoded(result) if depth else result
    if found := [message for message in messages_of(result) if message.role == "assistant"]:
        return found
    if depth >= _MOST_WRAPPERS:
        return []
    inner = [result[key] for key in _WRAPPERS if key in result] if isinstance(result, dict) else []
    items = result if isinstance(result, list | tuple) else inner
    found = []
    for item in items:
        if any(message.role != "assistant" for message in messages_of(item)):
            found.clear()  # a whole history was returned, and the reply is only its end
        else:
            found += reply_in(item, depth + 1)
    return joined(found)


def joined(messages: list[Message]) -> list[Message]:
    """With each row of the model's or the tools' messages as one."""
    found: list[Message] = []
    for role, parts in messages:
        if found and found[-1].role == role and role in ("assistant", "tool"):
            found[-1].parts.extend(parts)
        else:
            found.append(Message(role, list(parts)))
    return found


def messages_of(item: Any) -> list[Message]:
    """What one item of a history stands for. It may mix a user's words and tools' results."""
    if isinstance(item, list | tuple) and len(item) == 2 and _role(item[0]):
        item = {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        return []
    # An object's fields that have their defaults may be left out, so its class has the last word.
    named = re.split("[.:]", str(item.get(Mark.CLASS, "")))[-1]
    role = _role(_first(item, "role", "kind", "type") or named)
    if role is None or not item.keys() & {"content", "parts", "tool_calls"}:
        part = _part(item)
        by = {"call": "assistant", "thinking": "assistant", "result": "tool"}.get(part.kind)
        return [Message(by, [part])] if by else []
    if role == "tool":
        return [Message(role, [Part("result", _decoded(item.get("content")), item.get("name"))])]
    return joined(list(_split(role, item)))


def _split(role: str, item: dict[Any, Any]) -> Iterator[Message]:
    content = _first(item, "content", "parts")
    blocks = content if isinstance(content, list | tuple) else [content] if content else []
    parts = [(block, _part(block)) for block in blocks]
    # LangChain has a call both among the content and in this list.
    calls = item.get("tool_calls")
    if isinstance(calls, list | tuple) and not any(part.kind == "call" for _, part in parts):
        parts += ((call, _call(call)) for call in calls)
    for block, part in parts or [(None, Part("text", ""))]:
        own = _role(block.get("part_kind")) if isinstance(block, dict) else None
        yield Message("tool" if part.kind == "result" else own or role, [part])


def _part(block: Any) -> Part:
    if not isinstance(block, dict):
        return Part("text" if isinstance(block, str) else "data", block)
    kind = _first(block, "part_kind", "type")
    if kind in _CALLS or "functionCall" in block:
        return _call(block)
    if kind in _RESULTS or "functionResponse" in block:
        block = _inner(block, "functionResponse")
        value = _decoded(_first(block, "content", "output", "response"))
        return Part("result", value, _first(block, "tool_name", "name"))
    text = _first(block, "text", "content", "refusal")
    if kind in ("thinking", "reasoning"):
        return Part("thinking", _first(block, "thinking", "reasoning", "summary") or text)
    return Part("text", text) if isinstance(text, str) else Part("data", block)


def _call(block: Any) -> Part:
    if not isinstance(block, dict):
        return Part("data", block)
    call = _inner(_inner(block, "function"), "functionCall")
    arguments = _decoded(_first(call, "args", "arguments", "input"))
    return Part("call", arguments, _first(call, "tool_name", "name"))


def _role(word: Any) -> str | None:
    return _ROLES.get(word) if isinstance(word, str) else None


def _first(fields: dict[Any, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _inner(block: dict[Any, Any], key: str) -> dict[Any, Any]:
    inner = block.get(key)
    return inner if isinstance(inner, dict) else block


def _decoded(value: Any) -> Any:
    """A JSON object that has come as text, as a tool's arguments and a request's body do."""
    if isinstance(value, str | bytes) and value[:1] in ("{", b"{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
