"""Running steps: middleware, attempts, timeouts, retries, and recording the outcome."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from contextvars import copy_context
from functools import partial
from typing import Any, NoReturn

from perdure_actors.api.steps import Step, StepInfo, running_step
from perdure_actors.arguments.capture import captured_from, with_requests
from perdure_actors.durations import milliseconds
from perdure_actors.errors import NotDurable
from perdure_actors.model.context import current
from perdure_actors.model.hooks import RunInfo
from perdure_actors.replay.call import Call
from perdure_actors.replay.divergence import possible_repeat
from perdure_actors.replay.execution import Execution, sealed_failure
from perdure_actors.worker.interfaces import Holder
from perdure_actors.worker.nested import NESTED, NestedAttempt
from perdure_actors.worker.output import StepOutput
from perdure_actors.worker.step_errors import as_exception, is_for_the_process
from perdure_actors.worker.step_link import Postponed, StepLink
from perdure_streams.codec.codec import codec_for
from perdure_streams.codec.packing import pack
from perdure_streams.errors import PerdureError
from perdure_streams.process import clock, forks
from perdure_streams.process.tasks import start_task
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.limits import check_size

log = logging.getLogger("perdure")

MEMORY_WAIT_SECONDS = 0.5
BLOCKED_SECONDS = 5.0
# No worker is taken for dead this soon after it was last heard. A server that takes longer to
# answer must not keep a step from ever starting, so the time grows with each answer that is late.
SURE_SECONDS, SURE_GROWTH = 0.25, 1.5


def record_stop(commit: Commit, run: str, call: Call, absorbed: bool) -> None:
    """Let the await of a cancelled step end, if it waits for that."""
    if call.stop is not None and not call.stop.recorded:
        call.stop.recorded = True
        commit.append(kinds.Stopped(run, call.stop.key, call.name, absorbed=absorbed))


class StepRunner(StepInfo):
    """Takes one call of a step through all its attempts. It is the `Attempt` of middleware."""

    __slots__ = (
        "_absorbed", "_activation", "_attempts", "_began", "_entered", "_execution", "_in_thread",
        "_inner_threads", "_interrupted", "_lingering", "_once", "_once_steps", "_recorded",
        "_reports", "_requests", "_streamed", "_sure_for", "_task", "_variables", "args", "attempt",
        "call", "fault", "kwargs", "result", "run", "started", "step", "stopped", "worker",
    )  # fmt: skip

    run: RunInfo
    nested = False

    def __init__(self, activation: Holder, execution: Execution, call: Call) -> None:
        assert call.step is not None
        self.step: Step[..., Any] = call.step
        self.call, self.run, self.worker = call, execution.info, activation.worker
        self.attempt, self._variables, self.fault = 1, call.variables, None
        self._activation, self._execution = activation, execution
        self._attempts = activation.attempts
        #: The step's own copies of its arguments.
        self.args, self.kwargs = call.payload
        #: Whether the body of the current attempt has begun.
        self.started = False
        self.result: Any = None
        self._reports: StepOutput | None = None
        self._began, self._sure_for = 0, SURE_SECONDS
        #: The number of the commit that made it at-most-once, if one has.
        self._once = 0
        #: The at-most-once steps that have begun in this call: its own, or steps that it awaits.
        self._once_steps: tuple[str, ...] = ()
        #: The threads of the plain def steps that its body has awaited.
        self._inner_threads: set[Future[None]] | None = None
        #: Whether a cancel has been thrown into the body, and whether the body then had an outcome.
        self._interrupted = self._absorbed = False
        self._recorded = self.stopped = self._in_thread = self._streamed = self._lingering = False
        activation.attempts.starting += 1
        self._task: asyncio.Task[None] | None = self._start(first=True)

    @property
    def _link(self) -> StepLink:
        """Made when it is needed, which for most steps is never."""
        return StepLink(self._activation, self._execution, self.call, self.attempt)

    # For the step's body, and for middleware.

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def shown(self) -> str:
        return self.worker.store.vault.sanitizer.preview(self.call.excerpt)

    @property
    def arguments(self) -> dict[str, Any]:
        return self.step.signature.by_name(self.args, self.kwargs)

    @property
    def cleaning_up(self) -> bool:
        return self._link.cleaning_up

    @property
    def may_have_permit(self) -> bool:
        has_asked = self.call.key in self._execution.replay.journal.side_holds
        return has_asked and self.step.limit is not None

    @property
    def under_way(self) -> bool:
        return self._link.under_way

    @property
    def idempotency_key(self) -> str:
        return self._execution.context.scope.idempotency_key(self.call.key)

    def stream(self, text: str) -> None:
        (self._reports or self._report()).stream(text)

    def flush(self) -> None:
        if self._reports is not None:
            self._reports.flush()

    def usage(self, input_tokens: int = 0, output_tokens: int = 0, cost: float = 0.0) -> None:
        self._report().usage(input_tokens, output_tokens, cost)

    def note_request(self, describe: Callable[[], Mapping[str, object]]) -> None:
        if self.step.transcript:
            lists = self._execution.context.scope.last_lists
            self._requests.append(captured_from(describe, (), {}, lists))

    def _report(self) -> StepOutput:
        if self._reports is None:
            self._reports = StepOutput(self._link)
        return self._reports

    def hold(
        self, what: str, request: Any, release: Any, *args: object
    ) -> AbstractAsyncContextManager[tuple[str, Any]]:
        return self._link.hold(what, request, release, *args)

    async def share(self) -> tuple[float, int | None]:
        return await self._link.share()

    def tell(self, call: Any, *args: object) -> None:
        self._link.tell(call, *args)

    def postpone(self, what: str, version: int, until: int) -> NoReturn:
        if self.run.project is None or self.started:
            raise NotDurable("Only a step that has a project, and has not begun, can be postponed.")
        raise Postponed(what, version, until)

    # Running it.

    def stop(self) -> None:
        self.stopped = True
        if self._in_thread:
            self._let_the_handler_go()
        elif self._task is not None and self._entered:
            self._interrupted = self.started
            self._task.cancel()

    def _let_the_handler_go(self) -> None:
        """Its thread cannot be stopped. Only a cancelled run's handler waits for it to return."""
        replay = self._execution.replay
        if not self.started:  # it waits for a thread, and will now do nothing in it
            record_stop(self._link.commit, self.run.id, self.call, False)
        elif self._recorded or not replay.cancelled:
            record_stop(self._link.commit, self.run.id, self.call, self._absorbed)
        if not self._lingering:
            self._lingering = True
            self._attempts.lingering += 1
            if self.started:
                replay.lingering |= {self.call}

    def _start(self, first: bool) -> asyncio.Task[None]:
        """Each attempt has a task of its own, and so sees no variable that an earlier one set."""
        self._entered = False
        self._requests: list[dict[str, Any]] = []
        task = start_task(self.drive(first), self._variables.copy(), self.worker.loop)
        self.worker.steps.add(task)
        return task

    async def drive(self, first: bool) -> None:
        running_step.set(self)
        current.set(self.worker.client)
        self._entered, again = True, False
        try:
            if self.call.stand_in is not None:
                await self._stand_in(self.call.stand_in)
            elif not self.stopped and (not first or self._pick_up()):
                error = await self._attempt_once()
                again = error is not None and self._fail(error)
        except Postponed as postponed:
            with suppress(asyncio.CancelledError):
                await self._link.postpone(postponed)
                again = True
        except asyncio.CancelledError:
            if not self.stopped and not self.worker.draining:
                self._record(False, RuntimeError(f"The step {self.step.name} cancelled itself."))
        finally:
            self.worker.steps.discard(self._task)
            self._task = self._start(first=False) if again else None
            if not again:
                self._attempts.starting -= 1
                self._attempts.finished(self)
                if self.stopped:
                    record_stop(self._link.commit, self.run.id, self.call, self._absorbed)
                self._activation.step_ended(self._recorded and not self.stopped)

    async def _stand_in(self, payload: bytes) -> None:
        """Record a fork's `result` as the outcome. No body runs, so it has had no attempt."""
        step, self.attempt = self.step, 0
        try:
            value = codec_for(Any).load(self.worker.store.vault.open(payload), "the fork's result")
            if step.stand_in is None:
                self._record(True, step.signature.as_result(value))
            else:
                self._record(True, await step.stand_in(value, *self.args, **self.kwargs))
        except Exception as error:
            self._record(False, error)

    def _pick_up(self) -> bool:
        """Go on from where earlier owners left the call. Returns whether to attempt it."""
        journal, key = self._execution.replay.journal, self.call.key
        if key in journal.issued:
            self._record(
                False, self.step.unknown_outcome("it was cut short, as when its worker stops")
            )
            return False
        if key in journal.retries:
            self.attempt = journal.retries[key].attempt + 1
        self._streamed = key in journal.streamed
        for side in journal.side_holds.get(key, ()):
            if NESTED in side:
                self._link.commit.run_finalizer(self.run.id, side, True)
        return True

    def _fail(self, error: Exception) -> bool:
        """Record an attempt's error. Returns whether to make another."""
        if self._recorded or self.stopped:
            if self._interrupted or self._once:
                self._record(False, error)
            return False
        delay = self._retry_delay(error)
        if self._once and self.step.retry is not None:
            error.add_note(
                "perdure: it was not tried again, as it had called an at_most_once step."
            )
        self._record(False, error, delay)
        if delay is None:
            return False
        self._streamed = self._reports is not None and self._reports.streamed
        self._reports = None
        self.args, self.kwargs = self.step.signature.copy(*self.call.payload)
        return True

    async def _attempt_once(self) -> Exception | None:
        """Records success, and a refusal by middleware. Returns any other error."""
        step, admitted, self.started = self.step, False, False
        raised: BaseException | None = None
        if self.attempt > 1:
            await self._link.wait(self._link.side_key("retry"), f"another attempt at {step.name}")
        elif step.retry is not None:
            self.args, self.kwargs = step.signature.copy(self.args, self.kwargs)
        if self.call.key in self._execution.replay.journal.side_holds:
            await self._link.go_on_waiting()
        if self._streamed:
            self._link.commit.append(kinds.Reset(*self._link.place))
        hooks = self.worker.hooks.around_step if self.run.of_app else ()
        try:
            limit = None if step.limit is None else step.limit.around_step(self)
            blocks = []
            for hook in hooks:
                if (block := hook(self)) is not None:
                    blocks.append(block)
            if limit is None and not blocks:
                admitted = True
                await self._execute()
            else:
                async with AsyncExitStack() as stack:
                    if limit is not None:
                        await stack.enter_async_context(limit)
                    if blocks:  # or what they check or time would be from before a wait for a slot
                        await self.cleared()
                    for block in blocks:
                        await stack.enter_async_context(block)
                    admitted = True
                    try:
                        await self._execute()
                    except BaseException as error:
                        raised = error
                        raise
                if raised is not None:  # middleware cannot swallow it: there is no result to give
                    raise raised
        except BaseException as error:
            forks.end_if_child(self.worker.pid, error)
            if isinstance(error, asyncio.CancelledError | Postponed) or is_for_the_process(
                error, self._task
            ):
                raise
            if admitted and raised is None and self._recorded and (limit or blocks):
                log.exception(
                    "Middleware failed after the step %s, whose outcome stands.", self.name
                )
            elif admitted:
                return as_exception(error, self.name)
            else:
                self._record(False, as_exception(error, self.name))
        return None

    async def cleared(self) -> None:
        """Wait until the body may start."""
        while (obstacle := self._obstacle()) is not None:
            await obstacle

    def _obstacle(self) -> Awaitable[object] | None:
        """The body needs a slot, a sure lease, and all that it depends on to be durable."""
        activation, worker = self._activation, self.worker
        committer = activation.committer
        if worker.draining or not activation.slot.held:
            return self._link.step_aside(self._attempts.await_slot)
        if committer.answered_to < activation.barrier:
            return committer.durable(activation.barrier)
        if committer.batcher.memory_full:
            return self._look_again_later()
        age = clock.uptime() - committer.confirmed
        if age > self._sure_for or age > worker.lease / 2:
            # A worker that was frozen may have lost the actor, and the step been run since.
            self._sure_for *= SURE_GROWTH
            return committer.durable(committer.building)
        return None

    async def _look_again_later(self) -> None:
        await asyncio.sleep(MEMORY_WAIT_SECONDS)
        await self._activation.committer.durable(self._activation.committer.building)

    async def _execute(self) -> None:
        step, attempts, committer = self.step, self._attempts, self._activation.committer
        if (obstacle := self._obstacle()) is not None:
            await obstacle
            await self.cleared()
        attempts.running += 1
        self._sure_for = SURE_SECONDS
        try:
            # The estimate of the server's time may lag.
            self._began = max(committer.batcher.now(), self._execution.replay.time)
            if step.at_most_once:
                await self._begin_once(step)
            self.result = await self._body()
            self._record(True, self.result)
        except (Exception, asyncio.CancelledError) as error:
            await self._outlast_inner_threads(error)
            raise
        else:
            if self._inner_threads:
                await self._outlast_inner_threads(None)
        finally:
            attempts.running -= 1
            if self._lingering:
                self._lingering = False
                attempts.lingering -= 1
                self._execution.replay.thread_returned(self.call)
                self._activation.wake()
            if self._reports is not None:
                self._reports.close()

    async def _begin_once(self, step: Step[..., Any]) -> None:
        """Commit the record that keeps the call from being started again."""
        committer, call, replay = self._activation.committer, self.call, self._execution.replay
        if step.name not in self._once_steps:
            if policy := (replay.unclaimed_once() or {}).get(step.name):
                if policy == "keep":
                    raise step.unknown_outcome("an attempt before a fresh start called it")
                replay.divergence, self.stopped = possible_repeat(step.name), True
                self._activation.wake()
                raise asyncio.CancelledError("the run is being parked")
            self._once, self._once_steps = committer.building, (*self._once_steps, step.name)
            shown = call.stored_excerpt(self.worker.store.vault)
            begun = kinds.Begun(*self._link.place, shown=shown, origin=call.origin, step=step.name)
            begun.effect, begun.passed = call.effect or None, call.passed
            self._link.commit.append(begun)
            if "parent" in self.run.options or "root" in self.run.options:
                self._link.commit.once(self.run.id, step.name)
        await committer.durable(self._once)

    async def never_again(self, step: Step[..., Any]) -> None:
        if self._recorded:
            if self._in_thread and not self._once:
                raise self.timeout_error()  # that is on record, so a resume would run it again
            return
        # A plain def step calls another from an event loop of its own.
        begun = asyncio.run_coroutine_threadsafe(self._become_once(step), self.worker.loop)
        waiter = asyncio.wrap_future(begun)
        await asyncio.wait([waiter], timeout=BLOCKED_SECONDS)
        if not self._once and waiter.cancel():
            raise NotDurable(
                f"The step {self.step.name} blocks its worker while another thread calls an "
                "at_most_once step, whose start cannot be recorded meanwhile. Await that step."
            )
        await waiter

    @asynccontextmanager
    async def limited(self, step: Step[..., Any], args: Any, kwargs: Any) -> AsyncIterator[None]:
        assert step.limit is not None
        nested = NestedAttempt(self._link, self._activation, self._execution, step, args, kwargs)
        # A task that the step has left behind belongs to no run.
        hold = step.limit.around_step(nested) if self._task is not None else None
        async with hold or nullcontext():
            nested.started = True
            yield

    def outlast(self, thread: "Future[None]") -> bool:
        threads = self._inner_threads = self._inner_threads or set()
        threads.add(thread)
        thread.add_done_callback(threads.discard)
        return self._task is not None

    async def _outlast_inner_threads(self, error: BaseException | None) -> None:
        if (threads := list(self._inner_threads or ())) and not self.worker.draining:
            await self._outlast([*map(asyncio.wrap_future, threads)], error)

    async def _outlast(
        self, threads: list[asyncio.Future[Any]], error: BaseException | None
    ) -> None:
        """Keep the slot and the permits, and hold back a retry, until these threads return."""
        limited = self.step.limit is not None and not self._in_thread
        self._in_thread = True
        self._attempts.holding += limited
        try:
            if (
                isinstance(error, Exception)
                and not self.stopped
                and self._retry_delay(error) is None
            ):
                self._record(False, error)
            if self._recorded or self.stopped:
                self._let_the_handler_go()
            await asyncio.wait(threads)
        finally:
            self._in_thread = False
            self._attempts.holding -= limited

    async def _become_once(self, step: Step[..., Any]) -> None:
        await self._begin_once(step)
        if self._activation.execution is not self._execution:  # the record may have gone nowhere
            self.worker.complain(
                f"{self.step.name} called an at_most_once step after its run had ended or moved. "
                "That step was not started."
            )
            raise asyncio.CancelledError

    def _body(self) -> Awaitable[Any]:
        step = self.step
        fn = self.worker.stand_ins.get(step, step.fn)
        if not (step.is_async if fn is step.fn else inspect.iscoroutinefunction(fn)):
            return self._in_a_thread(fn)
        self.started = True
        body: Awaitable[Any] = fn(*self.args, **self.kwargs)
        return body if step.timeout is None else self._timed(body)

    async def _timed(self, body: Any) -> Any:
        scope = asyncio.timeout(self.step.timeout)
        try:
            async with scope:
                return await body
        except TimeoutError:
            if scope.expired():
                raise self.timeout_error() from None
            raise

    async def _in_a_thread(self, fn: Any) -> Any:
        """A thread cannot be interrupted, so this lasts as long as it does, timeout or not."""
        self._in_thread, limited = True, self.step.limit is not None
        self._attempts.holding += limited
        try:
            work = partial(copy_context().run, self._call_in_thread, fn)
            announce = self.step.timeout is not None
            started, outcome = self.worker.threads.submit(work, announce, self._link.place_in_line)
            if started is not None:
                await started
                if not (await asyncio.wait([outcome], timeout=self.step.timeout))[0]:
                    await self._outlast([outcome], self.timeout_error())
                    raise self.timeout_error()  # it may have become at-most-once meanwhile
            value, raised = await outcome
        finally:
            self._in_thread = False
            self._attempts.holding -= limited
        if raised is not None:
            raise as_exception(raised, self.name)
        # It may be a plain wrapper around an async function.
        return await self._timed(value) if inspect.isawaitable(value) else value

    def _call_in_thread(self, fn: Any) -> Any:
        # It may be cancelled while it waits for a thread. In this order, either this sees that
        # `stop` has been called, or `stop` sees that this has started.
        self.started = True
        if self.stopped:
            self.started = False
            return None
        return fn(*self.args, **self.kwargs)

    def timeout_error(self) -> Exception:
        reason = f"took longer than its timeout, {self.step.timeout:g} s"
        if self._once:
            return self.step.unknown_outcome("it " + reason)
        return TimeoutError(f"The step {self.step.name} {reason}.")

    def _retry_delay(self, error: Exception) -> float | None:
        return None if self._once else self.step.retry_delay(error, self.attempt)

    def _record(self, ok: bool, value: Any, retry_in: float | None = None) -> None:
        if self._recorded or (self.stopped and not self.started):
            return
        if self._interrupted:
            # As in asyncio, what a step makes of a cancel is what its await gives. If nothing
            # awaits it any more, a resume must not take that for the step's real outcome.
            if self.call.stop is None and not self._once:
                return
            self._absorbed = True
        step, vault = self.step, self.worker.store.vault
        if ok:
            try:
                if self.fault is not None:
                    raise self.fault
                packed = pack(value := step.signature.result.dump(value, step.what))
                if len(packed) > vault.payload_limit:
                    check_size(step.subject, len(packed), vault.payload_limit)
                payload = vault.seal_packed(packed)
                self.call.sealed = payload, packed
            except PerdureError as refusal:
                again = "" if self._once else ", and a resume will run it again"
                refusal.add_note(f"perdure: the step did run{again}.")
                ok, value = False, refusal
        if not ok:
            payload = sealed_failure(vault, value)
        activation, call = self._activation, self.call
        if call.arguments is not None and retry_in is None:
            self._link.transcribe(with_requests(call.arguments, self._requests))
        if self._reports is not None:
            self._reports.close(value if ok else None)
        # An outcome leaves as the attempt ends, which is at once unless a thread is still running.
        at_once = ok and not self._in_thread and activation.execution is self._execution
        commit = activation.committer.commit if at_once else self._link.commit
        entry = (kinds.Step if retry_in is None else kinds.Retry)(
            self.run.id, call.key, step.name, payload, 0, 0, ok, call.stored_excerpt(vault),
            self.attempt, self._began, call.origin, call.passed, call.arguments is None,
        )  # fmt: skip
        commit.append(entry)
        if retry_in is None:
            self._recorded = True
        else:
            self.attempt += 1
            commit.arm(self.run.id, self._link.side_key("retry"), milliseconds(retry_in))
        if activation.suspect:
            activation.made_progress()
