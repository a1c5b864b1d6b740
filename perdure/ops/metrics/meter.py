"""Counting what this process commits.

A step costs tens of microseconds in all, and prometheus-client takes a lock for every increment.
So the counts are kept in plain lists, and made into metrics only when they are scraped.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from perdure_actors.model.hooks import Middleware, RunInfo
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry

#: The buckets' upper bounds. Times are in milliseconds, as the server's clock gives them.
STEP_MS = (5, 25, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)
RUN_MS = (*STEP_MS, 1_800_000, 7_200_000, 86_400_000)
COMMIT_MS = (0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000, 5000)
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)

#: A row of numbers for each set of label values. A histogram's is its buckets, then its sum.
Table = dict[tuple[str, ...], list[float]]


def _table(width: int) -> Table:
    return defaultdict(lambda: [0.0] * width)


def _histogram(bounds: tuple[float, ...]) -> Table:
    return _table(len(bounds) + 2)


def _observe(row: list[float], bounds: tuple[float, ...], value: float) -> None:
    if value > 0:
        row[bisect_left(bounds, value)] += 1
        row[-1] += value
    else:  # a worker's estimate of the server's clock may be a little ahead
        row[0] += 1


def _add(row: list[float], amounts: Iterable[float]) -> None:
    for index, amount in enumerate(amounts):
        row[index] += amount


def merge(into: dict[str, Table], tables: dict[str, Table]) -> None:
    for name, table in tables.items():
        totals = into.setdefault(name, {})
        for labels, row in table.items():
            _add(totals.setdefault(labels, [0] * len(row)), row)


class Meter(Middleware):
    """The middleware that counts steps, runs and commits."""

    def __init__(self) -> None:
        self.steps = _histogram(STEP_MS)
        self.runs = _histogram(RUN_MS)
        self.waits = _histogram(RUN_MS)
        self.commits = _histogram(COMMIT_MS)
        self.batches = _histogram(BATCH_SIZES)
        self.lags = _histogram(STEP_MS)
        self.spent, self.spared = _table(3), _table(3)
        self.restarts, self.replays = _table(1), _table(1)
        self.reclaims, self.fences = _table(1), _table(1)
        self.moves = _table(2)

    def tables(self) -> dict[str, Table]:
        """A copy, which any thread may take."""
        return {
            name: {labels: row.copy() for labels, row in table.copy().items()}
            for name, table in vars(self).items()
        }

    def expect(self, names: Iterable[str]) -> None:
        """Start series at zero: Prometheus sees no increase in a series' first sample."""
        for table in (self.reclaims, self.fences, self.lags, self.commits, self.batches):
            _add(table[()], ())
        for name in names:
            for table in (self.spent, self.spared, self.restarts):
                _add(table[name,], ())
            for outcome in ("done", "failed"):
                _add(self.runs[name, outcome], ())
            for cause in ("recovery", "wake"):
                _add(self.replays[name, cause], ())

    def committed(self, run: RunInfo, entry: Entry) -> None:
        if type(entry) is kinds.Step:
            ok, began = entry.ok, entry.began
            row = self.steps[entry.name, "done" if ok else "failed"]
            # One that middleware refused never began.
            _observe(row, STEP_MS, began and entry.time - began)
        elif run.system:
            return
        elif type(entry) is kinds.Start:
            self._started(run, entry)
        elif type(entry) is kinds.End or type(entry) is kinds.Continue:
            if run.instant:
                self._started(run, entry)
            row = self.runs[run.name, entry.name if isinstance(entry, kinds.End) else "continued"]
            _observe(row, RUN_MS, entry.time - max(run.started, run.queued))
        elif isinstance(entry, kinds.Usage):
            _add(self.spent[run.name,], entry.amounts)
        elif isinstance(entry, kinds.Retry):
            _observe(self.steps[entry.name, "retried"], STEP_MS, entry.time - entry.began)

    def _started(self, run: RunInfo, entry: Entry) -> None:
        started = run.started
        if run.resumed:
            self.restarts[run.name,][0] += 1
            started = entry.time  # its own clock goes on from its first start
        _observe(self.waits[run.name,], RUN_MS, started - run.queued)

    def replayed(
        self, run: RunInfo, steps: int, usage: list[kinds.Usage], recovering: bool
    ) -> None:
        if run.system:
            return
        self.replays[run.name, "recovery" if recovering else "wake"][0] += steps
        # Without records, a run that merely waited would not have paid again either.
        if recovering:
            for entry in usage:
                _add(self.spared[run.name,], entry.amounts)

    def called(self, operations: int, seconds: float) -> None:
        _observe(self.commits[()], COMMIT_MS, seconds * 1000)
        _observe(self.batches[()], BATCH_SIZES, operations)

    def reclaimed(self, actors: int) -> None:
        self.reclaims[()][0] += actors

    def moved(self, runs: int, size: int) -> None:
        _add(self.moves[()], (runs, size))

    def fenced(self) -> None:
        self.fences[()][0] += 1

    def fired(self, lag: float) -> None:
        _observe(self.lags[()], STEP_MS, lag * 1000)
