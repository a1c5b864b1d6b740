"""Which calls a resume must forget: the failure that ended the run, and its wake."""

from collections.abc import Iterator

from perdure_actors.errors import NonRetryable, exception_chain
from perdure_actors.model.empties import EMPTY_DICT
from perdure_actors.replay.call import Call
from perdure_actors.replay.journal import CALL, SIGNAL, WATCH, Journal
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import PHASE_DONE, PHASE_FAILED


class Unwinding:
    """Notes which record each exception stands for, to find the cause if the run then fails."""

    __slots__ = ("_blame", "_cancelled_at", "_last_timer", "_timer_before")

    def __init__(self) -> None:
        # By the id of an exception: itself, how many calls preceded it, and its record's key.
        self._blame: dict[int, tuple[BaseException, int, str | None]] = EMPTY_DICT
        self._cancelled_at: int | None = None
        self._last_timer: Call | None = None
        self._timer_before: dict[int, Call | None] = EMPTY_DICT

    def called(self, call: Call, error: BaseException) -> None:
        """The call was made while this exception was being handled."""
        call.handling = True
        if id(error) not in self._blame:
            self._blame |= {id(error): (error, call.index, None)}
        if id(error) not in self._timer_before:
            self._timer_before |= {id(error): self._last_timer}

    def fired(self, timer: Call) -> None:
        self._last_timer = timer

    def raising(self, error: BaseException, key: str, position: int) -> BaseException:
        """This exception stands for the record with this key."""
        self._blame |= {id(error): (error, position, key)}
        return error

    def cancelled(self, position: int) -> None:
        self._cancelled_at = position

    def forget(self) -> None:
        self._blame.clear()

    def verdict(
        self, error: BaseException | None, calls: list[Call], journal: Journal
    ) -> tuple[list[str], bool]:
        """The keys to void if the run is resumed, and whether it ran steps while unwinding."""
        causes = self._causes(error) if error is not None else []
        refused = isinstance(error, NonRetryable) and any(key for _, key in causes)
        if error is not None and refused:
            causes += self._alike(error, calls)
        if self._cancelled_at is not None:
            causes.append((self._cancelled_at, None))
        cut = min((position for position, _ in causes), default=len(calls))
        void = [key for _, key in causes if key is not None]
        if error is not None and not void:
            void += _last_failures(calls, journal)
        if refused:  # the children that it still awaits may be refused too, unseen
            void += (call.key for call in calls if _awaits_a_run(call, journal))
        void += (call.key for call in calls if _is_aftermath(call, cut, journal))
        return void, any(call.acts for call in calls[cut:])

    def _alike(self, error: BaseException, calls: list[Call]) -> Iterator[tuple[int, str | None]]:
        """Other refusals of its type that the handler has not acted on.

        One spent budget fails all of a supervisor's children, and only one error ends the run.
        """
        acted = max((call.index for call in calls if call.acts), default=-1)
        for other, position, key in self._blame.values():
            if key and other is not error and type(other) is type(error) and position > acted:
                yield position, key

    def _causes(self, error: BaseException) -> list[tuple[int, str | None]]:
        # An error that was being handled is the cause only if nothing nearer is.
        for handled in (False, True):
            chain = list(exception_chain(error, handled))
            found = [self._blame[id(e)][1:] for e in chain if id(e) in self._blame]
            if any(key for _, key in found):
                return found
        # Cleanup may have slept since the timer that set it off.
        earlier = (self._timer_before.get(id(e)) for e in reversed(chain))
        timer = next(filter(None, earlier), self._last_timer)
        if timer is not None and any(isinstance(e, TimeoutError) for e in chain):
            found.append((timer.settled_at, timer.key))
        return found


def _last_failures(calls: list[Call], journal: Journal) -> Iterator[str]:
    """What failed after the last success: the handler caught it, and then gave up."""
    for call in reversed(calls):
        if call.acts:
            outcome = journal.outcomes.get(call.key)
            if outcome is None or (
                outcome.ok if isinstance(outcome, kinds.Step) else outcome.name != PHASE_FAILED
            ):
                return
            yield call.key


def _awaits_a_run(call: Call, journal: Journal) -> bool:
    issue = journal.issued.get(call.key)
    asks = isinstance(issue, kinds.Ask) and issue.verb in (CALL, WATCH)
    return asks and call.key not in journal.outcomes


def _is_aftermath(call: Call, cut: int, journal: Journal) -> bool:
    outcome, issue = journal.outcomes.get(call.key), journal.issued.get(call.key)
    if isinstance(issue, kinds.Ask) and issue.verb == SIGNAL:
        return False
    if call.index >= cut:
        return call.step is None and (
            call.handling or issue is None or not isinstance(issue, kinds.Event)
        )
    if outcome is None or call.settled_at < cut:
        return False
    if isinstance(outcome, kinds.Step):
        cut_short = call.stop is not None and call.stop.absorbed
        return cut_short or (
            (call.open or call.cancelled) and isinstance(outcome, kinds.Step) and not outcome.ok
        )
    if isinstance(outcome, kinds.Fired):
        return call.cancelled  # it may have fired together with the one that ended the run
    return (
        isinstance(outcome, kinds.Reply)
        and (call.open or call.cancelled)
        and outcome.name not in ("ok", PHASE_DONE)
    )
