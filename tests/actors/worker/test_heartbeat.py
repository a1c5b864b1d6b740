"""The helper process that beats for a worker: busy workers keep their leases, and others do not."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from redis import CredentialProvider

from perdure import App, ConfigError
from perdure_streams.store.heartbeat import heartbeat, helper
from perdure_streams.store.operations import fleet as workers
from tests.streams.servers.test_topology import write_certificate
from tests.support.processes import Fleet, until
from tests.support.servers import Proxy, RedisCluster, RedisSentinel, RedisServer, wait_until
from tests.support.servers.base import HOST

PROGRAM = """
import ctypes

@step
def hold_the_gil(gate: str) -> int:
    note(os.getpid())
    libc = ctypes.PyDLL(None)  # its calls keep the GIL
    libc.close(libc.open(gate.encode(), os.O_RDONLY))
    return os.getpid()

@step
async def linger() -> int:
    note(os.getpid())
    while len(open(LOG).readlines()) < 2:
        await asyncio.sleep(0.01)
    return os.getpid()

LOG = os.path.join(os.path.dirname(__file__), "effects.log")

@app.task
async def busy(gate: str) -> int:
    return await hold_the_gil(gate)

@app.task
async def job() -> int:
    return await linger()
"""


def helpers_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] * ("heartbeat.beater" in " ".join(child.cmdline()))
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def beats_for(app, pid, milliseconds):
    """Wait until this worker has been listed, without a break, for so long."""

    async def last_beat():
        listed = (await workers.workers(app.client.store)).values()
        [beat] = [about["beat"] for about in listed if about["pid"] == pid]
        return beat

    first = await last_beat()

    async def long_enough():
        return await last_beat() - first >= milliseconds

    await until(long_enough, "more beats")


async def test_a_worker_that_holds_the_gil_keeps_its_leases(own_server, seal_key, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    with Fleet(own_server.url, tmp_path) as fleet:
        program = fleet.deploy(PROGRAM)
        busy = fleet.start("--lease", 1)
        async with program.app:
            run = await program.busy.spawn(str(gate))
            await until(fleet.notes)
            fleet.start()
            # As the server does to a subscriber that reads nothing.
            own_server.client().client_kill_filter(_type="pubsub")
            await beats_for(program.app, busy.pid, 2500)
            gate.write_text("")
            assert await run.result() == busy.pid
        assert fleet.notes() == [str(busy.pid)]


async def test_a_stopped_worker_loses_its_leases_and_beats_again_when_it_goes_on(fleet):
    program = fleet.deploy(PROGRAM)
    stopped = fleet.start("--lease", 1)
    async with program.app:
        run = await program.job.spawn()
        await until(fleet.notes)
        stopped.freeze()
        async with program.app.worker():
            assert await run.result() == os.getpid()
        stopped.thaw()
        await until(lambda: workers.live_workers(program.app.client.store))


async def test_signals_to_a_workers_group_are_seen_from_outside_it(fleet):
    program = fleet.deploy(PROGRAM)
    command = [sys.executable, "-m", "perdure", "worker", f"{program.__name__}:app", "--lease=1"]
    async with program.app:
        store = program.app.client.store

        async def none_is_live():
            return not await workers.live_workers(store)

        with subprocess.Popen(command, cwd=fleet.folder, process_group=0) as worker:
            try:
                await until(lambda: workers.live_workers(store), "the worker to start")
                [beater] = helpers_of(worker.pid)
                os.killpg(worker.pid, signal.SIGSTOP)
                await until(none_is_live, "its lease to run out")
            finally:
                os.killpg(worker.pid, signal.SIGKILL)
        await until(lambda: has_ended(beater), "the helper to end")
        assert not await workers.workers(store)


async def test_a_death_is_reported_with_no_other_worker_to_notice_it(fleet):
    program = fleet.deploy(PROGRAM)
    worker = fleet.start("--lease", 3600)
    [beater] = helpers_of(worker.pid)
    async with program.app:
        assert await workers.workers(program.app.client.store)
        worker.crash()
        await until(lambda: has_ended(beater), "the helper to end")
        assert not await workers.workers(program.app.client.store)


async def test_a_claim_that_arrives_after_its_workers_death_is_taken_over(fleet, monkeypatch):
    monkeypatch.setattr("perdure_actors.worker.reaper.SWEEP_SECONDS", 3600)
    program = fleet.deploy(PROGRAM)
    worker = fleet.start()
    async with program.app:
        run = await program.job.spawn()
        await until(fleet.notes)
        [dead] = await workers.workers(store := program.app.client.store)
        consumers, partition, missed = workers.consumers, store.partition_of(run.id), []

        async def late(store, n):
            """The first look after the death finds that the dead worker holds nothing."""
            found = await consumers(store, n)
            if n == partition and not missed:
                found.discard(dead)  # a look that began before the death may end after it
                if dead not in await workers.workers(store):
                    missed.append(dead)
            return found

        monkeypatch.setattr(workers, "consumers", late)
        async with program.app.worker():
            worker.crash()
            assert await run.result() == os.getpid()
        assert missed


async def test_the_helper_outlasts_signals_and_is_replaced_if_it_is_killed(fleet):
    program = fleet.deploy(PROGRAM)
    worker = fleet.start("--lease", 3600)
    [first] = helpers_of(worker.pid)
    async with program.app:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            first.send_signal(number)
        await beats_for(program.app, worker.pid, 300)
        assert helpers_of(worker.pid) == [first]
        first.kill()
        await until(lambda: helpers_of(worker.pid) not in ([], [first]), "another helper")
        await beats_for(program.app, worker.pid, 300)
    [second] = helpers_of(worker.pid)
    worker.terminate()
    assert worker.wait() == 0
    assert has_ended(second)


async def test_a_helper_that_falls_silent_is_replaced(app, monkeypatch):
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.5)
    async with app.worker():
        [stuck] = helpers_of(os.getpid())
        stuck.suspend()
        await until(lambda: has_ended(stuck), "the helper to be killed")
        await beats_for(app, os.getpid(), 300)


async def test_one_helper_serves_one_worker_after_another(app):
    async with app:
        async with app.worker():
            [first] = helpers_of(os.getpid())
        assert not await workers.workers(app.client.store)
        async with app.worker() as worker:
            assert helpers_of(os.getpid()) == [first]
            assert list(await workers.workers(app.client.store)) == [worker.id]


async def test_the_helper_is_given_no_secret_in_the_open_and_none_of_the_users_code(
    seal_key, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os; print(os.getpid(), file=open({str(tmp_path / 'imported')!r}, 'a'), flush=True)"
    )
    with (
        RedisServer(requirepass="hush-hush") as server,
        Fleet(f"{server.url}/3", tmp_path) as fleet,
    ):
        fleet.deploy(PROGRAM)
        path = os.pathsep.join([str(tmp_path), *sys.path])
        worker = fleet.start(PERDURE_URL=server.url, PYTHONPATH=path)
        [beater] = helpers_of(worker.pid)
        shown = str((beater.cmdline(), beater.environ()))
        assert "hush-hush" not in shown
        assert os.environ["PERDURE_SEAL_KEY"] not in shown
        assert (tmp_path / "imported").read_text().split() == [str(worker.pid)]
        assert server.client(db=3).hlen(f"{fleet.name}:{{0}}:workers") == 1


async def test_a_loop_that_stays_blocked_is_warned_of_and_gives_up(
    own_server, seal_key, monkeypatch, caplog
):
    monkeypatch.setattr(heartbeat, "WARNING_SECONDS", 1.2)
    monkeypatch.setattr(heartbeat, "BLOCKED_SECONDS", 1.5)
    app, redis = App("blocked", own_server.url), own_server.client()
    async with app.worker() as worker:
        wait_until(lambda: "gives up its actors" in caplog.text, "the beats to end")
        last = redis.hget("blocked:{0}:workers", worker.id)
        time.sleep(0.3)
        assert redis.hget("blocked:{0}:workers", worker.id) == last
        await beats_for(app, os.getpid(), 1)
    levels = [r.levelno for r in caplog.records if "has been blocked" in r.message]
    assert levels[:2] == [logging.WARNING, logging.ERROR]


async def test_a_helper_that_cannot_start_is_explained(app, monkeypatch):
    monkeypatch.setattr(helper, "_spare", [])
    monkeypatch.setattr(sys, "executable", "/usr/bin/false")
    with pytest.raises(ConfigError, match="/usr/bin/false"):
        async with app.worker():
            pass


async def test_beats_go_over_tls(seal_key, tmp_path):
    write_certificate(pem := tmp_path / "server.pem")
    server = RedisServer(tls_cert_file=pem, tls_key_file=pem, tls_ca_cert_file=pem)
    port = server.config["tls_port"] = server.spare_port()
    with server:
        app = App("tls", f"rediss://localhost:{port}?ssl_certfile={pem}&ssl_ca_certs={pem}")
        async with app.worker():
            await beats_for(app, os.getpid(), 200)


async def test_beats_go_on_with_a_new_token(own_server, seal_key):
    redis, tokens = own_server.client(), ["first"]

    class Tokens(CredentialProvider):
        def get_credentials(self):
            return "robot", tokens[-1]

    redis.execute_command("ACL", "SETUSER", "robot", "on", ">first", "~*", "&*", "+@all")
    app = App("tokens", own_server.url, credentials=Tokens())
    async with app.worker():
        tokens.append("second")
        redis.execute_command("ACL", "SETUSER", "robot", "resetpass", ">second")
        redis.client_kill_filter(user="robot")
        await beats_for(app, os.getpid(), 300)


async def test_beats_follow_the_embedded_server_when_it_is_revived(tmp_path, monkeypatch):
    monkeypatch.delenv("PERDURE_URL", raising=False)
    monkeypatch.setenv("PERDURE_DATA", str(data := tmp_path / "an awkward path"))
    async with (app := App("embedded")).worker():
        os.kill(int((data / "server.pid").read_text()), signal.SIGKILL)
        await beats_for(app, os.getpid(), 300)


async def test_beats_follow_one_address_to_a_new_primary(seal_key):
    with RedisServer() as old, RedisServer(replicaof=f"{HOST} {old.port}") as new:
        old.await_replicas(1)
        with Proxy(old) as proxy:
            async with (app := App("moved", proxy.url)).worker():
                old.await_replicas(1)
                new.client().replicaof("NO", "ONE")
                proxy._server = new
                old.client().replicaof(HOST, new.port)
                await beats_for(app, os.getpid(), 300)


@pytest.mark.slow
@pytest.mark.parametrize("group", [RedisSentinel, RedisCluster])
async def test_beats_follow_a_failover(group, seal_key):
    with group() as servers:
        async with (app := App("failover", servers.url)).worker():
            victim = ["failover:{0}:"] if group is RedisCluster else []
            await asyncio.to_thread(servers.kill_primary, *victim)
            await beats_for(app, os.getpid(), 500)
