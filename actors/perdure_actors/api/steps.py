"""Steps: functions with side effects, whose outcomes are recorded."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload
from weakref import WeakSet

from anyio import to_thread

from perdure_actors.arguments.callables import CoroutineFunction, require_plain
from perdure_actors.arguments.signature import Signature
from perdure_actors.durations import Duration, seconds
from perdure_actors.errors import NonRetryable, NotDurable, OutcomeUnknown, RetryAfter
from perdure_actors.model.context import current
from perdure_actors.model.definitions import check_name
from perdure_actors.model.hooks import RunInfo, StepLimit
from perdure_actors.model.options import Retry
from perdure_actors.model.origins import origin_of
from perdure_streams.codec.packing import pack
from perdure_streams.errors import ConfigError, PerdureError
from perdure_streams.protocol.ids import random_id

P = ParamSpec("P")
R = TypeVar("R")
#: Whether to record a step's arguments, or a function of them that gives what to record.
Transcript = bool | Callable[..., Mapping[str, object]]

# How often a step with no retry policy may ask to be tried again.
UNPLANNED_ATTEMPTS = 25


class StepInfo:
    """The attempt in progress. This class itself serves a step that runs outside any handler."""

    #: A mistake in its body, which it fails with even if the body returns.
    fault: PerdureError | None = None
    run: RunInfo | None = None

    def __init__(self) -> None:
        #: Counts from 1.
        self.attempt = 1
        self._key = random_id()

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call, and different for every other call."""
        return self._key

    def stream(self, text: str) -> None:
        """Publish text as it is produced. Outside a run there is nobody to read it."""

    def usage(self, input_tokens: int = 0, output_tokens: int = 0, cost: float = 0.0) -> None:
        """Add to what the run has spent. Outside a run there is nothing to add to."""

    def note_request(self, describe: Callable[[], Mapping[str, object]]) -> None:
        """For adapters: add to the transcript a request that the step makes, from any thread."""

    async def never_again(self, step: "Step[..., Any]") -> None:
        """The step is about to call this at_most_once one, so it must not be repeated."""

    def limited(
        self, step: "Step[..., Any]", args: Any, kwargs: Any
    ) -> AbstractAsyncContextManager[object]:
        """What to hold while this step awaits one that has a limit."""
        return nullcontext()

    def outlast(self, thread: "Future[None]") -> bool:
        """This step starts a plain def step, whose thread a cancel cannot interrupt.

        Returns whether the attempt will wait for that thread, so that its await need not.
        """
        return False


#: The names of all the steps that this process has declared.
declared_steps: set[str] = set()
#: An adapter's record is a dict that names its form under this key. The form's function makes of
#: it the `result` that `run.steps()` gives, in a process that need not have the adapter's code.
RESULT_FORM = "perdure.form"
#: Those functions, by the names of their forms.
result_forms: dict[str, Callable[[dict[str, Any]], Any]] = {}
_by_name: "dict[str, WeakSet[Step[..., Any]]]" = {}
running_step: ContextVar[StepInfo | None] = ContextVar("perdure.step", default=None)


def steps_named(name: str) -> "list[Step[..., Any]]":
    return list(_by_name.get(name, ()))


def current_step() -> StepInfo:
    info = running_step.get()
    if info is None:
        raise NotDurable("current_step() works only inside a @step.")
    return info


