import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import App, ConfigError, InvalidArguments, NotDurable, Unavailable, step

SOURCE = """
@app.task
async def double(n: int) -> int:
    if n < 0:
        raise ValueError("negative")
    return 2 * n

@app.task
async def echo() -> str:
    emit("asking")
    return await wait_signal("word", str)

@app.actor
class Counter(Actor):
    total: int = 0

    @handler
    async def add(self, n: int) -> int:
        self.total += n
        return self.total
"""


@pytest.fixture
def code(fleet):
    module = fleet.deploy(SOURCE)
    fleet.start()
    yield module
    module.app.blocking().close()


def client_threads():
    return [thread for thread in threading.enumerate() if thread.name == "perdure client"]


def test_calls_runs_and_iterators_from_many_threads(code):
    def add(n):
        with code.app.blocking() as client:
            return client.call(code.Counter.ref("c").add, 1)

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(40))) == list(range(1, 41))
    assert not client_threads()

    client = code.app.blocking()
    assert client.state(code.Counter, "c").total == 40
    with pytest.raises(ValueError, match="negative"):
        client.call(code.double, -1)
    with pytest.raises(InvalidArguments):
        client.spawn(print)
    run = client.spawn(code.echo.options(id="echo"))
    assert any(event.name == "asking" for event in run.events())
    with pytest.raises(TimeoutError):
        run.result(timeout=0.01)
    client.get_run("echo").signal("word", "hello")
    assert (run.result(), run.status().phase) == ("hello", "done")
    assert [found.id for found in client.runs(name="echo")] == ["echo"]
    assert client.approvals.pending() == []
    assert client.schedules() == [] and len(client_threads()) == 1


FORKS = """
import os, sys
from {module} import app, double

client = app.blocking()
assert client.call(double, 1) == 2
for n in range(2):
    if not os.fork():
        sys.exit(client.call(double, 10 + n) if n else 20)
    print(os.waitstatus_to_exitcode(os.wait()[1]), client.call(double, n), flush=True)
"""


def test_a_fork_connects_anew_and_leaves_the_parents_connection_alone(code, fleet):
    program = FORKS.format(module=code.__name__)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    done = subprocess.run(command, cwd=fleet.folder, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("20 0\n22 2\n", "")


def test_a_failed_connection_leaves_no_thread(seal_key, tmp_path):
    client = App("absent", f"unix://{tmp_path}/none.sock").blocking()
    with pytest.raises(Unavailable):
        client.get_run("x")
    assert not client_threads()


async def test_it_works_in_a_steps_thread_but_not_in_a_handler(app):
    @app.task
    async def inner() -> str:
        return "inner"

    @step
    def library_code() -> str:
        with app.blocking() as client:
            return client.call(inner)

    @app.task
    async def outer(direct: bool) -> str:
        return library_code.fn() if direct else await library_code()

    async with app.worker():
        assert await outer(False) == "inner"
        with pytest.raises(NotDurable):
            await outer(True)


def test_misuse_is_refused():
    client = App("unused").blocking()
    with pytest.raises(InvalidArguments, match=r"client\.call\(research, question\)"):
        client.call("research")
    with pytest.raises(ConfigError, match="perdure worker"):
        client.worker()
