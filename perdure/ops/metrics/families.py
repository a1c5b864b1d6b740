"""The metrics' names, labels and units, and their text."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from perdure.ops.metrics.fleet import Fleet, History
from perdure.ops.metrics.meter import BATCH_SIZES, COMMIT_MS, RUN_MS, STEP_MS, Table
from perdure.ops.metrics.sharing import Reading
from perdure_actors.model.status import NANO

Series = Mapping[tuple[str, ...], float]

_UNFINISHED = ("queued", "running", "waiting", "parked")


class Families:
    """Turns one reading into Prometheus's metric families."""

    def __init__(self, app: str, reading: Reading, server_up: bool, fleet: Fleet | None) -> None:
        self._app, self._reading, self._server_up, self._fleet = app, reading, server_up, fleet

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        tables = self._reading.tables
        yield from self._work(tables)
        yield from self._usage(tables["spent"], "", "that steps have reported")
        yield from self._usage(tables["spared"], "spared_", "not paid again after a failure")
        yield from self._machinery(tables)
        if self._fleet is not None:
            yield from self._fleet_runs(self._fleet)
            yield from self._fleet_capacity(self._fleet)
            yield from self._fleet_projects(self._fleet)
            if self._fleet.history is not None:
                yield from self._fleet_history(self._fleet.history)

    def _work(self, tables: dict[str, Table]) -> Iterator[Metric]:
        counter, histogram = self._counter, self._histogram
        runs, steps, labels = tables["runs"], tables["steps"], "name outcome"
        yield counter("runs", "Runs that have ended.", labels, _counts(runs))
        yield histogram("run_duration_seconds", "From a run's start to its end.", labels, runs)
        yield counter("steps", "Attempts at steps that were recorded.", labels, _counts(steps))
        yield histogram(
            "step_duration_seconds",
            "From an attempt's start to its record.",
            labels,
            steps,
            STEP_MS,
        )
        yield histogram("queue_wait_seconds", "From queued to started.", "name", tables["waits"])
        yield counter(
            "restarts", "Runs started again after they ended.", "name", _column(tables["restarts"])
        )
        yield counter(
            "steps_replayed",
            "Steps answered by a record.",
            "name cause",
            _column(tables["replays"]),
        )

    def _usage(self, table: Table, prefix: str, which: str) -> Iterator[Metric]:
        tokens = {
            (*labels, direction): amount
            for labels, row in table.items()
            for direction, amount in zip(("input", "output"), row, strict=False)
        }
        yield self._counter(f"{prefix}tokens", f"Tokens {which}.", "name direction", tokens)
        cost = {labels: row[2] / NANO for labels, row in table.items()}
        yield self._counter(f"{prefix}cost", f"Cost {which}.", "name", cost)

    def _machinery(self, tables: dict[str, Table]) -> Iterator[Metric]:
        counter, histogram, gauge = self._counter, self._histogram, self._gauge
        yield counter(
            "reclaims", "Actors taken from dead workers.", "", _column(tables["reclaims"])
        )
        yield counter("fenced_writes", "Actors found to be lost.", "", _column(tables["fences"]))
        yield histogram("timer_lag_seconds", "How late timers fired.", "", tables["lags"], STEP_MS)
        yield histogram(
            "commit_duration_seconds", "A batch's round trip.", "", tables["commits"], COMMIT_MS
        )
        yield histogram(
            "commit_batch_size", "Its operations.", "", tables["batches"], BATCH_SIZES, 1
        )
        moves = tables["moves"]
        yield counter("moved_runs", "Runs moved to the history store.", "", _column(moves))
        yield counter("moved_bytes", "Entries and snapshots moved there.", "", _column(moves, 1))
        pulses = self._reading.pulses
        yield gauge("slots", "Runs that may work at once.", "", {(): sum(p.slots for p in pulses)})
        yield gauge("slots_busy", "Slots in use.", "", {(): sum(p.busy for p in pulses)})
        yield gauge("server_up", "Whether the server answered.", "", {(): self._server_up})

    def _fleet_runs(self, fleet: Fleet) -> Iterator[Metric]:
        gauge = self._gauge
        runs: Series = {(name, phase): 0 for name in fleet.names for phase in _UNFINISHED}
        runs = {**runs, **{key: count.runs for key, count in fleet.counts.items()}}
        yield gauge("fleet_runs", "Stored runs.", "name phase", runs)
        ages: Series = {
            (name, phase): max(fleet.now / 1000 - count.oldest / 1e6, 0)
            for (name, phase), count in fleet.counts.items()
            if phase in _UNFINISHED
        }
        yield gauge("fleet_oldest_run_seconds", "The oldest run's age.", "name phase", ages)
        yield gauge("fleet_pending_approvals", "Unanswered requests.", "", {(): fleet.approvals})
        schedules: Series = {(state,): count for state, count in fleet.schedules.items()}
        yield gauge("fleet_schedules", "Schedules in force.", "state", schedules)
        pinned: Series = {(version,): count for version, count in fleet.pinned.items()}
        yield gauge("fleet_pinned_runs", "Unfinished runs that are pinned.", "version", pinned)

    def _fleet_capacity(self, fleet: Fleet) -> Iterator[Metric]:
        gauge, pending, memory = self._gauge, fleet.pending, fleet.memory.items()
        actors: Series = {(queue,): b.actors for queue, b in pending.queues.items()}
        yield gauge("fleet_backlog", "Actors with work and no worker.", "queue", actors)
        ages: Series = {(queue,): b.age / 1000 for queue, b in pending.queues.items()}
        yield gauge("fleet_backlog_age_seconds", "How long the oldest has waited.", "queue", ages)
        yield gauge("fleet_workers", "Live workers.", "", {(): fleet.workers})
        yield gauge("fleet_timers", "Timers that are set.", "", {(): pending.timers})
        late: Series = {(): pending.overdue / 1000}
        yield gauge("fleet_timer_overdue_seconds", "How late the next timer is.", "", late)
        used: Series = {(server,): m.used for server, m in memory}
        yield gauge("fleet_memory_bytes", "Memory that a primary uses.", "server", used)
        limits: Series = {(server,): m.limit for server, m in memory}
        yield gauge("fleet_memory_limit_bytes", "Its maxmemory; 0 is none.", "server", limits)

    def _fleet_projects(self, fleet: Fleet) -> Iterator[Metric]:
        gauge, pending = self._gauge, fleet.pending
        capped: Series = {(queue,): b.capped for queue, b in pending.queues.items()}
        yield gauge("fleet_capped_backlog", "Actors whose projects are at a cap.", "queue", capped)
        spent: Series = {(): pending.awaited_projects}
        yield gauge("fleet_spent_projects", "Projects whose budgets steps wait for.", "", spent)
        yield gauge("fleet_postponed_steps", "Those steps.", "", {(): pending.postponed})
        messages: Series = {(how,): count for how, count in pending.follow_ups.items()}
        yield self._counter("fleet_follow_ups", "Messages to busy actors.", "outcome", messages)

    def _fleet_history(self, history: History) -> Iterator[Metric]:
        for name, meaning, value in (
            ("history_up", "Whether the history store answered.", history.up),
            ("move_overdue_seconds", "How long the next thing to move has been due.", history.late),
            ("pending_deletes", "Orders that wait for the history store.", history.deletes),
            ("pending_restores", "Moved runs that commands wait for.", history.restores),
        ):
            yield self._gauge(f"fleet_{name}", meaning, "", {(): value})

    def _counter(self, name: str, meaning: str, labels: str, series: Series) -> Metric:
        return self._fill(CounterMetricFamily, name, meaning, labels, series)

    def _gauge(self, name: str, meaning: str, labels: str, series: Series) -> Metric:
        return self._fill(GaugeMetricFamily, name, meaning, labels, series)

    def _fill(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        meaning: str,
        labels: str,
        series: Series,
    ) -> Metric:
        family = kind(f"perdure_{name}", meaning, labels=["app", *labels.split()])
        for values, value in series.items():
            family.add_metric([self._app, *values], value)
        return family

    def _histogram(
        self,
        name: str,
        meaning: str,
        labels: str,
        table: Table,
        bounds: Iterable[float] = RUN_MS,
        per_unit: int = 1000,
    ) -> Metric:
        family = HistogramMetricFamily(f"perdure_{name}", meaning, labels=["app", *labels.split()])
        edges = [*(str(bound / per_unit) for bound in bounds), "+Inf"]
        for values, row in table.items():
            buckets = list(zip(edges, accumulate(row[:-1]), strict=True))
            family.add_metric([self._app, *values], buckets, row[-1] / per_unit)
        return family


def _counts(histogram: Table) -> Series:
    return {labels: sum(row[:-1]) for labels, row in histogram.items()}


def _column(table: Table, at: int = 0) -> Series:
    return {labels: row[at] for labels, row in table.items()}
