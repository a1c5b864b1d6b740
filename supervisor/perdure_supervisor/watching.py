"""How system actors, which never wait, learn how runs and workers are doing."""

from contextlib import suppress

from perdure_actors.lowlevel import Reader
from perdure_actors.public import Phase, Run, RunNotFound, step


@step(name="perdure.phase")
async def phase_of(run_id: str) -> Phase | None:
    """None if there is no such run. A status would read all its children too."""
    # It waits out an outage: a failure would lose the scheduler the news that it is handling.
    record = await Reader.of().run(run_id, patient=True)
    return Phase(record.phase) if record else None


@step(name="perdure.workers")
async def live_workers() -> list[str]:
    return await Reader.of().live_workers()


async def cancel(run_id: str, force: bool = False) -> None:
    with suppress(RunNotFound):
        await Run(run_id, None).cancel(force)
