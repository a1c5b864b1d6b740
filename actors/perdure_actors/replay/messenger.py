"""A handler's commands to other runs, and the waits for their answers."""

import asyncio
from asyncio import TimerHandle
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any

from perdure_actors.api.bundles import bundle_command
from perdure_actors.model.context import Hold
from perdure_actors.model.definitions import Target
from perdure_actors.model.messages import message_command, refusal, run_id_for
from perdure_actors.replay import journal as verbs
from perdure_actors.replay.call import Call
from perdure_actors.replay.sandbox import unawaited
from perdure_actors.replay.sandbox.loop import Timer
from perdure_actors.replay.scope import Scope
from perdure_streams.codec.codec import Codec
from perdure_streams.errors import InvalidArguments, Unreadable
from perdure_streams.protocol import commands
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commands import Command
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.constants import PHASE_DONE, PHASE_FAILED, REFUSED_DEADLOCK
from perdure_streams.protocol.entries import Entry
from perdure_streams.redact.excerpts import excerpt


class Messenger:
    """What `Client` is outside a handler. Each command is recorded, so replay sends none again."""

    __slots__ = ("_scope", "info", "registry", "replay", "vault")

    in_handler = True

    def __init__(self, scope: Scope) -> None:
        self._scope, self.registry, self.vault = scope, scope.registry, scope.vault
        self.info, self.replay = scope.info, scope.replay

    def _ask(
        self,
        identity: Any,
        verb: str,
        about: str,
        command: Callable[[Call], Command],
        name: str = "",
        effect: Callable[[Commit, Call], None] | None = None,
    ) -> Call:
        """Post a command, unless an earlier execution did. `about` is the run that it is for."""
        call = self.replay.call(self.vault.digest(identity).hex(), name)
        if not call.recorded:
            made = command(call)
            if name:
                call.excerpt, _ = excerpt(identity[-1])

            def write(commit: Commit) -> None:
                subject = about or str(made[1])
                commit.append(
                    kinds.Ask(
                        self.info.id,
                        call.key,
                        name,
                        b"",
                        0,
                        0,
                        verb,
                        call.stored_excerpt(self.vault),
                        subject,
                        call.passed,
                    )
                )
                if effect is not None:
                    effect(commit, call)
                # Only now has the handler made all the calls that may claim earlier records.
                elsewhere = self.replay.unclaimed_once() if call.starts_run else None
                commit.post(made if elsewhere is None else commands.with_elsewhere(made, elsewhere))

            call.write = write
        return call

    async def _answer(
        self,
        call: Call,
        run_id: str,
        what: str | None = None,
        good: tuple[str, ...] = ("ok", PHASE_DONE),
    ) -> Entry:
        try:
            reply = await self.replay.expect(call, what)
        except asyncio.CancelledError:
            self.replay.abandon(call, lambda commit: commit.abandon(self.info.id, call.key))
            raise
        if reply.name not in good:
            raise self._error(reply, call, run_id)
        return reply

    def _error(self, reply: Entry, call: Call, run_id: str) -> BaseException:
        return self._scope.blamed(refusal(reply.name, run_id, reply.payload, self.vault), call)

    async def _value(self, reply: Entry, codec: Codec, run_id: str) -> Any:
        try:
            return codec.load(self.vault.open(reply.payload), f"the result of the run {run_id}")
        except Unreadable as error:
            await self._scope.park(str(error))

    def _revive(self, call: Call, run_id: str, taken_over: bool = False) -> str:
        """After a resume, the child whose failure ended this run is tried again too."""
        if run_id in self.replay.journal.borrowed:
            return commands.AS_IT_IS
        if call.key in self.replay.journal.voided:
            return commands.REVIVE
        if taken_over:
            return commands.REVIVE_AFRESH
        return commands.REVIVE_SWEPT if self.info.resumed else commands.AS_IT_IS

    def _earlier_child(self, call: Call, target: Target) -> str:
        """The run that an attempt before a fresh start began for this call, if it is to go on."""
        journal, matcher = self.replay.journal, self.replay.matcher
        record = journal.children.get(call.key)
        if record is None and matcher is not None:
            candidate = matcher.candidate(call)
            if (
                isinstance(candidate, kinds.Ask)
                and candidate.key in journal.earlier
                and journal.policy_for(candidate) == "keep"
            ):
                matcher.claim(candidate.name, candidate.key)
                record = candidate
        return record.subject if record and "id" not in target.options else ""

    def _message(self, target: Target, args: Any, kwargs: Any, verb: str) -> tuple[Call, str]:
        if self._scope.maybe_forgotten:
            unawaited.check_variables(self.replay.loop)
        definition, me = target.definition, self.info
        plain = definition.signature.dump(args, kwargs)

        run_id = ""

        def command(call: Call) -> Command:
            nonlocal run_id
            journal = self.replay.journal
            earlier = self._earlier_child(call, target) if journal.children else ""
            rewind = journal.restarted.get(call.key)
            unique = self._scope.unique(f"{call.key} {rewind}" if rewind else call.key)
            run_id = earlier or run_id_for(target, unique[:24], me.id)
            reply = "" if verb == verbs.TELL else self._scope.ticket(call.key)
            watch, revive = verb == verbs.CALL, self._revive(call, run_id, bool(earlier))
            sender = me
            if self.replay.cancelled or self.replay.timed_out():
                sender = replace(me, options=me.options | {"cleanup": True})
            return message_command(
                self.registry, self.vault, target, run_id, (args, kwargs), plain, reply, sender,
                watch, revive, journal.twins.get(call.key),
            )  # fmt: skip

        def effect(commit: Commit, call: Call) -> None:
            if not (definition.system or me.system or target.options.get("root")):
                commit.adopt(me.id, run_id)
            if target.address is None:
                commit.children += 1
            if verb == verbs.CALL:
                commit.awaits(me.id, call.key, run_id)

        def identity(name: str) -> list[Any]:
            address = target.address
            if address is not None and name != definition.name:  # its class may be what was renamed
                address = f"{name.rpartition('.')[0]}/{address.partition('/')[2]}"
            return [name, verb, address, target.options.get("id"), plain]

        name, signature = "" if definition.system else definition.name, definition.signature
        while True:
            call = self._ask(identity(definition.name), verb, "", command, name, effect)
            if not (call.recorded and self._scope.is_for_other_defaults(call, signature)):
                break
        call.starts_run = not definition.system
        if call.starts_run and not call.recorded:
            call.about, call.passed = (
                run_id,
                self._scope.passed_defaults(signature, plain, args, kwargs),
            )
            if self.replay.unclaimed:
                call.former = self._scope.renamed(call, identity)
        if isinstance(record := self.replay.journal.issued.get(call.key), kinds.Ask):
            return call, run_id or record.subject
        return call, run_id

    async def call(self, target: Target, args: Any, kwargs: Any) -> Any:
        call, run_id = self._message(target, args, kwargs, verbs.CALL)
        try:
            reply = await self._answer(call, run_id, f"the run {run_id}")
        except BaseException as error:
            # A run that only this call knew of has nobody left to work for.
            options = target.options
            own = not ("id" in options or options.get("detach") or options.get("root"))
            given_up = isinstance(error, asyncio.CancelledError) and target.address is None
            outcome = self.replay.journal.outcomes.get(call.key)
            stuck = not call.cancelled and outcome is not None and outcome.name == REFUSED_DEADLOCK
            if own and (stuck or (given_up and not self.replay.cancelled)):
                self._post(["abandon", call.key], commands.cancel(run_id, "", False))
            raise
        return await self._value(reply, target.definition.signature.result, run_id)

    async def send(self, target: Target, args: Any, kwargs: Any) -> str:
        # Nothing can refuse a new task with an id of its own, so there is no answer to wait for.
        sure = target.address is None and "id" not in target.options
        call, run_id = self._message(target, args, kwargs, verbs.TELL if sure else verbs.SEND)
        if sure:
            self.replay.unsettled = True
        else:
            await self._answer(call, run_id)
        return run_id

    def tell(self, target: Target, args: Any) -> None:
        self._message(target, args, {}, verbs.TELL)

    def answer(self, tickets: Sequence[str], plain: Any) -> None:
        """One record serves for all the tickets."""
        payload = self.vault.seal(plain, "An answer")
        *others, last = (commands.answer(ticket, payload) for ticket in tickets)

        def effect(commit: Commit, call: Call) -> None:
            for command in others:
                commit.post(command)

        self._ask(["answer", tickets[0]], verbs.TELL, "", lambda _: last, effect=effect)

    def _post(self, identity: Any, command: Command) -> None:
        self._ask(identity, verbs.TELL, "", lambda _: command)

    async def result(self, run_id: str, codec: Codec) -> Any:
        value, failure = await self.outcome(run_id, codec)
        if failure is not None:
            raise failure
        return value

    async def outcome(self, run_id: str, codec: Codec) -> tuple[Any, BaseException | None]:
        call = self._ask(
            ["watch", run_id],
            verbs.WATCH,
            run_id,
            lambda call: commands.watch(
                run_id, self._scope.ticket(call.key), self._revive(call, run_id)
            ),
            effect=lambda commit, call: commit.awaits(self.info.id, call.key, run_id),
        )
        reply = await self._answer(
            call, run_id, f"the run {run_id}", ("ok", PHASE_DONE, PHASE_FAILED)
        )
        if reply.name == PHASE_FAILED:
            return None, self._error(reply, call, run_id)
        return await self._value(reply, codec, run_id), None

    async def signal(self, run_id: str, name: str, plain: Any) -> None:
        def command(call: Call) -> Command:
            payload = self.vault.seal(plain, f"The signal {name}")
            return commands.signal(run_id, self._scope.ticket(call.key), name, payload)

        identity = ["signal", run_id, name, plain]
        await self._answer(
            self._ask(identity, verbs.SIGNAL, run_id, command, f"signal {name}"), run_id
        )

    async def _order(
        self, name: str, make: Callable[..., Command], subject: str, *args: Any
    ) -> None:
        """The `name` goes into the call's key, so it is part of the stored format."""

        def command(call: Call) -> Command:
            return make(subject, self._scope.ticket(call.key), *args)

        identity = [name, subject, *args]
        await self._answer(self._ask(identity, verbs.ORDER, subject, command), subject)

    async def order(self, make: Callable[..., Command], subject: str, *args: Any) -> None:
        await self._order(make.__name__, make, subject, *args)

    async def cancel(self, run_id: str, force: bool) -> None:
        await self._order("cancel", commands.cancel, run_id, force)

    async def resume(self, run_id: str, on_divergence: str, fresh: bool) -> None:
        await self._order("resume", commands.resume, run_id, on_divergence, fresh)

    async def delete_run(self, run_id: str) -> None:
        await self._order("delete_run", commands.delete_run, run_id)

    async def delete_actor(self, address: str) -> None:
        await self._order("delete_actor", commands.delete_actor, address)

    def system_command(self, target: Target, key: str, *args: Any) -> Command:
        """A message for a system actor. A resumed run that asks again sends a new one."""
        if command := bundle_command(self.vault, target, args):
            return command
        run_id = run_id_for(
            target, self._scope.unique(f"{key} {self.info.mail} {target.definition.name}")[:24]
        )
        plain = target.definition.signature.dump(args, {})
        return message_command(self.registry, self.vault, target, run_id, (args, {}), plain, "")

    @asynccontextmanager
    async def hold(
        self, what: str, request: Target, release: Target, args: Any
    ) -> AsyncIterator[Any]:
        def prepare(hold: Hold) -> None:
            hold.request(request, hold.reply_address, *args)
            hold.on_release(release, hold.reply_address)

        identity = ["hold", request.address, request.definition.signature.dump(("", *args), {})]
        async with self.request_hold(identity, request.address or "", prepare).held(what) as value:
            yield value

    def request_hold(self, identity: Any, address: str, prepare: Callable[[Hold], None]) -> Hold:
        hold = _Hold(self, self._scope)

        def command(call: Call) -> Command:
            hold.call = call
            prepare(hold)
            if hold.command is None:
                raise InvalidArguments("A hold has nothing to ask. Call request() in its prepare.")
            call.label = hold.label
            return hold.command

        hold.call = self._ask(identity, verbs.HOLD, address, command, effect=hold.write)
        if isinstance(record := self.replay.journal.issued.get(hold.key), kinds.Ask):
            hold.label = self.vault.show_arguments(record.shown)
        return hold

    @asynccontextmanager
    async def held(self, call: Call, what: str) -> AsyncIterator[Any]:
        """Wait for the answer to a hold's request, and post its release on leaving."""
        me, replay = self.info.id, self.replay

        def release(commit: Commit) -> None:
            commit.run_finalizer(me, call.key, False)
            replay.holds.discard(call)

        replay.holds |= {call}
        try:
            yield self.vault.open((await self._answer(call, me, what)).payload)
        finally:
            if not replay.loop.closed:
                mark = replay.mark(verbs.RELEASE + call.key, "", None, release)
                mark.releases = call
                if mark.recorded:
                    replay.holds.discard(call)


