"""`perdure show --step`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.table import Table
from rich.text import Text

from perdure.app import App
from perdure.ops.cli.apps import connected
from perdure.ops.cli.output import coloured, compact, draw, print_json, table, terminal, text
from perdure.ops.inspect.messages import Message
from perdure.ops.inspect.text import duration, local_time
from perdure.ops.inspect.transcript import WHOLE_CHARS, Exchange, whole_exchange
from perdure.ops.inspect.views import jsonable
from perdure_actors.client.records import step_records
from perdure_streams.errors import InvalidArguments

# A value that is no longer than this as JSON stays on one line.
LINE_CHARS = 100


def show_step(app: App, run: str, seq: int, after: int | None, as_json: bool) -> None:
    steps = connected(app, lambda app: step_records(app.client.store, run, typed=False))
    number = next((n for n, step in enumerate(steps, 1) if step.seq == seq), None)
    if number is None:
        nearest = sorted(sorted((step.seq for step in steps), key=lambda n: abs(n - seq))[:3])
        known = f"The nearest are at {', '.join(map(str, nearest))}" if steps else "None has ended"
        raise InvalidArguments(f"The run {run} has no step at {seq}. {known}.")
    exchange = whole_exchange(steps[number - 1], number, app.sanitizer, after)
    if as_json:
        result = app.sanitizer.newest(exchange.step.result, WHOLE_CHARS)
        print_json(_as_json(exchange) | {"result": jsonable(result)})
        return
    draw(_summary(exchange, len(steps)))
    console = terminal()
    for line in _lines(exchange):
        console.print(line, soft_wrap=True)  # so that a prompt can be copied as it was


def _as_json(exchange: Exchange) -> dict[str, Any]:
    def plain(messages: list[Message]) -> list[Any]:
        return [{"role": role, "parts": [p._asdict() for p in parts]} for role, parts in messages]

    step = exchange.step
    facts = ("seq", "name", "ok", "attempts", "started", "ended", "inherited")
    found = {name: getattr(step, name) for name in facts}
    found |= {"usage": asdict(step.usage), "arguments": exchange.arguments, "error": exchange.error}
    if exchange.is_model:
        found |= {"instructions": exchange.instructions, "messages": plain(exchange.asked)}
        found |= {"earlier": exchange.earlier, "more_after": exchange.later}
        found |= {"reply": plain(exchange.reply)}
    return found


def _summary(exchange: Exchange, count: int) -> Table:
    step = exchange.step
    facts = {
        "seq": f"{step.seq}, step {exchange.number:,} of {count:,}",
        "started": local_time(step.started),
        "took": duration((step.ended - step.started).total_seconds() * 1000),
        "attempts": step.attempts > 1 and step.attempts,
        "spent": (step.usage.tokens or step.usage.cost)
        and f"{step.usage.tokens:,} tokens, cost {step.usage.cost:g}",
        "inherited": step.inherited and "from the run that this is a fork of",
    }
    rows = table("", "")
    rows.add_row(text("step", "dim"), text(step.name, "bold"))
    rows.add_row(text("outcome", "dim"), coloured("ok" if step.ok else "failed"))
    for label, value in facts.items():
        if value:
            rows.add_row(text(label, "dim"), text(value))
    return rows


def _lines(exchange: Exchange) -> Iterator[Text]:
    for name, value in exchange.arguments.items():
        yield from _section(name, value)
    if exchange.instructions is not None:
        yield from _section("instructions", exchange.instructions)
    if exchange.earlier:
        yield _note(f"{exchange.earlier:,} earlier messages are left out. Start with --after 0.")
    yield from _messages(exchange.asked, "")
    if exchange.later is not None:
        yield _note(f"The messages go on with --after {exchange.later}.")
    if exchange.error is not None:
        yield from _section("→ error", exchange.error)
    elif exchange.reply:
        yield from _messages(exchange.reply, "→ ")
    else:
        yield from _section("→ result", exchange.result)


def _messages(messages: list[Message], mark: str) -> Iterator[Text]:
    for role, parts in messages:
        yield _heading(mark + role)
        for kind, value, name in parts:
            if kind not in ("text", "data"):
                yield Text("  ") + text(f"{kind} {name}", "cyan")
            yield from _indented(value, 2 if kind in ("text", "data") else 4)


def _section(title: str, value: Any) -> Iterator[Text]:
    yield _heading(title)
    yield from _indented(value, 2)


def _heading(title: str) -> Text:
    return Text("\n") + text(title, "bold")


def _note(words: str) -> Text:
    return Text("\n") + text(words, "dim")


def _indented(value: Any, columns: int) -> Iterator[Text]:
    """Only headings begin at the margin, so no text can pass for another's message."""
    if not (isinstance(value, str) and value.strip()):
        short = compact(value)
        is_short = len(short) <= LINE_CHARS
        value = short if is_short else json.dumps(value, indent=2, ensure_ascii=False)
    yield text("\n".join(" " * columns + line for line in value.split("\n")), lines=True)