class Step(CoroutineFunction, Generic[P, R]):
    """A function that `@step` has marked, with its options."""

    # `update_wrapper` fills the dict, which would slow every access to these.
    __slots__ = (
        "at_most_once", "constants", "effect", "fn", "identity", "is_async", "limit", "name",
        "origin", "packed_name", "retry", "signature", "stand_in", "stored_origin", "subject",
        "timeout", "transcript", "what",
    )  # fmt: skip

    def __init__(
        self,
        fn: Callable[P, Any],
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        at_most_once: bool = False,
        identity: Callable[..., object] | None = None,
        limit: StepLimit | None = None,
        effect: Callable[..., object] | None = None,
        transcript: Transcript = True,
        stand_in: Callable[..., Awaitable[Any]] | None = None,
    ) -> None:
        """`effect` is for adapters, whose `identity` has an id that a model makes anew each time.

        Like `identity` it is a function of the arguments. After a fresh start, a call gets the
        outcome of an earlier attempt's at-most-once call that had the same effect.

        `stand_in` is for adapters too. Given a fork's `result` and then the arguments, it gives
        what the step is to return.
        """
        if not callable(fn):
            raise ConfigError(f"@step got {fn!r}. Its options are keywords: @step(name=...).")
        update_wrapper(self, fn)
        self.fn = fn
        self.name = check_name("The name of a step", name or getattr(fn, "__name__", None))
        self.retry, self.at_most_once, self.limit = retry, at_most_once, limit
        self.identity, self.effect = identity, effect
        self.transcript, self.stand_in = transcript, stand_in
        what = f"The timeout of step {self.name}"
        self.timeout = None if timeout is None else seconds(timeout, what, positive=True)
        self.is_async = inspect.iscoroutinefunction(fn)
        self.signature = Signature(fn, self.name)
        #: How the canonical form of a call's identity starts: a list of two, and the name.
        self.packed_name = pack([self.name, None])[:-1]
        self.what = f"the result of step {self.name}"
        self.subject = f"The result of step {self.name}"
        self.origin, self.constants = origin_of(fn, self.name, late=current.get() is not None)
        #: The origin as it is stored, unless that has a variant.
        self.stored_origin = list(self.origin)
        self._check()
        declared_steps.add(self.name)
        _by_name.setdefault(self.name, WeakSet()).add(self)

    def _check(self) -> None:
        require_plain(self.identity, f"The identity of step {self.name}")
        require_plain(self.effect, f"The effect of step {self.name}")
        if not isinstance(self.transcript, bool):
            require_plain(self.transcript, f"The transcript of step {self.name}")
        if not (isinstance(self.transcript, bool) or callable(self.transcript)):
            problem = f"has transcript={self.transcript!r}. Give False, or a function"
        elif self.retry is not None and not isinstance(self.retry, Retry):
            problem = f"has retry={self.retry!r}. Use retry=Retry(attempts=...)"
        elif self.limit is not None and not hasattr(self.limit, "around_step"):
            problem = f"has limit={self.limit!r}. Give a Limit, like Limit('model', concurrency=5)"
        elif self.retry and self.at_most_once:
            problem = "has both retry and at_most_once, but a retry starts it twice. Keep one"
        elif inspect.isasyncgenfunction(self.fn) or inspect.isgeneratorfunction(self.fn):
            problem = "yields. Return one value, and stream text with current_step().stream()"
        elif self.identity is None and "self" in list(inspect.signature(self.fn).parameters)[:1]:
            problem = "is a method. Make it a function of the data it needs, or give it identity="
        else:
            return
        raise ConfigError(f"The step {self.name} {problem}.")

    def retry_delay(self, error: Exception, attempt: int) -> float | None:
        """The seconds until the attempt after this one, or None if there is to be none."""
        retry = self.retry
        most = retry.attempts if retry else UNPLANNED_ATTEMPTS
        if attempt >= most or isinstance(error, NonRetryable):
            return None
        if isinstance(error, RetryAfter):
            return error.seconds
        try:
            return retry.wait(attempt) if retry and retry.covers(error) else None
        except Exception as fault:
            said = f": {fault}" if isinstance(fault, ConfigError) else "."
            error.add_note(f"perdure: the test in Retry(on=) raised {type(fault).__name__}{said}")
            return None

    def unknown_outcome(self, reason: str) -> OutcomeUnknown:
        return OutcomeUnknown(
            f"Whether the step {self.name} took effect is unknown: {reason}. It will not be "
            "started again. Catch OutcomeUnknown, and find out in another step."
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        context: Any = current.get()
        if context is not None and context.in_handler:
            call: Coroutine[Any, Any, R] = context.step(self, args, kwargs)
        else:
            call = self.just_run(args, kwargs)
        # The warning about a forgotten await then names the step.
        call.__qualname__ = self.name  # type: ignore[attr-defined]
        return call

    async def just_run(self, args: Any, kwargs: Any) -> Any:
        info = running_step.get() or StepInfo()
        async with nullcontext() if self.limit is None else info.limited(self, args, kwargs):
            if self.at_most_once:
                await info.never_again(self)
            token = running_step.set(info)
            try:
                if self.is_async:
                    return await self.fn(*args, **kwargs)
                value = await _in_a_thread(info, partial(self.fn, *args, **kwargs))
                return await value if inspect.isawaitable(value) else value
            finally:
                running_step.reset(token)


async def _in_a_thread(info: StepInfo, work: Callable[[], R]) -> R | None:
    thread: Future[None] = Future()

    def run() -> R | None:
        if not thread.set_running_or_notify_cancel():
            return None
        try:
            return work()
        finally:
            thread.set_result(None)

    try:
        return await to_thread.run_sync(run, abandon_on_cancel=info.outlast(thread))
    finally:
        thread.cancel()  # if it has yet to start


class _Decorator(Protocol):
    """The type of `step(...)` with options."""

    @overload
    def __call__(self, fn: Callable[P, Awaitable[R]], /) -> Step[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Step[P, R]: ...


@overload
def step(fn: Callable[P, Awaitable[R]], /) -> Step[P, R]: ...
@overload
def step(fn: Callable[P, R], /) -> Step[P, R]: ...
@overload
def step(
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    at_most_once: bool = False,
    identity: Callable[..., object] | None = None,
    limit: StepLimit | None = None,
    effect: Callable[..., object] | None = None,
    transcript: Transcript = True,
    stand_in: Callable[..., Awaitable[Any]] | None = None,
) -> _Decorator: ...
def step(fn: Any = None, /, **options: Any) -> Any:
    """Record this function's outcome, so that replay returns it without calling the function."""
    return Step(fn, **options) if fn is not None else lambda fn: Step(fn, **options)
