"""The first layer of a handler's context: what the run is, and its calls of steps."""

import asyncio
from typing import Any, NoReturn, TypeVar
from weakref import ref

from perdure_actors.definitions import Definition, Registry
from perdure_actors.histories import Histories
from perdure_actors.replay import awaits
from perdure_actors.replay.call import Call
from perdure_actors.replay.core import Replay
from perdure_actors.replay.keeper import Keeper
from perdure_actors.replay.renames import former_record
from perdure_actors.seams import RunInfo
from perdure_actors.steps import Step
from perdure_streams import letters
from perdure_streams.codec import flatten
from perdure_streams.errors import Unreadable
from perdure_streams.failures import load_exception
from perdure_streams.vault import Vault

C = TypeVar("C")


class Stepping:
    in_handler = True

    def __init__(
        self,
        registry: Registry,
        vault: Vault,
        definition: Definition,
        info: RunInfo,
        replay: Replay,
        keeper: Keeper | None,
        incarnation: str,
        mail: int,
    ) -> None:
        self.registry, self.vault, self.definition = registry, vault, definition
        self.info, self.replay, self.keeper = info, replay, keeper
        #: Whether the handler has used something that is not yet durable, which a step must await.
        self.unsettled = False
        self.commits = 0
        self._incarnation, self._mail = incarnation, mail
        self._kept: dict[str, Any] = {}
        self._histories = Histories()
        self._wary = definition.has_dead_ends
        self._last_made: ref[Any] | None = None

    @property
    def muted(self) -> bool:
        return self.replay.replaying or self.replay.loop.closed

    def unique(self, key: str) -> str:
        """The same for this key on every replay and resume, and for nothing else."""
        return self.vault.digest(f"{self._incarnation} {self.replay.journal.birth} {key}").hex()

    def ticket(self, key: str) -> str:
        return letters.ticket(self._incarnation, self._mail, key, self.info.id)

    def made(self, call: C) -> C:
        """A step has been called, and is presumably about to be awaited."""
        self._look_for_forgotten_calls()
        self._last_made = ref(call)
        return call

    def _look_for_forgotten_calls(self) -> None:
        # Looking is slow, and there is seldom anything to find.
        if self._wary or (self._last_made is not None and self._last_made() is not None):
            awaits.check_variables(self.replay.loop)

    async def step(self, step: Step[..., Any], args: Any, kwargs: Any) -> Any:
        replay, vault, signature = self.replay, self.vault, step.signature
        if step.identity is None:
            plain = signature.dump(args, kwargs, self._histories)
            identity = self._histories.identify(plain)
        else:
            plain = flatten(step.identity(*args, **kwargs), f"the identity of step {step.name}")
            identity = plain
        call = replay.call(vault.digest([step.name, identity]).hex(), step.name)
        call.step = step
        if not call.recorded:
            call.shown = vault.sanitizer.preview(plain)
            call.payload = signature.copy(args, kwargs) if step.identity else signature.load(plain)
            if awaits.COROUTINE in call.shown:
                awaits.refuse_as_text(replay.loop, call.shown, step.name)
            if replay.unclaimed:
                call.former = former_record(self, call, lambda name: [name, identity])
        try:
            record = await replay.expect(call)
        except asyncio.CancelledError:
            replay.abandon(call)
            raise
        try:
            plain = vault.open(record.payload)
            if record.info[0]:
                return signature.result.load(plain, step.what)
        except Unreadable as error:
            await self._park(error)
        failure = load_exception(plain)
        if step.at_most_once and record.seq < self._mail:
            failure.add_note(
                f"perdure: this is the recorded outcome of {step.name} from before the resume. It "
                "is at_most_once, so to try it again, catch the error and call it again, or start "
                "a new run."
            )
        raise self._blamed(failure, call)

    def _blamed(self, error: BaseException, call: Call) -> BaseException:
        return self.replay.unwinding.raising(error, call.key, call.settled_at)

    async def _park(self, error: Unreadable) -> NoReturn:
        """A record that the code cannot read is the code's fault, and must not end the run."""
        self.replay.divergence = str(error)
        await self.replay.loop.create_future()
        raise error
