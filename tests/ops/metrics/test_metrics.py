import asyncio
import os
import random
import re
import signal
import socket
from pathlib import Path

import pytest

from perdure import (
    Actor,
    App,
    ConfigError,
    Retry,
    current_step,
    handler,
    require_approval,
    step,
    wait_signal,
)
from perdure.ops.metrics import endpoint
from perdure.ops.metrics import fleet as reporting
from perdure.ops.metrics.families import Families
from perdure.ops.metrics.meter import STEP_MS, Meter, merge
from perdure.ops.metrics.sharing import Reading
from perdure_actors.model.hooks import RunInfo
from perdure_streams.protocol.entries import Step
from perdure_streams.store.operations import fleet as workers
from tests.ops.scraping import Samples, get, scrape, status
from tests.support.processes import phase, until
from tests.support.servers import HOST, RedisServer, wait_until

ROOT = Path(__file__).parents[3]


async def read(app):
    return Samples(await app.metrics())


async def read_when(app, condition):
    async def attempt():
        samples = await read(app)
        return samples if condition(samples) else None

    return await until(attempt, "the metrics")


async def test_runs_steps_and_usage_are_counted_exactly(app):
    @step(retry=Retry(attempts=2, backoff=0.001))
    async def think(fail: int) -> int:
        current_step().usage(input_tokens=10, output_tokens=3, cost=0.25)
        if current_step().attempt <= fail:
            raise ValueError("no")
        return 1

    @app.task
    async def agent(fail: int) -> int:
        return await think(fail)

    @app.actor
    class Tally(Actor):
        count: int = 0

        @handler
        async def add(self) -> None:
            self.count += 1

    async with app:
        async with app.worker():
            await asyncio.gather(agent(0), agent(1), agent(2), return_exceptions=True)
            await Tally.ref("customer-4711").add.options(id="message-4711")()
            assert (await read(app))("slots") == 256
        text = await app.metrics()
    seen = Samples(text)
    assert [seen("runs_total", name="agent", outcome=o) for o in ("done", "failed")] == [2, 1]
    outcomes = [seen("steps_total", name="think", outcome=o) for o in ("done", "retried", "failed")]
    assert outcomes == [2, 2, 1]
    assert seen("step_duration_seconds_count") == 5
    assert seen("queue_wait_seconds_count") == seen("run_duration_seconds_count") == 4
    assert [seen("tokens_total", direction=d) for d in ("input", "output")] == [50, 15]
    assert seen("cost_total", name="agent") == 1.25
    assert seen("fleet_runs", phase="done") == 3
    assert seen("timer_lag_seconds_count") >= 1
    assert seen("commit_batch_size_sum") >= seen("commit_duration_seconds_count") > 0
    assert seen("fleet_memory_bytes") > 100_000
    assert seen("slots") == seen("restarts_total") == seen("spared_cost_total") == 0
    assert not any("4711" in s.labels.get("name", "") for s in seen.all)
    labels = {"app", "name", "outcome", "phase", "queue", "direction", "cause", "server", "le"}
    assert {label for sample in seen.all for label in sample.labels} == labels | {"state"}


async def test_replay_counts_nothing_twice_and_only_recovery_spares(app):
    failures = [ValueError("once")]

    @step
    async def pay() -> None:
        current_step().usage(input_tokens=100, cost=2)

    @step
    async def flaky() -> None:
        if failures:
            raise failures.pop()

    @app.task
    async def agent() -> None:
        await pay()
        await wait_signal("go", bool)
        await flaky()

    async with app:
        async with app.worker():
            run = await agent.spawn()
            await phase(run, "waiting")
        async with app.worker():
            await run.signal("go", True)
            await phase(run, "failed")
            assert (await read(app))("spared_cost_total") == 0
            await run.resume()
            await run.result()
        seen = await read(app)
    assert seen("steps_total", name="pay") == 1
    assert seen("cost_total") == seen("spared_cost_total") == 2
    assert seen("tokens_total") == seen("spared_tokens_total") == 100
    assert seen("steps_replayed_total", cause="wake") >= 1
    assert seen("steps_replayed_total", cause="recovery") == seen("restarts_total") == 1
    assert seen("runs_total") == seen("queue_wait_seconds_count") == 2


