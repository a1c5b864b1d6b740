"""Middleware sees each live attempt and each run's start and end, and a failure is logged once."""

import logging
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest

from perdure import App, ConfigError, Limit, Middleware, Retry, lock, step, wait_signal
from tests.actors.runs import echo, outcome, until


class Recorder:
    def __init__(self, heard, label=""):
        self.heard, self.label = heard, label

    @asynccontextmanager
    async def around_step(self, attempt):
        self.heard.append(f"{self.label}into {attempt.name} {attempt.attempt}")
        try:
            yield
        except ConnectionError:
            self.heard.append(f"{self.label}failed")
            raise
        self.heard.append(f"{self.label}gave {attempt.result}")

    def run_started(self, run):
        self.heard.append(f"{self.label}{run.name} started")

    def run_ended(self, run, phase):
        self.heard.append(f"{self.label}{run.name} {phase} {run.error!r}")


async def test_it_hears_of_everything_once_and_of_no_replay(app):
    heard, errors = [], [ConnectionError()]
    app = App(app.name, app.url, middleware=[Recorder(heard)])

    @step(retry=Retry(backoff=0.01), limit=Limit("model", concurrency=1))
    def ask() -> int:
        if errors:
            raise errors.pop()
        return 7

    @app.task
    async def instant() -> None: ...

    @app.task
    async def job() -> None:
        async with lock("a"):
            await ask()
        await wait_signal("go")
        await instant()
        raise KeyError("k")

    async with app.worker():
        await until(run := await job.spawn(), "the signal go")
    async with app.worker():
        await run.signal("go")
        with pytest.raises(KeyError):
            await outcome(run)
    assert heard == [
        *("job started", "into ask 1", "failed", "into ask 2", "gave 7"),
        *("instant started", "instant done None", "job failed KeyError('k')"),
    ]


async def test_the_first_is_the_outermost(app):
    heard = []
    app = App(app.name, app.url, middleware=[Recorder(heard, "a "), Recorder(heard, "b ")])

    @app.task
    async def job() -> None:
        await echo("x")

    async with app.worker():
        await job()
    steps = [line for line in heard if "job" not in line]
    assert steps == ["a into echo 1", "b into echo 1", "b gave x", "a gave x"]


@pytest.mark.parametrize(
    ("does", "expected", "calls"),
    [
        ("refuses", "PermissionError", 0),
        ("swallows", "ConnectionError", 2),
        ("replaces", "PermissionError", 2),
        ("fails afterwards", "ok", 1),
    ],
)
async def test_faulty_middleware_never_leaves_a_run_without_an_outcome(
    app, caplog, does, expected, calls
):
    ran = []

    class Faulty(Middleware):
        @asynccontextmanager
        async def around_step(self, attempt):
            if does == "refuses":
                raise PermissionError
            with suppress(ConnectionError):
                yield
            if does != "swallows":
                raise PermissionError

        def run_ended(self, run, phase):
            raise OSError("the audit log is down")

    app = App(app.name, app.url, middleware=[Faulty()])

    @step(retry=Retry(attempts=2, backoff=0.01))
    async def ask() -> str:
        ran.append(1)
        if does != "fails afterwards":
            raise ConnectionError
        return "ok"

    @app.task
    async def job() -> str:
        try:
            return await ask()
        except OSError as error:
            return type(error).__name__

    async with app.worker():
        assert await outcome(await job.spawn()) == expected
    assert len(ran) == calls and "the audit log is down" in caplog.text
    assert ("whose outcome stands" in caplog.text) == (does == "fails afterwards")


class Awaits:
    async def run_ended(self, run, phase): ...


@pytest.mark.parametrize("middleware", [[Recorder], [object()], [Awaits()], Recorder([])])
def test_what_could_never_be_called_is_refused(middleware):
    with pytest.raises(ConfigError, match=r"middleware|is async"):
        App("a", middleware=middleware)


@pytest.mark.parametrize("where", ["the handler", "a step", "a group"])
async def test_a_failed_run_logs_one_error_with_its_traceback_and_no_secret(app, caplog, where):
    secret = "sk-ant-api03-" + "Zq8xW2" * 12

    def look_up():
        try:
            raise PermissionError(f"bad key {secret}")
        except PermissionError as error:
            raise LookupError(f"no customer for {secret}") from error

    @app.task
    async def job() -> None:
        if where == "a step":
            await step(look_up)()
        try:
            look_up()
        except LookupError as error:
            if where == "a group":
                raise ExceptionGroup("both", [error, KeyError(secret)]) from None
            raise

    async with app.worker():
        with pytest.raises((LookupError, ExceptionGroup)):
            await job.options(id="r7")()
    (record,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert (record.levelname, record.run_id, record.run_name) == ("ERROR", "r7", "job")
    assert record.exc_info[0].__name__ == (
        "ExceptionGroup" if where == "a group" else "LookupError"
    )
    assert "in job" in caplog.text and "in look_up" in caplog.text
    assert "no customer for" in caplog.text and "Zq8xW2" not in caplog.text


async def test_a_guard_sees_every_argument_by_name_with_its_default(app):
    seen = []

    class Guard:
        def around_step(self, attempt):
            seen.append(attempt.arguments)

    @step
    async def drop(table: str, force: bool = True, *more: int) -> None: ...

    @app.task
    async def careless() -> None:
        await drop(table="users", force=True)
        await drop("logs", False, 1)

    app.registry.use(Guard())
    async with app.worker():
        await careless()
    assert seen == [
        {"table": "users", "force": True, "more": ()},
        {"table": "logs", "force": False, "more": (1,)},
    ]


def test_a_hook_that_could_never_be_called_is_refused():
    class Short:
        def run_ended(self, run): ...

    class Plain:
        @contextmanager
        def around_step(self, attempt):
            yield

    with pytest.raises(ConfigError, match=r"Short.run_ended must take \(run, phase\)"):
        App("any", middleware=[Short()])
    with pytest.raises(ConfigError, match="asynccontextmanager"):
        App("any", middleware=[Plain()])


async def test_a_hooks_error_is_logged_with_its_traceback_and_masked(app, caplog):
    password = "hunter2" * 3

    class Broken:
        def run_ended(self, run, phase):
            raise ValueError(f"password={password}")

    @app.task
    async def job() -> None: ...

    app.registry.use(Broken())
    async with app.worker():
        await job()
    assert "in run_ended" in caplog.text
    assert password not in caplog.text