class _Hold:
    """One request of a handler's. `Hold` in model/context.py says what each method does."""

    call: Call

    def __init__(self, messenger: Messenger, scope: Scope) -> None:
        self._messenger, self._scope, self._run = messenger, scope, scope.info.id
        self._writes: list[Callable[[Commit], object]] = []
        self.command: Command | None = None
        self.label = ""

    @property
    def key(self) -> str:
        return self.call.key

    @property
    def reply_address(self) -> str:
        return self._scope.ticket(self.key)

    def _message(self, target: Target, args: tuple[object, ...], key: str) -> Command:
        return self._messenger.system_command(target, key or self.key, *args)

    def request(self, target: Target, *args: object, key: str = "") -> None:
        self.command = self._message(target, args, key)

    def on_release(self, target: Target, *args: object, key: str = "") -> None:
        self.add_finalizer(self.key, target, *args, key=key)

    def tell(self, target: Target, *args: object, key: str = "") -> None:
        command = self._message(target, args, key)
        self._writes.append(lambda commit: commit.post(command))

    def add_finalizer(self, name: str, target: Target, *args: object, key: str = "") -> None:
        command = self._message(target, args, key)
        self._writes.append(lambda commit: commit.add_finalizer(self._run, name, command, False))

    def emit(self, name: str, payload: bytes, tag: str | None = None) -> None:
        event = kinds.Event(self._run, f"{self.key}{verbs.SIDE}{name}", name, payload, tag=tag)
        self._writes.append(lambda commit: commit.append(event))

    def keep(self, payload: bytes) -> None:
        mark = kinds.Mark(
            self._run, f"{self.key}{verbs.SIDE}kept", self.label, payload, value="kept"
        )
        self._writes.append(lambda commit: commit.append(mark))

    def write(self, commit: Commit, call: Call) -> None:
        for write in self._writes:
            write(commit)

    def held(self, what: str) -> AbstractAsyncContextManager[Any]:
        return self._messenger.held(self.call, what)

    def blame(self, error: BaseException, timer: TimerHandle | None = None) -> BaseException:
        if isinstance(timer, Timer) and timer.call is not None:
            unwinding = self._scope.replay.unwinding
            error.__cause__ = unwinding.raising(
                TimeoutError(), timer.call.key, self.call.settled_at
            )
        return self._scope.blamed(error, self.call)
