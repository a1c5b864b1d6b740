"""`perdure worker` and `perdure dev`, as real processes."""

import os
import re
import signal
import subprocess
import sys
import urllib.request

import pytest

from perdure_streams.store.operations.fleet import workers
from tests.support.processes import until
from tests.support.servers import wait_until

APP = """
@step
def work() -> int:
    note("began")
    while not os.path.exists("release"):
        time.sleep(0.01)
    return os.getpid()

@app.task
async def job() -> int:
    return await work()
"""


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_a_signal_drains(fleet, processes):
    code = fleet.deploy(APP)
    worker = fleet.start("--processes", processes)
    async with code.app:
        run = await code.job.spawn()
        await until(fleet.notes)
        worker.terminate()
        await until(lambda: "Waiting up to 300 s" in worker.output)
        (fleet.folder / "release").touch()
        assert worker.wait(30) == 0
        async with code.app.worker():
            assert (await run.result() == worker.pid) == (processes == 1)
    assert fleet.notes() == ["began"]
    assert worker.output.count("ready") == 1


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_a_second_signal_stops_at_once(fleet, processes):
    code = fleet.deploy(APP)
    worker = fleet.start("--processes", processes)
    async with code.app:
        await code.job.spawn()
        await until(fleet.notes)
        pids = [about["pid"] for about in (await workers(code.app.client.store)).values()]
    worker.send_signal(signal.SIGINT)
    await until(lambda: "Waiting up to" in worker.output)
    worker.send_signal(signal.SIGINT)
    assert worker.wait(30) == 130
    await until(lambda: not any(map(running, pids)))
    assert "Traceback" not in worker.output


async def test_children_are_replaced_and_do_not_outlive_their_parent(fleet):
    code = fleet.deploy(APP)
    worker = fleet.start("--processes", 2)
    async with code.app:

        async def pids():
            return {about["pid"] for about in (await workers(code.app.client.store)).values()}

        first = await pids()
        assert len(first) == 2 and worker.pid not in first
        os.kill(min(first), signal.SIGKILL)

        async def replacement():
            return await pids() - first

        children = first | await until(replacement)
    worker.crash()
    await until(lambda: not any(map(running, children)))
    assert worker.output.count("ready") == 1


def test_a_worker_that_cannot_start_says_why_once(fleet):
    fleet.deploy(APP)
    worker = fleet.start("--processes", 2, wait=False, PERDURE_SEAL_KEY="")
    assert worker.wait(30) == 1
    assert worker.output.count("\n") == 1 and "PERDURE_SEAL_KEY" in worker.output


@pytest.mark.slow
def test_dev_reloads_on_edits_and_outlasts_a_broken_one(tmp_path):
    source = (
        "import perdure\napp = perdure.App('a')\n@app.task\nasync def version() -> int: return {}"
    )
    module, log = tmp_path / "edited.py", tmp_path / "log"
    module.write_text(source.format(1))
    env = {name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")}
    options = {"cwd": tmp_path, "env": env | {"PERDURE_APP": "edited:app"}}
    program = [sys.executable, "-m", "perdure"]

    def version(starts):
        wait_until(lambda: log.read_text().count("worker ready") >= starts)
        return int(subprocess.check_output([*program, "spawn", "version", "--wait"], **options))

    with log.open("w") as out:
        dev = subprocess.Popen([*program, "dev", "--port", "0"], stdout=out, stderr=out, **options)
    try:
        assert version(1) == 1
        url = re.search(r"http://127\.0\.0\.1:\S+", log.read_text())[0]
        browser = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor
        )
        assert browser.open(url).status == 200
        module.write_text(source.format("("))
        wait_until(lambda: "The next edit" in log.read_text())
        module.write_text(source.format(2))
        assert version(2) == 2
        dev.terminate()
        assert dev.wait(30) == 0
    finally:
        dev.kill()
        print(log.read_text())
    assert not (tmp_path / ".perdure" / "server.sock").exists()


def test_a_worker_says_so_if_its_module_declares_nothing(fleet):
    fleet.deploy("")
    assert "declares no task and no handler" in fleet.start().output


FETCHING = """
import logging

import httpx
import httpx2

@step
async def fetch() -> None:
    for library in httpx, httpx2:
        transport = library.MockTransport(lambda request: library.Response(200))
        async with library.AsyncClient(transport=transport) as http:
            await http.get("http://localhost/hook?key=hunter2")
    logging.getLogger("shop").info("fetched")

@app.task
async def job() -> None:
    await fetch()
"""


async def test_the_log_has_the_apps_own_lines_and_no_url_that_a_step_asks_for(fleet):
    code = fleet.deploy(FETCHING)
    worker = fleet.start()
    async with code.app:
        await code.job()
    assert "fetched" in worker.output and "hunter2" not in worker.output


async def test_accents_in_an_ascii_locale(fleet):
    code = fleet.deploy("@app.task\nasync def greet(name: str) -> None: ...")
    async with code.app.worker():
        await code.greet.options(id="café")("Zoë")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    env |= {"PERDURE_URL": fleet.url, "PERDURE_APP": fleet.name, "PYTHONIOENCODING": ""}
    out = subprocess.check_output([sys.executable, "-m", "perdure", "show", "café"], env=env)
    assert rb"caf\xe9" in out and rb"Zo\xeb" in out and rb"\u" not in out