async def test_backlog_waiting_runs_timers_and_approvals(app):
    @app.task
    async def ask() -> None:
        await require_approval("send", {"to": "x"})

    @app.task
    async def nap() -> None:
        await asyncio.sleep(3600)

    hostile = 'a"b\\c} 1 # <i>'
    async with app:
        runs = [await ask.spawn(), await ask.spawn(), await nap.spawn()]
        await nap.options(queue=hostile).spawn()
        seen = await read_when(app, lambda s: s("fleet_backlog_age_seconds", queue="default"))
        assert [seen("fleet_backlog", queue=q) for q in ("default", hostile)] == [3, 1]
        assert seen("fleet_runs", phase="queued") == 4
        assert seen("fleet_workers") == seen("fleet_pending_approvals") == 0
        async with app.worker():
            for run in runs:
                await phase(run, "waiting")
            seen = await read_when(app, lambda s: s("fleet_pending_approvals") == 2)
    assert [seen("fleet_backlog", queue=q) for q in ("default", hostile)] == [0, 1]
    assert seen("fleet_backlog_age_seconds", queue="default") == 0
    assert seen("fleet_runs", phase="waiting") == 3
    assert seen("fleet_workers") == seen("fleet_timers") == 1
    assert seen("fleet_timer_overdue_seconds") == 0


async def test_every_metric_is_documented(app, tmp_path):
    app.history = f"sqlite:///{tmp_path}/history.sqlite"
    async with app.worker():
        names = re.findall(r"# TYPE (\S+)", await app.metrics())
    documented = re.findall(r"`(perdure_\w+)`", (ROOT / "docs/metrics.md").read_text())
    assert set(names) == set(documented)


def test_histograms_of_several_processes_add_up_to_one_of_all_the_values():
    rng, run = random.Random(5), RunInfo("r", "task", "/r", {}, 0, 0, False, False, 1, True, None)
    meters = [Meter() for _ in range(3)]
    times = [rng.choice([*STEP_MS, rng.randrange(-3, 400_000)]) for _ in range(500)]
    for took in times:
        entry = Step("r", "k", "s", ok=True, began=1000, time=1000 + took)
        rng.choice(meters).committed(run, entry)
    tables = {}
    for meter in meters:
        merge(tables, meter.tables())
    seen = Samples(Families("a", Reading(tables, []), True, None).text().decode())
    for bound in STEP_MS:
        expected = sum(took <= bound for took in times)
        assert seen("step_duration_seconds_bucket", le=str(bound / 1000)) == expected
    assert seen("step_duration_seconds_sum") == sum(max(took, 0) for took in times) / 1000
    assert seen("steps_total") == 500


SOURCE = """
@step
async def pay(n: int) -> None:
    current_step().usage(input_tokens=1, cost=0.5)

@step
async def stall() -> None:
    note(os.getpid())
    if os.environ.get("STALL"):
        await asyncio.Event().wait()

@app.task
async def job(n: int, stalls: bool = False) -> None:
    await pay(n)
    if stalls:
        await stall()
"""


async def test_one_worker_reports_the_fleet_and_a_survivor_takes_over(fleet, port):
    code, (first, second) = fleet.deploy(SOURCE), (port(), port())
    doomed = fleet.start("--metrics-port", first, STALL="1")
    async with code.app:
        run = await code.job.spawn(0, True)
        await until(fleet.notes)
        fleet.start("--metrics-port", second)
        await until(lambda: scrape(first)("steps_total", name="pay"))
        assert scrape(first, second)("fleet_workers") == 2
        assert scrape(second, first)("fleet_runs") == 1
        doomed.crash()
        await run.result()
    seen = wait_until(lambda: (s := scrape(second))("runs_total") and s)
    assert seen("fleet_workers") == seen("reclaims_total") == 1
    assert seen("steps_total", name="pay") is None
    assert (seen("cost_total"), seen("spared_cost_total")) == (0, 0.5)


