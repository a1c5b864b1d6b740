"""Servers as hosts run them: TLS, the documented permissions and no more, and no CONFIG."""

import glob
import os
import re
from importlib.resources import files
from pathlib import Path

import pytest

from perdure import ConfigError
from perdure.ops.archive import export_app, import_app
from perdure_streams.store.servers.probe import needs
from tests.streams.servers.test_topology import write_certificate
from tests.streams.store.test_transfer import Shop
from tests.support.processes import until
from tests.support.servers import HOST, RedisCluster, RedisSentinel, RedisServer

DOCS = (Path(__file__).parents[3] / "docs" / "servers.md").read_text().replace("\\|", "|")
LEAST, OF_SENTINELS = (rules.split() for rules in re.findall(r"ACL SETUSER shop ([^`]+)```", DOCS))


def extra(purpose):
    return re.search(rf"^\| {purpose}.*?`(\+.*)` \|$", DOCS, re.MULTILINE)[1].split()


def permit(servers, *rules):
    for server in servers:
        server.client().execute_command("ACL", "SETUSER", "shop", *rules)


def denied(servers):
    return {entry["object"] for server in servers for entry in server.client().acl_log()}


def test_the_documented_commands_are_those_that_the_code_uses():
    store = files("perdure_streams.store")
    python = "".join(file.read_text() for file in store.rglob("*.py"))
    in_lua = {name.lower().replace(" ", "|") for name in needs() if "." not in name}
    documented = {rule[1:] for rule in LEAST if rule.startswith("+")}
    assert in_lua - documented == set()
    assert {name for name in documented - in_lua if f'"{name.upper()}"' not in python} == set()


async def work_and_move(url, servers, tmp_path):
    """An app's whole life. The copy is imported where the original was, under the same rules."""
    shop = Shop(url, "shop")
    listing = await shop.fill()
    await export_app(shop.app, tmp_path / "archive")
    for server in servers:
        if server.replication()["role"] == "master":
            server.client().flushall()
    if history := os.environ.get("PERDURE_HISTORY_URL"):
        for path in glob.glob(history.removeprefix("sqlite:///") + "*"):
            os.remove(path)
    copy = Shop(url, "shop")
    await import_app(copy.app, tmp_path / "archive")
    await copy.carry_on(listing)
    copy.app.retention = 0.01

    async def swept():
        return not [run async for run in copy.app.runs()]

    async with copy.app.worker():
        await until(swept)
    assert denied(servers) <= {"config|get"}


async def test_tls_with_a_replica_and_without_config(seal_key, tmp_path):
    write_certificate(pem := tmp_path / "server.pem")
    primary = RedisServer(tls_cert_file=pem, tls_key_file=pem, tls_ca_cert_file=pem)
    port = primary.config["tls_port"] = primary.spare_port()
    url = f"rediss://shop:PASSWORD@localhost:{port}?ssl_certfile={pem}&ssl_ca_certs={pem}"
    with primary:
        permit([primary], *LEAST)
        with pytest.raises(ConfigError, match="CONFIG GET is forbidden"):
            await Shop(url, "shop").app.__aenter__()
        with RedisServer(replicaof=f"{HOST} {primary.port}"):
            primary.await_replicas(1)
            await work_and_move(url, [primary], tmp_path)


async def test_a_lone_server_needs_only_to_show_that_it_syncs(seal_key):
    with RedisServer() as server:
        permit([server], *LEAST, *extra("A server without"), *extra("A database"))
        shop = Shop(f"redis://shop:PASSWORD@{HOST}:{server.port}/2?client_name=shop", "shop")
        async with shop.app.worker():
            assert await shop.Till.ref("main").add(1) == 1
        assert denied([server]) == set()


@pytest.mark.slow
async def test_a_cluster(seal_key, tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "8")
    with RedisCluster() as cluster:
        permit(cluster.servers, *LEAST, *extra("A Cluster"))
        url = cluster.url.replace("//", "//shop:PASSWORD@")
        await work_and_move(url, cluster.servers, tmp_path)


@pytest.mark.slow
async def test_sentinel(seal_key, tmp_path):
    with RedisSentinel() as group:
        permit(group.servers, *LEAST)
        permit(group.sentinels, *OF_SENTINELS)
        url = group.url.replace("//", "//shop:PASSWORD@")
        url += "?sentinel_username=shop&sentinel_password=PASSWORD"
        await work_and_move(url, group.servers, tmp_path)
        assert denied(group.sentinels) == set()
