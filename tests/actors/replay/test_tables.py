"""The replay core as a state machine, with no server and no worker.

A row is a handler and a script. Each line of the script is an input, and then exactly what must
come out: entries, their effects (`+arm`), steps to start or stop, or a divergence. Every row is
played twice: by one execution, and by a new one that replays the stream before each line.
"""

import asyncio
from dataclasses import replace

import pytest

from perdure import App, continue_as_new, drain_signals, emit, step, wait_signal
from perdure_actors.replay.execution import Execution
from perdure_actors.replay.journal import Journal
from perdure_streams.codec.exceptions import dump_exception, load_exception
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.vault import Vault

app = App("tables")
VAULT = Vault(bytes(32), app.sanitizer)


def sealed(value):
    return VAULT.seal(value, "")


def describe(entry):
    match entry:
        case kinds.End(name="done"):
            return f"done {VAULT.open(entry.payload)!r}"
        case kinds.End(name="failed"):
            return f"failed {load_exception(VAULT.open(entry.payload))!r}"
        case kinds.End():
            return entry.name
        case kinds.Start():
            return f"start under rules {entry.rules}"
        case kinds.Continue() | kinds.Event():
            return f"{entry.kind} {VAULT.open(entry.payload)!r}"
        case kinds.Timer():
            return f"timer {entry.span}"
        case kinds.Ask():
            return (
                f"{entry.verb} {entry.name}({VAULT.show_arguments(entry.shown)})"
                if entry.name
                else entry.verb
            )
    return f"{entry.kind} {entry.name}".strip()


def effects_of(commit):
    words = commit.effects
    while words:
        name, count, *words = words
        if name != "finish":  # every end has it
            yield f"+post {words[0]}" if name == "post" else f"+{name}"
        words = words[count:]


class Machine:
    """Stands in for the stream and the worker. The public methods are a script's inputs."""

    def __init__(self, handler):
        self.handler, self.execution, self.stream = handler, None, []
        #: The latest step that was handed out under each description.
        self.calls = {}
        #: For each step with no outcome yet: whether it was last told to "run" or to "stop".
        self.unfinished = {}

    def message(self, **arguments):
        self._append(kinds.Message("run", "", "job", sealed(arguments)))

    def returns(self, step, value):
        self._outcome(step, value, ok=True)

    def raises(self, step, error):
        self._outcome(step, dump_exception(error), ok=False)

    def begun(self, step):
        call = self.calls[step]
        self._append(
            kinds.Begun(
                "run", call.key, call.name, shown=call.stored_excerpt(VAULT), origin=call.origin
            )
        )

    def stopped(self, step, result=None):
        """With a result, the step has caught its cancel and returned."""
        if result is not None:
            self.returns(step, result)
        self.unfinished.pop(step, None)
        call, absorbed = self.calls[step], result is not None
        self._append(kinds.Stopped("run", call.stop.key, call.name, absorbed=absorbed))

    def fired(self, *spans):
        for span in spans:
            self._append(kinds.Fired("run", self._last(kinds.Timer, span=span).key))

    def signal(self, name, value):
        self._append(kinds.Signal("run", "", name, sealed(value)))

    def child_ends(self, phase, value):
        self._append(kinds.Reply("run", self._last(kinds.Ask).key, phase, sealed(value)))

    def cancel(self):
        self._append(kinds.Cancel("run", str(self._last(kinds.MAIL).seq)))

    def resume(self, how):
        self.unload()
        self._append(kinds.Resume("run", "1", how))

    def unpark(self, policy):
        self.unload()
        self._append(kinds.Unpark("run", "", policy))

    def deploy(self, handler):
        self.unload()
        self.handler = handler

    def recorded_as(self, name):
        """Make the last step's record that of a step which the code no longer has."""
        self.unload()
        record = self._last(kinds.Step)
        self.stream[record.seq - 1] = replace(record, name=name, key="0ld.1")

    def began_in_format_1(self):
        self.message()
        self._append(kinds.Start("run", "", "job", started=1000, seen=1))

    def unload(self):
        if self.execution is not None:
            self.execution.unload()
        self.execution = None
        self.unfinished.clear()

    def _outcome(self, step, value, ok):
        call = self.calls[step]
        self.unfinished.pop(step, None)
        record = kinds.Step(
            "run", call.key, call.name, sealed(value), ok=ok, shown=call.stored_excerpt(VAULT)
        )
        self._append(replace(record, origin=call.origin, began=1000 + len(self.stream)))

    def _last(self, kind, **fields):
        found = (entry for entry in reversed(self.stream) if isinstance(entry, kind))
        return next(e for e in found if all(getattr(e, f) == v for f, v in fields.items()))

    def _append(self, entry):
        self.stream.append(replace(entry, seq=len(self.stream) + 1, time=1000 + len(self.stream)))
        if self.execution is not None:
            self.execution.replay.accept(self.stream[-1])

    def output(self):
        seen, commit = len(self.stream), Commit()
        execution = self.execution = self.execution or Execution(
            app.registry, VAULT, self.handler.target.definition, "/run", "i",
            self._last(kinds.MAIL), Journal(self.stream), None, 1000, seen,
        )  # fmt: skip
        execution.advance(commit)
        replay, commands = execution.replay, []
        if replay.divergence:
            sides = replay.divergence.splitlines()[1:3]
            commands.append("park: " + " is now ".join(side.partition(": ")[2] for side in sides))
        elif execution.done:
            execution.end(commit, seen)
            self.execution = None
        if self.execution is not None:
            for verb, calls in (("stop", replay.to_stop), ("run", replay.to_start)):
                for call in calls:
                    self.calls[step := f"{call.name}({app.sanitizer.preview(call.excerpt)})"] = call
                    self.unfinished[step] = verb
                    commands.append(f"{verb} {step}")
                calls.clear()
        for entry in commit.entries:
            self._append(entry)
        return [*map(describe, commit.entries), *effects_of(commit), *commands]


