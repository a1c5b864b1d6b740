"""Real worker processes, and a record of effects that is kept outside Redis."""

import asyncio
import importlib.util
import inspect
import os
import secrets
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from perdure import RunNotFound
from tests.support.servers import wait_until

COLD = bool(os.environ.get("PERDURE_TEST_COLD"))
# The limit on a payload of the apps that the fixtures give, in MiB.
PAYLOAD_MIB = 128 if COLD else 16

# Precedes the source of every app that a fleet runs.
PRELUDE = """\
import asyncio, os, random, time
from perdure import *

app = App({name!r}, {url!r}, **{options!r})

def note(line):
    with open({log!r}, "a") as log:
        log.write(f"{{line}}\\n")

"""


async def until(condition, what="the condition", timeout=60):
    """Wait for a function, plain or async, to return something true, and return that."""
    give_up = time.monotonic() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < give_up, f"Gave up waiting for {what}"
        await asyncio.sleep(0.005)


async def status_when(run, condition, what):
    """Wait for a run's status to meet a condition, and return it.

    The run need not exist yet: a child in another partition comes a moment after its parent's call.
    """

    async def met():
        with suppress(RunNotFound):
            return condition(status := await run.status()) and status

    return await until(met, f"{run} to {what}")


async def phase(run, wanted):
    return await status_when(run, lambda status: status.phase == wanted, f"be {wanted}")


class Worker(subprocess.Popen):
    def __init__(self, folder, module, options, env):
        self.log = folder / f"worker-{secrets.token_hex(4)}.log"
        command = [Path(sys.executable).with_name("perdure"), "worker", f"{module}:app", *options]
        with self.log.open("w") as log:
            super().__init__(command, cwd=folder, stdout=log, stderr=log, env=os.environ | env)

    @property
    def output(self):
        return self.log.read_text()

    def ready(self):
        wait_until(lambda: "ready" in self.output or self.poll() is not None, "a worker to start")
        assert "ready" in self.output, self.output
        return self

    def crash(self):
        self.kill()
        self.wait()

    def freeze(self):
        self.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.send_signal(signal.SIGCONT)


class Fleet:
    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        self.name = "t" + secrets.token_hex(4)
        #: Further arguments of the app.
        self.options = {"hot": 0} if COLD else {}
        self.workers = []
        self.module = None
        self._log = folder / "effects.log"
        self._log.touch()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for worker in self.workers:
            worker.crash()
            print(worker.output)

    def deploy(self, source, replace=False):
        """Write an app's module, which has `app` and `note(line)`, and import it here too.

        With `replace` it takes the last one's place. Otherwise all its code has moved.
        """
        name = f"{self.name}_{secrets.token_hex(2)}"
        if replace and self.module:
            name = self.module.__name__
            shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)
        path = self.folder / f"{name}.py"
        prelude = PRELUDE.format(
            name=self.name, url=self.url, log=str(self._log), options=self.options
        )
        path.write_text(prelude + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(name, path)
        self.module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        return self.module

    def start(self, *options, wait=True, **env):
        """Start a worker on the code last deployed."""
        worker = Worker(self.folder, self.module.__name__, map(str, options), env)
        self.workers.append(worker)
        return worker.ready() if wait else worker

    def notes(self):
        return self._log.read_text().splitlines()
