"""One run's turn in its actor: starting its handler, and writing how it ends."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from perdure_actors.model import propagation
from perdure_actors.model.context import current
from perdure_actors.model.definitions import Definition, Registry
from perdure_actors.model.hooks import RunInfo
from perdure_actors.replay.context import Continued, RunContext
from perdure_actors.replay.core import Replay
from perdure_actors.replay.journal import Journal
from perdure_actors.replay.live_state import LiveState
from perdure_actors.replay.sandbox import logs, sharing, unawaited
from perdure_actors.replay.scope import Scope
from perdure_streams.codec.exceptions import dump_exception
from perdure_streams.errors import LimitExceeded, PerdureError
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.constants import PHASE_CANCELLED, PHASE_DONE, PHASE_FAILED
from perdure_streams.protocol.entries import Entry, Patch
from perdure_streams.protocol.limits import MIB, PAYLOAD_BYTES, TAKEN_OUTCOME_BYTES
from perdure_streams.vault import Vault

log = logging.getLogger("perdure")

_FOREIGN_LOOP = ("attached to a different loop", "is bound to a different event loop")


def sealed_failure(vault: Vault, error: BaseException) -> bytes:
    try:
        what = f"The exception {type(error).__name__}"
        return vault.seal(dump_exception(error), what, PAYLOAD_BYTES)
    except LimitExceeded as refusal:
        return vault.seal(dump_exception(refusal), "An exception")


def write_end(
    commit: Commit,
    run: str,
    mail: int,
    phase: str,
    payload: bytes = b"",
) -> None:
    """End a run without its code."""
    commit.finish(run, commit.append(kinds.End(run, str(mail), phase, payload, void=[])), phase)


class Execution:
    """One turn of a run on this worker: it calls the handler, and writes how the run ends."""

    __slots__ = (
        "_error", "_live_state", "_start", "_timed_out", "_value", "_vault", "context",
        "definition", "info", "mail", "replay", "unstarted",
    )  # fmt: skip

    def __init__(
        self,
        registry: Registry,
        vault: Vault,
        definition: Definition,
        address: str,
        incarnation: str,
        mail: Entry,
        journal: Journal,
        live_state: LiveState | None,
        now: int,
        seen: int,
        known: int = 0,
        children: dict[str, list[str]] | None = None,
    ) -> None:
        """Raises `Unreadable` if the handler no longer takes the message's arguments.

        `seen` is how far the stream has been read, and `known` how far its last owner had.
        `children` is for `Journal.keep_children`, when the run is about to start over.
        """
        assert journal.message is not None
        arguments = definition.signature.load(vault.open(journal.message.payload))
        self.mail, self.definition, self._vault, self._live_state = (
            mail,
            definition,
            vault,
            live_state,
        )
        start = journal.start
        started, horizon = (
            (int(start.started), int(start.seen)) if start else (max(now, mail.time), seen)
        )
        self._start: kinds.Start | None = None
        if journal.last_start < mail.seq:
            version = journal.rules.version
            self._start = kinds.Start(
                mail.run, "", definition.name, b"", 0, 0, started, horizon, version
            )
            if start is None and journal.children:
                journal.keep_children(children or {})
                self._start.children = children
        resumed, options = type(mail) is kinds.Resume, journal.message.options or {}
        if definition.pinned or journal.version is not None or "version" in options:
            options = self._pin(journal, options, registry.version)
        self.info = RunInfo(
            mail.run,
            definition.name,
            address,
            options,
            mail.time,
            started,
            definition.system,
            resumed,
            mail.seq,
            definition.registry is not None,
            vault,
        )
        replay = self.replay = Replay(mail.run, journal, registry, vault, started, horizon, known)
        scope = Scope(registry, vault, definition, self.info, replay, incarnation, live_state)
        self.context = RunContext(scope, live_state)
        self._value: Any = None
        self._error: BaseException | None = None
        self._timed_out = False
        self.unstarted = True
        variables = replay.loop.variables
        if propagation.OPTION in self.info.options:
            variables.run(registry.propagation.restore, self.info.options, vault)
        for hook in registry.hooks.run_loading if self.info.of_app else ():
            variables.run(hook, self.info)
        variables.run(current.set, self.context)
        replay.root = replay.loop.create_task(self._main(*arguments), context=variables)

    def _pin(self, journal: Journal, options: dict[str, Any], own: str | None) -> dict[str, Any]:
        """The options with the run's version, which its children and next generation get too."""
        if journal.version is None and self._start is not None:
            journal.version = self._start.version = own
        options = {name: value for name, value in options.items() if name != "version"}
        return options | {"version": journal.version} if journal.version else options

    async def _main(self, args: Any, kwargs: Any) -> None:
        if self._live_state is not None:
            args = (self._live_state.instance, *args)
        try:
            if (timeout := self.info.options.get("timeout")) is None:
                self._value = await self.definition.fn(*args, **kwargs)
            else:
                self._value = await self._within(timeout, args, kwargs)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._error = _ungrouped(error)

    async def _within(self, timeout: float, args: Any, kwargs: Any) -> Any:
        scope = asyncio.timeout(timeout)
        self.replay.timed_out = scope.expired
        try:
            async with scope:
                return await self.definition.fn(*args, **kwargs)
        except TimeoutError as error:
            if scope.expired():
                self._timed_out = True
                error.args = (
                    f"The run {self.info.id} took longer than its timeout, {timeout:g} s.",
                )
            raise

    def advance(self, commit: Commit) -> None:
        self.unstarted = False
        if self._start is None:
            self.replay.advance(commit)
            return
        start, self._start = self._start, None
        position = commit.append(start)
        self.replay.advance(commit)
        # A run that is over at once, having done nothing else, needs only its end.
        nothing_else = len(commit.entries) == position + 1 and not self.replay.has_unissued
        if nothing_else and self.done and self._error is None and not self.replay.drained:
            commit.entries.pop()
            self.info.instant = True
        elif start.version:
            commit.version(self.info.id, start.version)

    @property
    def done(self) -> bool:
        replay = self.replay
        return (replay.root is not None and replay.root.done()) or replay.loop.fault is not None

    @property
    def ends_on_a_drain(self) -> bool:
        """Whether the handler has returned, and has drained signals since it last woke."""
        return bool(self.replay.drained) and self._error is None and self.replay.loop.fault is None

    def missed_signals(self, seen: int) -> list[Entry]:
        """For each such drain that more signals have followed, the record that it sees them."""
        signals = self.replay.journal.signals
        return [
            kinds.Drained(self.info.id, str(number), name, seen=seen)
            for name, (number, limit) in self.replay.drained.items()
            if (unread := signals.get(name)) and unread[-1].seq > limit
        ]

    @property
    def forced(self) -> bool:
        interrupts = self.replay.journal.interrupts
        return bool(interrupts) and interrupts[-1].name == "force"

    def unload(self) -> None:
        if not self.done:
            logs.install()
        self.replay.close()
        self._error = None

    def fails_if_unloaded(self) -> bool:
        """Fail the run if all that it waits for is an event or a lock that it shares with others.

        Only unloading it shows that, so afterwards it must be ended or let go.
        """
        replay = self.replay
        if replay.waits or replay.working or not (primitives := replay.loop.waits_in()):
            return False
        self.unload()
        if sharing.any_outlives(primitives):
            replay.loop.fault = sharing.refusal()
        return replay.loop.fault is not None

    def end(self, commit: Commit, seen: int) -> bool:
        """Write the run's end. Returns whether the live state still holds the committed state."""
        try:
            return self._end(commit, seen)
        finally:
            self.replay.close()
            self._error = None

    def _end(self, commit: Commit, seen: int) -> bool:
        replay, live_state = self.replay, self._live_state
        error = replay.loop.fault or self._error
        replay.issue_the_rest(commit)
        replay.loop.shut()
        if type(error) is Continued and not replay.journal.cancelled:
            self._continue(commit, error.payload, seen)
            return True
        # An earlier execution may have committed state further on than this one got.
        outcomes = replay.journal.outcomes
        if live_state is not None and outcomes and f"commit.{self.context.commits + 1}" in outcomes:
            live_state.adrift = True
        if error is None:
            try:
                self._succeed(commit, seen)
                if replay.to_start:
                    unawaited.report_left_behind(self.definition.name, replay.to_start)
                return True
            except PerdureError as refusal:
                error = refusal
        stopped = isinstance(error, Continued | asyncio.CancelledError) and replay.journal.cancelled
        self._fail(commit, None if stopped else _explained(error), seen)
        if live_state is not None:
            live_state.rollback()
        return live_state is None or not live_state.adrift

    def _succeed(self, commit: Commit, seen: int) -> None:
        name, journal = self.definition.name, self.replay.journal
        plain = self.definition.signature.result.dump(self._value, f"the result of {name}")
        payload = self._vault.seal(plain, f"The result of {name}")
        if journal.taken:
            self._check_copies(payload, f"The result of {name}")
        patch = self._live_state.patch() if self._live_state is not None else None
        run, unread = self.info.id, journal.unread() if journal.signals else {}
        given = self.context.inbox.given if self.context.inbox else 0
        if given < len(journal.taken):
            commit.give_back(run, given)
        end = kinds.End(run, str(self.mail.seq), PHASE_DONE, payload, 0, 0, patch, [], seen, unread)
        commit.finish(run, commit.append(end), PHASE_DONE, "changed" if patch else "")

    def _fail(self, commit: Commit, error: BaseException | None, seen: int) -> None:
        replay, run = self.replay, self.info.id
        self.info.error = error
        void, compensated = replay.unwinding.verdict(error, replay.calls(), replay.journal)
        compensated = compensated or replay.journal.outlived_a_hold(
            void, {c.key for c in replay.calls()}
        )
        phase, payload = (
            (PHASE_FAILED, sealed_failure(self._vault, error)) if error else (PHASE_CANCELLED, b"")
        )
        try:
            self._check_copies(payload, "The exception")
        except LimitExceeded as refusal:
            payload = sealed_failure(self._vault, refusal)
        patch = self._keep_state(commit) if self.definition.keeps_state else None
        unread = replay.journal.unread()
        end = kinds.End(run, str(self.mail.seq), phase, payload, 0, 0, patch, void, seen, unread)
        position = commit.append(end)
        if patch:
            commit.kept(run, position)
        commit.finish(run, position, phase, "spent" if compensated else "")
        if error is None or self._timed_out:
            commit.cancel_children(run, "all")

    def _check_copies(self, payload: bytes, what: str) -> None:
        """Each run that this one has taken gets a copy of its outcome."""
        if (copies := len(self.replay.journal.taken)) * len(payload) > TAKEN_OUTCOME_BYTES:
            raise LimitExceeded(
                f"{what} is {len(payload):,} bytes, and the {copies:,} messages that the run has "
                f"taken would each get a copy, which is over {TAKEN_OUTCOME_BYTES // MIB} MiB in "
                "all. Return less, or take fewer with take_messages(limit=)."
            )

    def _keep_state(self, commit: Commit) -> Patch | None:
        """The changes of a run that has failed, unless they cannot be stored."""
        assert self._live_state is not None
        try:
            patch, undo = self._live_state.patch_and_undo()
        except PerdureError as error:
            log.error("The run %r keeps none of its changes. %s", self.info.id, error)
            return None
        if patch:
            commit.append(kinds.Undo(self.info.id, payload=undo, version=patch[0]))
        return patch

    def _continue(self, commit: Commit, payload: bytes, seen: int) -> None:
        unread = self.replay.journal.unread()
        run, mail = self.info, str(self.mail.seq)
        entry = kinds.Continue(
            run.id, mail, run.name, payload, options=run.options, seen=seen, unread=unread
        )
        commit.renew(self.info.id, commit.append(entry), min([seen + 1, *unread.values()]))


def _ungrouped(error: BaseException) -> BaseException:
    """A task group wraps even the exception with which its block continues as new."""
    inner = error
    while isinstance(inner, BaseExceptionGroup) and len(inner.exceptions) == 1:
        inner = inner.exceptions[0]
    return inner if isinstance(inner, Continued) else error


def _explained(error: BaseException) -> BaseException:
    """What the run's caller is told. It is always an ordinary exception."""
    if not isinstance(error, Exception):
        better = RuntimeError(f"The handler raised {type(error).__name__}, and was not cancelled.")
        better.__cause__ = error
        return better
    # Python says this only in words, which an error of the user's may share. So it gets a note.
    if type(error) is RuntimeError and str(error).endswith(_FOREIGN_LOOP):
        error.add_note(
            "perdure: the handler awaited something that belongs to another event loop, such as "
            "a client made outside the handler. Use it in a step."
        )
    elif isinstance(error, AttributeError) and isinstance(error.obj, Coroutine):
        error.add_note("perdure: a call's result is a coroutine until you put `await` before it.")
    return error
