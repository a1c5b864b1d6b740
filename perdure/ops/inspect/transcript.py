"""A run's steps as a conversation, in plain data that is fit to show."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

from perdure.ops.inspect.advice import for_operators
from perdure.ops.inspect.messages import (
    Message,
    Part,
    Prompt,
    joined,
    messages_of,
    prompt_in,
    reply_in,
)
from perdure.ops.inspect.views import jsonable
from perdure_actors.model.status import StepRecord
from perdure_streams.redact.sanitizer import Sanitizer

# Of each text, of each step's history, and of each message or list of arguments.
CHARS, WHOLE_CHARS = 3000, 50_000
MESSAGES, WHOLE_MESSAGES = 6, 100
MOST_PARTS = 50
# How many steps before a page are looked through for the request that its first one goes on from.
LOOK_BACK = 20


@dataclass
class Exchange:
    """One step: what it was asked, and what it gave."""

    step: StepRecord
    #: Its place among the run's steps, from 1.
    number: int
    #: Whether it is a request to a model.
    is_model: bool = False
    #: Of a model's request, those other than its instructions and its history.
    arguments: dict[str, Any] = field(default_factory=dict)
    #: None if they are those of the request before.
    instructions: Any = None
    asked: list[Message] = field(default_factory=list)
    #: How many items of the history come before `asked`, and whether a request before had them.
    earlier: int = 0
    is_continued: bool = False
    #: Where the history goes on after `asked`, if it does.
    later: int | None = None
    reply: list[Message] = field(default_factory=list)
    result: Any = None
    error: str | None = None


def conversation(
    steps: Sequence[StepRecord], first: int, count: int, sanitizer: Sanitizer
) -> list[Exchange]:
    """So many steps from this index on. A request has only what the one before it did not."""
    show, found = _Shower(sanitizer, CHARS), []
    # By the step's name, since several agents may take turns: its prompt, and whether it replied.
    before: dict[str, tuple[Prompt, bool]] = {}
    for index in range(max(first - LOOK_BACK, 0), min(first + count, len(steps))):
        step = steps[index]
        exchange, prompt = show.exchange(step, index + 1)
        if prompt is not None:
            last, has_replied = before.get(step.name, (Prompt([]), False))
            shared = sum(takewhile(bool, map(eq, last.history, prompt.history)))
            exchange.earlier = max(shared, len(prompt.history) - MESSAGES)
            exchange.is_continued = exchange.earlier == shared
            exchange.asked = show.history(prompt.history[exchange.earlier :])
            is_echo = has_replied and exchange.earlier == shared == len(last.history)
            if is_echo and exchange.asked and exchange.asked[0].role == "assistant":
                del exchange.asked[0]
            if prompt.instructions != last.instructions:
                exchange.instructions = show.value(prompt.instructions)
            before[step.name] = prompt, bool(exchange.reply)
        if index >= first:
            found.append(exchange)
    return found


def whole_exchange(
    step: StepRecord, number: int, sanitizer: Sanitizer, start: int | None = None
) -> Exchange:
    """One step at length, with its history from `start` on, or else the end of that."""
    show = _Shower(sanitizer, WHOLE_CHARS)
    exchange, prompt = show.exchange(step, number)
    if prompt is not None:
        last_page = max(len(prompt.history) - WHOLE_MESSAGES, 0)
        exchange.earlier = last_page if start is None else min(start, last_page)
        end = exchange.earlier + WHOLE_MESSAGES
        exchange.asked = show.history(prompt.history[exchange.earlier : end])
        exchange.later = end if end < len(prompt.history) else None
        exchange.instructions = show.value(prompt.instructions)
    return exchange


@dataclass
class _Shower:
    """Sanitizes piece by piece, so that one long text does not crowd out the others."""

    sanitizer: Sanitizer
    chars: int

    def value(self, plain: Any) -> Any:
        return jsonable(self.sanitizer.newest(plain, self.chars))

    def exchange(self, step: StepRecord, number: int) -> tuple[Exchange, Prompt | None]:
        prompt = prompt_in(step.arguments)
        exchange = Exchange(step, number, prompt is not None)
        for name, value in list((prompt.rest if prompt else step.arguments).items())[:MOST_PARTS]:
            exchange.arguments |= self.value({name: value})
        if step.error is not None:
            line = f"{type(step.error).__name__}: {step.error}"
            exchange.error = for_operators(str(self.value(line)))
        elif prompt and isinstance(step.result, str):
            exchange.reply = self._messages([Message("assistant", [Part("text", step.result)])])
        elif prompt and (reply := reply_in(step.result)):
            exchange.reply = self._messages(reply)
        exchange.result = self.value(step.result)
        return exchange, prompt

    def history(self, items: list[Any]) -> list[Message]:
        read = (messages_of(item) or [Message("other", [Part("data", item)])] for item in items)
        return self._messages(joined([message for messages in read for message in messages]))

    def _messages(self, messages: list[Message]) -> list[Message]:
        return [Message(role, self._parts(parts)) for role, parts in messages[:WHOLE_MESSAGES]]

    def _parts(self, parts: list[Part]) -> list[Part]:
        shown = [
            Part(kind, self.value(value), self.sanitizer.text(str(name or "")))
            for kind, value, name in parts[:MOST_PARTS]
        ]
        rest = len(parts) - MOST_PARTS
        return [*shown, Part("data", f"… {rest:,} more")] if rest > 0 else shown
