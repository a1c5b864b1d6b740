"""The context inside a handler. `HandlerContext` in model/context.py says what each method does."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from random import Random
from typing import Any, NoReturn

from perdure_actors.api.later_calls import ManagedCall
from perdure_actors.api.run import Run
from perdure_actors.api.steps import Step
from perdure_actors.api.tasks import Startable
from perdure_actors.errors import NotDurable
from perdure_actors.model.context import Hold
from perdure_actors.model.definitions import Target
from perdure_actors.model.status import moment
from perdure_actors.model.waiting import signal_wait
from perdure_actors.replay.live_state import LiveState
from perdure_actors.replay.messenger import Messenger
from perdure_actors.replay.sandbox import unawaited
from perdure_actors.replay.sandbox.randomness import reseed_sequences
from perdure_actors.replay.scope import Scope
from perdure_actors.replay.step_calls import call_step, effect_digest
from perdure_actors.replay.taking import Inbox
from perdure_streams.codec.codec import Codec, codec_for, flatten
from perdure_streams.codec.exceptions import error_line
from perdure_streams.errors import Unreadable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.tags import check_tags, stored_tags


class Continued(BaseException):
    """Unwinds a task that is to start again. `except Exception` lets it through."""

    def __init__(self, payload: bytes) -> None:
        self.payload = payload


class RunContext:
    """Has signals, events, time and state itself, and passes steps and commands on."""

    # Adapters keep what they know of a run under a weak reference to this.
    __slots__ = (
        "__weakref__", "_kept", "commits", "definition", "inbox", "info", "live_state", "registry",
        "replay", "scope", "vault",
    )  # fmt: skip

    in_handler = True

    def __init__(self, scope: Scope, live_state: LiveState | None) -> None:
        self.scope, self.live_state = scope, live_state
        self.registry, self.vault, self.definition = scope.registry, scope.vault, scope.definition
        self.info, self.replay = scope.info, scope.replay
        #: How often the handler has called `commit()`.
        self.commits = 0
        self._kept: dict[str, Any] = {}
        #: None until the handler takes messages.
        self.inbox: Inbox | None = None

    @property
    def runs(self) -> Messenger:
        return Messenger(self.scope)

    @property
    def replaying(self) -> bool:
        return self.replay.replaying or self.replay.loop.closed

    @property
    def unloading(self) -> bool:
        return self.replay.loop.closed

    @property
    def position(self) -> int:
        return self.replay.horizon

    @property
    def resumes(self) -> list[int]:
        # The journal lists resumes before any cancel.
        return [entry.time for entry in self.replay.journal.interrupts[: self.replay.resumes]]

    def prepare(self, call: Startable[..., Any], args: Any, kwargs: Any) -> ManagedCall:
        return ManagedCall(self.runs, call.target, args, kwargs)

    async def outcome(self, run: Run[Any]) -> tuple[Any, BaseException | None]:
        codec = run._definition.signature.result if run._definition else codec_for(Any)
        return await self.runs.outcome(run.id, codec)

    def error_line(self, error: BaseException) -> str:
        return error_line(error)

    @property
    def rules_version(self) -> int:
        return self.replay.journal.rules.version

    def unique(self, key: str) -> str:
        return self.scope.unique(key)

    def seed(self, purpose: str) -> str:
        return self.scope.seed(purpose)

    def reseed(self) -> None:
        """A fork has reached its branch point, from where its random values are its own."""
        for purpose, kept in self._kept.items():
            if isinstance(kept, Random):
                kept.seed(self.seed(purpose))
        reseed_sequences(self.replay.loop)

    def set_for_handler(self, variable: ContextVar[Any], value: Any) -> None:
        if variable not in self.scope.for_steps:
            self.scope.for_steps |= {variable: variable.get()}
        variable.set(value)

    def step(self, step: Step[..., Any], args: Any, kwargs: Any) -> Coroutine[Any, Any, Any]:
        scope = self.scope
        if scope.maybe_forgotten:
            unawaited.check_variables(self.replay.loop)
        scope.maybe_forgotten += 1
        return call_step(scope, step, args, kwargs)

    def hold(
        self, what: str, request: Startable[..., Any], release: Startable[..., Any], *args: object
    ) -> AbstractAsyncContextManager[Any]:
        return self.runs.hold(what, request.target, release.target, args)

    def request_hold(self, identity: Any, address: str, prepare: Callable[[Hold], None]) -> Hold:
        return self.runs.request_hold(identity, address, prepare)

    def tell(self, target: Target, args: Any) -> None:
        self.runs.tell(target, args)

    def answer(self, tickets: Sequence[str], plain: Any) -> None:
        self.runs.answer(tickets, plain)

    async def wait_signal(self, name: str, codec: Codec) -> Any:
        replay = self.replay
        # The record shows `patched` that the run has come this far.
        call = replay.mark("w" + self._short(name), name, "wait")
        replay.waits |= {call.key: signal_wait(name)}
        try:
            signal = await replay.next_signal(name)
        except asyncio.CancelledError:
            replay.gave_up(call)
            raise
        finally:
            replay.waits.pop(call.key, None)
        return self._signal_value(signal, codec)

    def drain_signals(self, name: str, codec: Codec) -> list[Any]:
        replay, values = self.replay, []
        signals = replay.journal.signals.get(name)
        number = self._kept["drains " + name] = self._kept.get("drains " + name, 0) + 1
        # It sees further if the handler once ended on it while more signals had come.
        limit = max(replay.horizon, replay.journal.drains.get((name, number), 0))
        replay.drained |= {name: (number, limit)}
        replay.unsettled = True
        while signals and signals[0].seq <= limit:
            values.append(self._signal_value(signals.popleft(), codec))
        return values

    async def take_messages(self, limit: int, timeout: float) -> list[dict[str, Any]]:
        self.inbox = self.inbox or Inbox(self.scope)
        return await self.inbox.take(limit, timeout)

    def _signal_value(self, signal: Entry, codec: Codec) -> Any:
        try:
            return codec.load(self.vault.open(signal.payload), f"the signal {signal.name}")
        except Unreadable as error:
            error.add_note(
                "If the signal was wrong, resume the run, which drops it, and send another."
            )
            self.replay.unwinding.raising(error, f"#{signal.seq}", len(self.replay.calls()))
            raise

    def _short(self, name: str) -> str:
        """Keys hold no text of the user's."""
        return self.vault.digest(name).hex()[:16]

    def emit(
        self,
        name: str,
        plain: Callable[[], Any],
        tag: str | None = None,
        *,
        pin: bool = False,
        key: str = "",
        finalizer: str = "",
    ) -> None:
        call = self.replay.call(key or "e" + self._short(f"{tag} {name}"))
        if not call.recorded:
            payload = self.vault.seal(plain(), f"The event {name}")
            event = kinds.Event(self.info.id, call.key, name, payload, tag=tag)

            def write(commit: Commit) -> None:
                position = commit.append(event)
                if pin:
                    commit.pin(self.info.id, position)
                if finalizer:
                    commit.run_finalizer(self.info.id, finalizer, False)

            call.write = write

    async def sleep_until(self, deadline: int) -> None:
        shown = f"the time {moment(deadline):%Y-%m-%d %H:%M:%S} UTC"
        call = self.replay.timer(f"u{deadline}", deadline, True, shown)
        try:
            await self.replay.expect(call, shown)
        except asyncio.CancelledError:
            self.replay.drop_timer(call)
            raise

    async def commit_state(self) -> None:
        assert self.live_state is not None
        replay = self.replay
        call = replay.call("commit")
        recorded = replay.journal.outcomes.get(call.key)
        patch = self.live_state.checkpoint(
            recorded.patch if isinstance(recorded, kinds.State) else None
        )
        self.commits += 1
        entry = kinds.State(self.info.id, call.key, patch=patch or [])
        call.write = lambda commit: commit.changed(commit.append(entry))
        try:
            await replay.expect(call)
        except asyncio.CancelledError:
            replay.abandon(call)
            raise

    def now(self) -> int:
        self.replay.unsettled = self.replay.unsettled or self.replay.time == self.replay.started
        return self.replay.time

    def random(self, purpose: str) -> Random:
        if purpose not in self._kept:
            self._kept[purpose] = Random(self.seed(purpose))
        generator: Random = self._kept[purpose]
        return generator

    def patched(self, name: str) -> bool:
        replay, identity = self.replay, "p" + self._short(name)
        if identity not in self._kept:
            recorded = replay.journal.issued.get(identity + ".1")
            self._kept[identity] = (
                bool(recorded.value)
                if isinstance(recorded, kinds.Mark)
                else not replay.has_gone_further()
            )
            replay.mark(identity, name, self._kept[identity])
            self.replay.unsettled = True
        return bool(self._kept[identity])

    def tag(self, tags: dict[str, str]) -> None:
        info = self.info
        # The options are replaced and not changed, since the next replay starts from the message's.
        info.options = info.options | {"tags": check_tags(info.tags | tags)}

        def write(commit: Commit) -> None:
            # The latest values, so that a call that a deploy has added undoes no later one.
            commit.tag(info.id, stored_tags(info.tags))

        self.replay.mark(self.vault.digest(["tag", tags]).hex(), "", None, write)

    def mark(self, identity: Any, name: str, value: str) -> None:
        self.replay.mark(self.vault.digest(identity).hex(), name, value)

    def has_gone_further(self) -> bool:
        return self.replay.has_gone_further()

    def has_record(self, step: str, identity: Any, effect: object = None) -> bool:
        if (matcher := self.replay.matcher) is None:
            return False
        digest = self.vault.digest([step, identity]).hex()
        same = "" if effect is None else effect_digest(self.scope, step, effect)
        return matcher.next_record(step, digest, same) is not None

    def position_of(self, identity: Any) -> int | None:
        record = self.replay.next_issue(self.vault.digest(identity).hex())
        return record.seq if record else None

    def position_of_step(self, step: str, identity: Any) -> int | None:
        if (matcher := self.replay.matcher) is None or step not in matcher.unclaimed:
            return None
        plain = flatten(identity, f"the call of {step}")
        record = matcher.next_record(step, self.vault.digest([step, plain]).hex())
        return record.seq if record else None

    async def caught_up(self) -> None:
        self.replay.catching_up += [waiter := self.replay.loop.create_future()]
        await waiter

    async def left_out(self, step: str, identity: Any, problem: str) -> str | None:
        replay, digest = self.replay, self.vault.digest([step, identity]).hex()
        journal, records = replay.journal, replay.unclaimed.get(step, {})
        record = next((old for key, old in records.items() if key.startswith(digest)), None)
        if record is None:
            return None
        choice = journal.policy_for(record)
        call = replay.mark("o" + digest[:16], step, choice)
        self.replay.unsettled = True
        if isinstance(mark := journal.issued.get(call.key), kinds.Mark):
            return str(mark.value)
        if choice == "park":
            await self.scope.park(problem)
        return choice

    def continue_as_new(self, args: Any, kwargs: Any) -> NoReturn:
        name = self.definition.name
        if self.definition.actor is not None:
            raise NotDurable(
                f"continue_as_new() is for tasks. In {name}, send the actor a message."
            )
        signature = self.definition.signature
        plain = signature.with_defaults(signature.dump(args, kwargs), args, kwargs)
        raise Continued(self.vault.seal(plain, f"The arguments of {name}"))