async def test_a_frozen_worker_counts_its_fenced_write(fleet, port):
    code, address = fleet.deploy(SOURCE), port()
    frozen = fleet.start("--metrics-port", address, "--lease", 1, STALL="1")
    async with code.app:
        run = await code.job.spawn(0, True)
        await until(fleet.notes)
        frozen.freeze()
        async with code.app.worker():
            await run.result()
    frozen.thaw()
    assert wait_until(lambda: scrape(address)("fenced_writes_total")) == 1
    assert scrape(address)("runs_total") == 0


async def test_a_reporter_that_is_no_longer_scraped_gives_way(app, server, monkeypatch):
    monkeypatch.setattr(reporting, "TERM_SECONDS", 0.3)
    monkeypatch.setattr(reporting, "UNSCRAPED_SECONDS", 0.2)
    async with app, App(app.name, server.url) as other:
        assert (await read(app))("fleet_workers") == 0
        await read_when(other, lambda seen: seen("fleet_workers") == 0)


async def test_processes_add_up_and_a_dead_one_takes_nothing_back(fleet, port):
    code, address = fleet.deploy(SOURCE), port()
    fleet.start("--processes", 2, "--concurrency", 2, "--metrics-port", address)
    async with code.app:
        await asyncio.gather(*map(code.job, range(100)))
        seen = wait_until(lambda: (s := scrape(address))("runs_total") == 100 and s)
        assert (seen("steps_total"), seen("cost_total")) == (100, 50)
        assert (seen("fleet_workers"), seen("slots"), seen("fleet_runs")) == (2, 4, 100)
        for worker in (await workers.workers(code.app.client.store)).values():
            os.kill(worker["pid"], signal.SIGKILL)
        assert scrape(address)("runs_total") == 100
        await asyncio.gather(*map(code.job, range(20)))
    wait_until(lambda: (s := scrape(address))("runs_total") == 120 and s("slots") == 4)
    assert scrape(address)("steps_total") == 120
    assert status(address, "/readyz") == 200


async def test_probes_follow_the_worker_and_the_server(seal_key, monkeypatch):
    async def probes():
        paths = ("/healthz", "/readyz")
        return [await asyncio.to_thread(status, address, path) for path in paths]

    with RedisServer() as server:
        app = App("probed", server.url)
        async with app.serve_metrics(0) as address:
            assert await probes() == [200, 503]
            async with app.worker():
                assert await probes() == [200, 200]
                with monkeypatch.context() as patch:
                    patch.setattr(endpoint, "ANSWER_SECONDS", 0.1)
                    server.freeze()
                    assert await probes() == [200, 503]
                    seen = await asyncio.to_thread(scrape, address)
                    server.thaw()
                    assert (seen("server_up"), seen("slots")) == (0, 256)
                    assert seen("fleet_workers") is None
                    # This blocks the worker's event loop for as long as it takes.
                    patch.setattr(endpoint, "BLOCKED_SECONDS", 0.6)
                    wait_until(lambda: status(address, "/healthz") == 503)
                    assert get(address, "/../etc/passwd")[0] == 404
            assert await probes() == [200, 503]
        assert status(address, "/healthz") is None


async def test_a_port_that_cannot_be_had_is_explained(app):
    with socket.create_server((HOST, 0)) as taken:
        for port in (taken.getsockname()[1], 70_000):
            with pytest.raises(ConfigError, match=f"{port}.*Use another port"):
                async with app.serve_metrics(port):
                    pass
