"""One PostgreSQL server."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.servers.base import HOST, Fixture, reserve_port, wait_until


def programs():
    """The folder of PostgreSQL's programs, which `make tools` links into .tools/bin."""
    found = shutil.which("postgres")
    assert found, "PATH has no postgres. Run `make tools`, and put .tools/bin on PATH."
    return Path(found).resolve().parent


def unprivileged():
    """The options of a subprocess that make it someone other than root, whom PostgreSQL refuses."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class PostgresServer(Fixture):
    """One server. Keywords are its settings."""

    def __init__(self, **config):
        self.folder = Path(tempfile.mkdtemp(prefix="perdure-test-"))
        self._data, self._holder = self.folder / "data", reserve_port()
        self.process, self.password = None, secrets.token_hex(8)
        self.port = self._holder.getsockname()[1]
        self.config = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            # A kill loses nothing that the system has been given, so this risks only a power cut.
            "fsync": "off",
            # In the folder, where a kill leaves nothing behind.
            "dynamic_shared_memory_type": "mmap",
            **config,
        }

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    def url(self, database="postgres"):
        return f"postgresql://perdure:{self.password}@{HOST}:{self.port}/{database}"

    def create_database(self):
        """Make an empty database, and return its URL."""
        name = "t" + secrets.token_hex(4)
        self._execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        """Start it, or start it again on the same port with the same data."""
        if not self._data.exists():
            self._initialize()
        settings = [f"--{name}={value}" for name, value in self.config.items()]
        self.process = self._spawn(programs() / "postgres", "-D", self._data, *settings)
        wait_until(lambda: not self.alive or self._answers(), "PostgreSQL to start")
        assert self.alive, self.log()

    def kill(self):
        """SIGKILL all its processes. Each leads a session of its own, so no one signal would do."""
        if not self.alive:
            return
        # While it is stopped it starts no child, and reaps none, so their ids stay theirs.
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        children = psutil.Process(self.process.pid).children(recursive=True)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        wait_until(lambda: all(map(is_dead, children)), "PostgreSQL's processes to die")
        self._end(signal.SIGKILL)

    def stop(self):
        self._end(signal.SIGINT)

    def copy_data(self):
        """Return a copy of all its databases, for `put_back`. It restarts to make it."""
        copy = self.folder / f"copy-{secrets.token_hex(4)}"
        self.stop()
        self._run("cp", "-Rp", self._data, copy)
        self.start()
        return copy

    def put_back(self, copy):
        """Restart it with all its databases as they were when the copy was made."""
        self.stop()
        shutil.rmtree(self._data)
        self._run("cp", "-Rp", copy, self._data)
        self.start()

    def log(self):
        return (self.folder / "server.log").read_text()

    def close(self):
        # As quick as a kill, but it gives back its shared memory.
        self._end(signal.SIGQUIT)
        self._holder.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _initialize(self):
        if owner := unprivileged():
            os.chown(self.folder, owner["user"], owner["group"])
        password = self.folder / "password"
        password.write_text(self.password)
        password.chmod(0o644)
        login = ["--username=perdure", f"--pwfile={password}", "--auth=scram-sha-256"]
        self._run(programs() / "initdb", *login, "--encoding=UTF8", "--no-sync", self._data)

    def _spawn(self, *command):
        with (self.folder / "server.log").open("ab") as output:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env={**os.environ, "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **unprivileged(),
            )

    def _run(self, *command):
        assert self._spawn(*command).wait() == 0, self.log()

    def _execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def _answers(self):
        with suppress(psycopg.OperationalError):
            self._execute("SELECT 1")
            return True
        return False

    def _end(self, how):
        if self.alive:
            self.process.send_signal(how)
            self.process.wait()
