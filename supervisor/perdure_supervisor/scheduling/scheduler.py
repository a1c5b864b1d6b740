"""The system actor that runs an app's schedules and services.

Each worker tells it what its code declares. What is in force is what the *live* workers declare,
taken together, so neither an old worker that restarts in a deploy nor one that has only part of
the app can undo anything. Every message ends in the same review of how things stand.
"""

from perdure_actors.lowlevel import StoredCall, handler_context, system_actor, system_task, tell
from perdure_actors.public import Phase, Run, handler
from perdure_supervisor.alarms import Alarmed, clock
from perdure_supervisor.scheduling.manifest import Manifest
from perdure_supervisor.scheduling.schedules import BACKLOG, ScheduleState
from perdure_supervisor.scheduling.services import ServiceState
from perdure_supervisor.supervision.policy import is_non_retryable, is_refusal
from perdure_supervisor.watching import cancel, live_workers, phase_of

KEY = "app"
#: While workers disagree, how often it looks whether some have gone.
DISAGREEMENT_MS = 1000
#: A schedule that is declared again within this time carries on from its last tick.
DORMANT_MS = 7 * 86_400_000


class _Launcher:
    """Implements `Launcher` of schedules.py, with a handler's recorded calls."""

    most = 2 * BACKLOG  # all that can wait and all that can be due

    def start(self, call: StoredCall, id: str, tick: int) -> str:
        return call.tell(id, label=tick)

    async def cancel(self, run_id: str) -> None:
        await cancel(run_id)

    async def is_busy(self, run_id: str) -> bool:
        phase = await phase_of(run_id)
        return phase is not None and not phase.finished


@system_actor("perdure.Timetable")
class Scheduler(Alarmed):
    """Starts the runs of schedules as they fall due, and keeps those of services going."""

    #: By their digests, in the order in which they first appeared; and each worker's digest.
    manifests: dict[str, Manifest] = {}
    workers: dict[str, str] = {}
    schedules: dict[str, ScheduleState] = {}
    services: dict[str, ServiceState] = {}
    #: The runs that a watcher will report on, each with that watcher's id.
    watched: dict[str, str] = {}

    @handler
    async def declare(self, worker: str, digest: str, manifest: Manifest) -> None:
        self.manifests.setdefault(digest, manifest)
        self.workers[worker] = digest
        for run_id, watching in list(self.watched.items()):
            if await phase_of(watching) in (None, Phase.CANCELLED):  # it may have had no last word
                del self.watched[run_id]
        await self.review()

    @handler
    async def ended(self, run_id: str, incurable: bool, refused: bool) -> None:
        self.watched.pop(run_id, None)
        for state in self.services.values():
            if state.run_id == run_id:
                await state.look(clock(), incurable, refused)
        await self.review()

    async def review(self) -> None:
        manifests = await self._live_manifests()
        if not manifests:
            return  # a worker that is starting is about to say what it declares
        now = clock()
        times = [*await self._tick(manifests, now), *await self._keep(manifests, now)]
        if len(manifests) > 1:
            times.append(now + DISAGREEMENT_MS)
        if times:
            self.set_alarm(min(times))

    async def _live_manifests(self) -> list[Manifest]:
        alive = set(await live_workers())
        self.workers = {name: digest for name, digest in self.workers.items() if name in alive}
        for digest in self.manifests.keys() - self.workers.values():
            del self.manifests[digest]
        return list(self.manifests.values())

    async def _tick(self, manifests: list[Manifest], now: int) -> list[int]:
        declared = {id: s for manifest in manifests for id, s in manifest.schedules.items()}
        for id, state in list(self.schedules.items()):
            if id not in declared:
                state.dormant = state.dormant or now
                if now - state.dormant > DORMANT_MS:
                    del self.schedules[id]
        for id, schedule in declared.items():
            if id not in self.schedules:
                self.schedules[id] = ScheduleState.new(id, schedule, now)
            state = self.schedules[id]
            if state.dormant or state.schedule != schedule:
                state.redeclare(schedule, now)
            await state.take(state.take_due(now), _Launcher())
            if awaited := state.awaited:
                await self._watch(awaited)
        return [self.schedules[id].next_tick for id in declared]

    async def _keep(self, manifests: list[Manifest], now: int) -> list[int]:
        for manifest in reversed(manifests):
            for id, service in manifest.services.items():
                self.services.setdefault(id, ServiceState(id=id, service=service))
        times = []
        for id, state in self.services.items():
            declared = [m.services[id] for m in manifests if id in m.services]
            if time := await state.advance(declared, now):
                times.append(time)
            if not state.ended:
                await self._watch(state.run_id)
        return times

    async def _watch(self, run_id: str) -> None:
        if run_id not in self.watched:
            self.watched[run_id] = (await watcher.spawn(run_id)).id


@system_task("perdure.watch")
async def watcher(run_id: str) -> None:
    """Waits for a run to end, which the scheduler itself may not, and then tells it."""
    error: BaseException | None = None
    try:
        _, error = await handler_context("A watcher").outcome(Run(run_id, None))
    except Exception as news:
        error = news
    finally:
        # Even if this is cancelled: the scheduler then sends another.
        tell(Scheduler.ref(KEY).ended, run_id, is_non_retryable(error), is_refusal(error, run_id))
