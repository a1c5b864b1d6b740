"""`perdure worker`."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from perdure.ops.cli.options import TargetArgument
from perdure.ops.cli.pool import serve_pool
from perdure.ops.cli.serving import Plan, Stop, prepare, serve, warn_if_empty
from perdure.ops.metrics.sharing import prepare_multiprocess
from perdure_actors.model.options import DEFAULT_QUEUE
from perdure_actors.worker.worker import CONCURRENCY, LEASE_SECONDS, SHORTEST_LEASE

GRACE_SECONDS = 300.0


def worker(
    target: TargetArgument,
    processes: Annotated[int, typer.Option(min=1, max=1024, help="Processes to run.")] = 1,
    concurrency: Annotated[
        int, typer.Option(min=1, help="Runs at work at once, in each process.")
    ] = CONCURRENCY,
    lease: Annotated[
        float,
        typer.Option(min=SHORTEST_LEASE, help="Seconds frozen before others take its actors."),
    ] = LEASE_SECONDS,
    queue: Annotated[
        list[str] | None, typer.Option(help="A queue to serve. Repeat it, most urgent first.")
    ] = None,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds that steps in flight get after a signal.")
    ] = GRACE_SECONDS,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics on this port.")
    ] = None,
    metrics_host: Annotated[str, typer.Option(help="The address for metrics.")] = "127.0.0.1",
) -> None:
    """Execute an app's runs. SIGTERM or Ctrl-C hands them over; a second signal stops at once."""
    plan = Plan(target, concurrency, lease, queue or [DEFAULT_QUEUE], grace)
    with ExitStack() as stack:
        if metrics_port and processes > 1:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-metrics-"))
            prepare_multiprocess(Path(folder))
        app = prepare(target)
        warn_if_empty(app, target)
        beside = [app.serve_metrics(metrics_port, metrics_host)] if metrics_port else []

        def announce() -> None:
            size = f"{processes} processes" if processes > 1 else "1 process"
            version = f", version {app.registry.version}" if app.registry.version else ""
            print(
                f"perdure worker ready: app {app.name} on {app.client.store.label}, {size}, "
                f"queues {', '.join(plan.queues)}{version}",
                file=sys.stderr,
                flush=True,
            )

        async def work() -> None:
            async with Stop() as stop:
                if processes == 1:
                    await serve(app, plan, stop, announce, beside)
                else:
                    await serve_pool(app, plan, processes, stop, announce, beside)

        uvloop.run(work())