class Given:
    """`given.returns("fetch(n=1)", 5)` is that call of the machine's method, to be made later."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: (name, args, kwargs)


given, ROWS = Given(), []
START = "start under rules 2"


def row(name, handler, *script):
    ROWS.append(pytest.param(handler, script, id=name))


@step
async def fetch(n: int) -> int: ...


@step
async def undo() -> None: ...


@step(at_most_once=True)
async def charge(n: int) -> int: ...


# Steps.


@app.task
async def two_steps() -> int:
    return await fetch(await fetch(1))


@app.task
async def at_once() -> int:
    return 7


@app.task
async def gathers() -> list[int]:
    return list(await asyncio.gather(fetch(1), fetch(2)))


@app.task
async def as_they_come() -> list[int]:
    tasks = [asyncio.create_task(fetch(n)) for n in (1, 2)]
    return [await each for each in asyncio.as_completed(tasks)]


@app.task
async def emits() -> int:
    emit("progress", "half")
    return await fetch(1)


BEGIN = (given.message(), START, "run fetch(n=1)")
HALFWAY = (BEGIN, (given.returns("fetch(n=1)", 2), "run fetch(n=2)"))
BEGIN_BOTH = (*BEGIN, "run fetch(n=2)")

row("a run with no calls writes only its end", at_once, (given.message(), "done 7"))
row("steps run in turn", two_steps, *HALFWAY, (given.returns("fetch(n=2)", 3), "done 3"))
row(
    "a replay runs only the step that has no record",
    two_steps,
    *HALFWAY,
    (given.unload(), "run fetch(n=2)"),
)
row(
    "the same call twice has two records",
    two_steps,
    BEGIN,
    (given.returns("fetch(n=1)", 1), "run fetch(n=1)"),
    (given.returns("fetch(n=1)", 9), "done 9"),
)
row(
    "gather gives results in the order of the calls",
    gathers,
    BEGIN_BOTH,
    (given.returns("fetch(n=2)", 20),),
    (given.returns("fetch(n=1)", 10), "done [10, 20]"),
)
row(
    "results arrive in the order of the stream",
    as_they_come,
    BEGIN_BOTH,
    (given.returns("fetch(n=2)", 20),),
    (given.returns("fetch(n=1)", 10), "done [20, 10]"),
)
row(
    "an event is written once",
    emits,
    (given.message(), START, "event 'half'", "run fetch(n=1)"),
    (given.unload(), "run fetch(n=1)"),
)

# Timers and signals.


@app.task
async def sleeps() -> int:
    await asyncio.sleep(60)
    return await fetch(1)


@app.task
async def impatient() -> str:
    try:
        async with asyncio.timeout(5):
            await fetch(1)
    except TimeoutError:
        await undo()
        return "late"
    await fetch(2)
    return "in time"


@app.task
async def two_timers() -> int:
    naps = [asyncio.create_task(asyncio.sleep(5)) for _ in range(2)]
    done, _ = await asyncio.wait(naps, return_when=asyncio.FIRST_COMPLETED)
    return await fetch(len(done))


@app.task
async def listens() -> list[int]:
    await fetch(1)
    return [await wait_signal("n", int), await wait_signal("n", int)]


@app.task
async def drains() -> list[int]:
    await fetch(1)
    heard = drain_signals("n", int)
    await fetch(2)
    return heard


BEGIN_IMPATIENT = (given.message(), START, "timer 5000", "+arm", "run fetch(n=1)")

row(
    "a timer is armed once",
    sleeps,
    (given.message(), START, "timer 60000", "+arm"),
    (given.unload(),),
    (given.fired(60000), "run fetch(n=1)"),
)
row(
    "a timeout that is not reached is disarmed",
    impatient,
    BEGIN_IMPATIENT,
    (given.returns("fetch(n=1)", 1), "+disarm", "run fetch(n=2)"),
    (given.fired(5000),),
    (given.returns("fetch(n=2)", 2), "done 'in time'"),
)
row(
    "a timeout raises once its step has stopped",
    impatient,
    BEGIN_IMPATIENT,
    (given.fired(5000), "stop fetch(n=1)"),
    (given.stopped("fetch(n=1)"), "run undo()"),
    (given.returns("undo()", None), "done 'late'"),
)
row(
    "timers with one deadline fire together",
    two_timers,
    (given.message(), START, "timer 5000", "timer 5000", "+arm", "+arm"),
    (given.fired(5000), "+disarm", "run fetch(n=2)"),
)
row(
    "signals wait for the handler, by name and in order",
    listens,
    BEGIN,
    (given.signal("n", 1),),
    (given.returns("fetch(n=1)", 0), "mark n", "mark n"),
    (given.signal("other", 5),),
    (given.signal("n", 2), "done [1, 2]"),
)
row(
    "a drain sees no signal that came after it",
    drains,
    BEGIN,
    (given.signal("n", 1),),
    (given.returns("fetch(n=1)", 0), "run fetch(n=2)"),
    (given.signal("n", 2),),
    (given.returns("fetch(n=2)", 0), "done [1]"),
)

# Children and cancels.


@app.task
async def parent() -> int:
    return await at_once() + 1


@app.task
async def tidy() -> int:
    try:
        return await fetch(1)
    except asyncio.CancelledError:
        await undo()
        raise


BEGIN_PARENT = (given.message(), START, "call at_once()", "+adopt", "+add_finalizer", "+post send")
CANCEL = (given.cancel(), "mark", "+cancel_children", "stop fetch(n=1)")

row(
    "a child is started once",
    parent,
    BEGIN_PARENT,
    (given.unload(),),
    (given.child_ends("done", 7), "done 8"),
)
row(
    "a child's failure is raised in its parent",
    parent,
    BEGIN_PARENT,
    (given.child_ends("failed", dump_exception(ValueError("no"))), "failed ValueError('no')"),
)
row(
    "cleanup starts once the cancelled step has stopped",
    tidy,
    BEGIN,
    CANCEL,
    (given.stopped("fetch(n=1)"), "run undo()"),
    (given.cancel(),),
    (given.returns("undo()", None), "cancelled", "+cancel_children"),
)
row(
    "a step that catches its cancel gives its result",
    tidy,
    BEGIN,
    CANCEL,
    (given.stopped("fetch(n=1)", result=4), "done 4"),
)

# Changed code.


@app.task
async def other_arguments() -> int:
    return await fetch(await fetch(5))


@app.task
async def one_more_step() -> int:
    first = await fetch(1)
    await undo()
    return first


CHANGED = (*HALFWAY, (given.deploy(other_arguments), "park: fetch(n=1) is now fetch(n=5)"))
RENAMED = (*HALFWAY, (given.recorded_as("old_fetch"), "park: old_fetch(n=1) is now fetch(n=1)"))

row(
    "a new step after the records is run",
    two_steps,
    *HALFWAY,
    (given.deploy(one_more_step), "run undo()"),
)
row("changed arguments park again", two_steps, *CHANGED, (given.unpark("park"), CHANGED[-1][1]))
row("restored code goes on", two_steps, *CHANGED, (given.deploy(two_steps), "run fetch(n=2)"))
for change, parked, anew in (("changed arguments", CHANGED, 5), ("a rename", RENAMED, 1)):
    row(
        f"{change}: keep gives the call the old record",
        two_steps,
        *parked,
        (given.unpark("keep"), "alias fetch", "run fetch(n=2)"),
        (given.returns("fetch(n=2)", 3), "done 3"),
    )
    row(
        f"{change}: rerun makes the call anew",
        two_steps,
        *parked,
        (given.unpark("rerun"), f"run fetch(n={anew})"),
        (given.returns(f"fetch(n={anew})", 6), "run fetch(n=6)"),
    )

# Resuming, starting over and continuing as new.


@app.task
async def buys() -> int:
    return await fetch(await charge(await fetch(1)))


@app.task
async def adds_up(total: int = 0) -> int:
    await fetch(1)
    if number := await wait_signal("n", int):
        continue_as_new(total + number)
    return total


FAILED = (*HALFWAY, (given.raises("fetch(n=2)", OSError("down")), "failed OSError('down')"))
CHARGED = (
    BEGIN,
    (given.returns("fetch(n=1)", 10), "run charge(n=10)"),
    (given.begun("charge(n=10)"),),
    (given.returns("charge(n=10)", 2), "run fetch(n=2)"),
    FAILED[-1],
    (given.resume("fresh"), START, "run fetch(n=1)"),
)

row(
    "a resume runs only the step that failed",
    two_steps,
    *FAILED,
    (given.resume("park"), START, "run fetch(n=2)"),
    (given.returns("fetch(n=2)", 3), "done 3"),
)
row(
    "a fresh start runs every step again",
    two_steps,
    *FAILED,
    (given.resume("fresh"), START, "run fetch(n=1)"),
    (given.returns("fetch(n=1)", 8), "run fetch(n=8)"),
)
row(
    "a fresh start keeps an at-most-once outcome",
    buys,
    *CHARGED,
    (given.returns("fetch(n=1)", 10), "claimed charge", "run fetch(n=2)"),
)
row(
    "a fresh start parks at another at-most-once call",
    buys,
    *CHARGED,
    (given.returns("fetch(n=1)", 11), "park: charge(n=10) is now charge(n=11)"),
    (given.unpark("keep"), "alias charge", "run fetch(n=2)"),
)
row(
    "a new generation has the unread signals and no records",
    adds_up,
    BEGIN,
    (given.signal("n", 5),),
    (given.signal("n", 0),),
    (given.returns("fetch(n=1)", 0), "mark n", "continue {'total': 5}", "+renew"),
    (given.unload(), START, "run fetch(n=1)"),
    (given.returns("fetch(n=1)", 0), "mark n", "done 5"),
)

# Format 1's rules.

row(
    "format 1: a timeout does not wait for its step to stop",
    impatient,
    (given.began_in_format_1(), "timer 5000", "+arm", "run fetch(n=1)"),
    (given.fired(5000), "stop fetch(n=1)", "run undo()"),
    (given.returns("undo()", None), "done 'late'"),
)
row(
    "format 1: timers with one deadline fire one by one",
    two_timers,
    (given.began_in_format_1(), "timer 5000", "timer 5000", "+arm", "+arm"),
    (given.fired(5000), "run fetch(n=1)"),
)
for how, rules, again in (("park", 1, "run fetch(n=2)"), ("fresh", 2, "run fetch(n=1)")):
    row(
        f"format 1: a resume with {how} goes on under rules {rules}",
        two_steps,
        (given.began_in_format_1(), "run fetch(n=1)"),
        *FAILED[1:],
        (given.resume(how), f"start under rules {rules}", again),
    )


@pytest.mark.parametrize("replayed", [False, True], ids=["live", "replayed"])
@pytest.mark.parametrize(("handler", "script"), ROWS)
def test_a_script_gives_exactly_its_outputs(handler, script, replayed):
    machine = Machine(handler)
    try:
        for (name, args, kwargs), *expected in script:
            if replayed and machine.execution is not None:
                replay_changes_nothing(machine)
            getattr(machine, name)(*args, **kwargs)
            assert machine.output() == expected, f"after {name}{args}"
    finally:
        machine.unload()


def replay_changes_nothing(machine):
    """A new execution writes nothing, and asks only for what the last one left unfinished."""
    parked = machine.execution.replay.divergence
    unfinished = [f"{verb} {step}" for step, verb in machine.unfinished.items()]
    machine.unload()
    output = [line for line in machine.output() if not line.startswith("park")]
    assert sorted(output) == sorted(unfinished)
    assert machine.execution.replay.divergence == parked
