"""What a run did and when, as plain data that is fit to show.

Times are the server's, in milliseconds. Values are sanitized views made of JSON's types. Text is
still the user's: whatever draws it must keep it from being taken for markup or terminal codes.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from perdure.ops.inspect.spans import Fold, Span
from perdure.ops.inspect.views import Failure, sanitized, shown
from perdure_actors.client.queries import full_status
from perdure_actors.model.messages import refusal
from perdure_actors.model.options import Budget
from perdure_actors.model.status import Status
from perdure_streams.errors import InvalidArguments
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store
from perdure_streams.vault import opened_size

MOST_SPANS = 300
MOST_ENTRIES = 6000
MOST_BYTES = 32 * 2**20


@dataclass
class BudgetLimits:
    """A budget that a run is under, with its top-ups: its own, or that of the ancestor `run`."""

    run: str
    tokens: int | None
    cost: float | None

    def __str__(self) -> str:
        tokens = "" if self.tokens is None else f"{self.tokens:,} tokens"
        return ", ".join(filter(None, (tokens, "" if self.cost is None else f"cost {self.cost:g}")))


@dataclass
class Timeline:
    """A run's status and its spans."""

    status: Status
    spans: list[Span]
    start: int
    #: When the run ended, or else now.
    end: int
    arguments: Any = None
    result: Any = None
    failure: Failure | None = None
    #: The outermost first.
    budgets: list[BudgetLimits] = field(default_factory=list)
    #: If some of the run was left out, the event after which it begins. Pass it as `after`.
    more_after: int | None = None
    #: Whether retention has removed some of its history.
    trimmed: bool = False


async def timeline(
    store: Store, run_id: str, after: int | None = None, most: int | None = None
) -> Timeline:
    """Of a huge run, the beginning and the end; or with `after`, what follows that event."""
    record = await existing_run(store, run_id)
    check_event(record.actor, after, record.cursor)
    status = sanitized(await full_status(store, record), store.vault.sanitizer)
    fold = Fold(store.vault)
    start = record.created // 1000
    end = max(record.ended_at or store.batcher(store.partition_of(run_id)).now(), start)
    found = Timeline(status, [], start, end)
    if status.phase.finished and status.ended is None:  # a tombstone
        return replace(found, end=start, trimmed=True)
    cuts: list[int] = []
    for low, high, count in _windows(record, after):
        if (reached := await _read(store, found, fold, low, high, count)) < high:
            cuts.append(reached)
    spans = fold.spans(status, end)
    if len(spans) > (most := most or MOST_SPANS):
        head = most // 6 if after is None else most
        cuts.append(spans[head].seq - 1)
        del spans[head : len(spans) - (most - head)]
    found.spans = sorted(map(fold.described, spans), key=lambda span: (span.start, span.seq))
    found.more_after = min(cuts, default=None)
    found.budgets = [await _raised(store, *budget) for budget in fold.options.get("budgets", ())]
    found.failure = Failure.of(store.vault, record.failure) if record.failure else None
    found.arguments = shown(store.vault, fold.arguments)
    found.result = shown(store.vault, fold.result) if status.phase.finished else None
    return found


async def _raised(
    store: Store, run_id: str, tokens: int | None, cost: float | None
) -> BudgetLimits:
    budget = Budget(tokens, cost)
    if owner := await reading.run_record(store, run_id):
        budget = budget.raised(owner.extra_tokens, owner.extra_cost)
    return BudgetLimits(run_id, budget.tokens, budget.cost)


def _windows(record: RunRecord, after: int | None) -> list[tuple[int, int, int]]:
    """The stretches to read: after one number, through another, and at most so many entries.

    Numbers do not tell how many entries there are, since merged text leaves holes.
    """
    origin, last = record.origin or 1, record.ended or record.cursor
    if after is not None or last - origin < MOST_ENTRIES:
        return [(max(after or 0, origin - 1), last, MOST_ENTRIES)]
    # Between a message and its turn lie the runs that were ahead of it.
    low, third = max(origin, record.began - 1), MOST_ENTRIES // 3
    tail = max(low, last - 2 * third)
    return [(origin - 1, origin, 1), (low, tail, third), (tail, last, 2 * third)]


async def _read(store: Store, into: Timeline, fold: Fold, low: int, high: int, count: int) -> int:
    """Fold in the run's entries of one stretch, by whole pages. Returns how far that got."""
    room = MOST_BYTES
    while low < high and room > 0 and count > 0:
        found = await reading.read(store, into.status.address, low, high)
        if found is None or found.trimmed > low:
            into.trimmed = True
        if found is None:
            return high
        count -= len(found.page.entries)
        for entry in found.page.entries:
            room -= opened_size(entry.payload)
            if entry.run == into.status.id:
                fold.add(entry)
        low = high if found.page.through >= found.page.top else found.page.through
    return low


async def existing_run(store: Store, run_id: str, children: int = 0) -> RunRecord:
    record = await reading.run_record(store, run_id, children)
    if record is None:
        raise refusal("missing", run_id, b"", store.vault)
    return record


def check_event(address: str, number: int | None, last: int) -> None:
    if number is not None and number > last:
        raise InvalidArguments(
            f"{address.removeprefix('/')} has no event {number}. Its last is {last}."
        )
