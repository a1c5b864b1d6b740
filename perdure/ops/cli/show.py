"""`perdure show`."""

from collections import Counter
from dataclasses import asdict, replace
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from perdure.app import App
from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app
from perdure.ops.cli.output import (
    COLOURS,
    coloured,
    compact,
    draw,
    note_if_stuck,
    print_json,
    since,
    table,
    text,
)
from perdure.ops.cli.steps import show_step
from perdure.ops.inspect.queueing import why_idle
from perdure.ops.inspect.spans import Span
from perdure.ops.inspect.text import duration
from perdure.ops.inspect.timeline import Timeline, timeline
from perdure.ops.inspect.tree import Node, tree
from perdure_actors.model.status import Phase
from perdure_streams.protocol.tags import tag_lines

BAR_COLUMNS = 20
DETAIL_CHARS = 160
# Without --all: the rows of the timeline, and the children of each run.
BRIEF_SPANS, BRIEF_CHILDREN = 36, 10
# Of too many children, those in the earlier of these phases are drawn.
BY_INTEREST = (
    Phase.PARKED,
    Phase.FAILED,
    Phase.RUNNING,
    Phase.WAITING,
    Phase.QUEUED,
    Phase.CANCELLED,
    Phase.DONE,
)
# Kinds of span whose name mostly repeats the kind.
UNNAMED = ("queue", "timer", "parked", "resume")


def show(
    run: options.RunArgument,
    step: Annotated[
        int | None, typer.Option(metavar="SEQ", help="What this step was asked, and what it gave.")
    ] = None,
    after: Annotated[
        int | None,
        typer.Option(min=0, help="The part after this event; or with --step, this message."),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--all", help="Draw a traceback, 300 rows and 200 descendants.")
    ] = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Draw what a run did and when, and its tree of children."""
    if step is not None:
        show_step(existing_app(app), run, step, after, as_json)
        return

    async def read(app: App) -> tuple[Timeline, Node, str | None]:
        line = await timeline(
            app.client.store, run, after, None if whole or as_json else BRIEF_SPANS
        )
        root = await tree(app.client.store, run)
        children = [child.status.id for child in root.children]
        line.status = replace(line.status, children=children)
        return line, root, await why_idle(app.client.store, line.status)

    line, root, advice = connected(existing_app(app), read)
    if as_json:
        print_json(asdict(line) | {"tree": asdict(root)})
    else:
        _draw(line, root, whole)
    note_if_stuck(advice)


def _draw(line: Timeline, root: Node, whole: bool) -> None:
    draw(_summary(line, whole), "", _waterfall(line))
    if line.trimmed:
        part = "some of its history" if line.spans else "its history and its outcome"
        draw(text(f"Retention has removed {part}.", "dim"))
    if line.more_after is not None:
        how = f"--after {line.more_after}" + ("" if whole else ", or more at once with --all")
        draw(text(f"Some of it is left out. See that with {how}.", "dim"))
    if root.children:
        draw("", _branch(root, None if whole else BRIEF_CHILDREN))


def _summary(line: Timeline, whole: bool) -> Table:
    status, usage = line.status, line.status.usage
    facts = {
        "created": f"{status.created:%Y-%m-%d %H:%M:%S} UTC, {since(status.created)}",
        "took": status.ended and duration(line.end - line.start),
        "parent": status.parent,
        "forked from": status.forked_from and f"{status.forked_from}, at {status.forked_at}",
        "pinned to": status.version,
        "project": status.project,
        "session": status.session,
        "tags": ", ".join(tag_lines(status.tags)),
        "spent": (usage.tokens or usage.cost) and f"{usage.tokens:,} tokens, cost {usage.cost:g}",
        "budget": "; ".join(
            str(budget) if budget.run == status.id else f"{budget}, shared under {budget.run}"
            for budget in reversed(line.budgets)
        ),
        "arguments": line.arguments and compact(line.arguments),
        "result": status.phase == "done" and status.ended and compact(line.result),
        "waiting for": status.waiting_for,
        "unread signals": ", ".join(f"{name} ({n})" for name, n in status.unread_signals.items()),
        "error": status.error,
        "cause": line.failure and "\n".join(line.failure.causes),
        "traceback": whole and line.failure and line.failure.traceback,
    }
    rows = table("", "")
    rows.add_row(text("run", "dim"), text(status.id, "bold"))
    rows.add_row(text("name", "dim"), text(status.name))
    rows.add_row(text("phase", "dim"), coloured(status.phase))
    for label, value in facts.items():
        if value:
            rows.add_row(
                text(label, "dim"), text(value, lines=label in ("error", "cause", "traceback"))
            )
    for item in status.plan:
        rows.add_row(text("plan", "dim"), coloured(item.state) + " " + text(item.text))
    return rows


def _waterfall(line: Timeline) -> Table:
    rows = table("EVENT", "AT", "TOOK", "TIMELINE", "WHAT", right=("EVENT", "AT", "TOOK"))
    for column in rows.columns[:-1]:
        column.no_wrap = True
    for span in line.spans:
        end = line.end if span.end is None else span.end
        rows.add_row(
            str(span.step or span.seq),
            duration(span.start - line.start),
            duration(end - span.start) if end > span.start else "",
            _bar(line, span, end),
            _described(span),
        )
    return rows


def _bar(line: Timeline, span: Span, end: int) -> Text:
    scale = BAR_COLUMNS / max(line.end - line.start, 1)
    first = min(max(int((span.start - line.start) * scale), 0), BAR_COLUMNS - 1)
    length = min(max(round((end - span.start) * scale), 1), BAR_COLUMNS - first)
    mark = "◆" if end == span.start else "█" if span.kind in ("step", "call") else "░"
    return Text(" " * first + mark * length, COLOURS.get(span.state, ""))


def _described(span: Span) -> Text:
    called = span.kind in ("step", "call", "spawn")
    name = "" if span.name.startswith(span.kind) and span.kind in UNNAMED else span.name
    words = [f"{name}({span.detail})" if called else f"{name} {span.detail}".strip()]
    if span.inherited:
        words.insert(0, "(inherited)")
    if span.attempt > 1:
        words.append(f"attempt {span.attempt}")
    if span.error or span.value is not None:
        words.append(f"→ {span.error or compact(span.value)}")
    elif span.state != "ok":
        words.append(f"({span.state})")
    described = (
        text(span.kind, "dim") + " " + text(" ".join(words), "red" if span.error else "none")
    )
    described.truncate(DETAIL_CHARS, overflow="ellipsis")
    return described


def _interest(node: Node) -> int:
    return min(BY_INTEREST.index(status.phase) for status in (node.status, *node.troubled))


def _branch(node: Node, most: int | None) -> Tree:
    status = node.status
    detail = text(status.error or status.waiting_for)
    if most is not None:
        detail.truncate(DETAIL_CHARS // 2, overflow="ellipsis")
    notes = filter(None, (status.id, node.bond, detail.plain))
    parts = (text(status.name), coloured(status.phase), text("  ".join(notes), "dim"))
    branch = Tree(Text("  ").join(parts))
    ranked = sorted(node.children, key=_interest)
    left_out = {child.status.id: child.status.phase for child in ranked[most or len(ranked) :]}
    branch.children += (_branch(c, most) for c in node.children if c.status.id not in left_out)
    rest = [f"{count} {phase}" for phase, count in Counter(left_out.values()).items()]
    if rest := rest + ["more"] * node.more:
        branch.add(text(f"and {', '.join(rest)}: perdure ls --parent {status.id}", "dim"))
    return branch
