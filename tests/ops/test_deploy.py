"""The files in deploy/: checked by their own tools, and their commands run without containers.

In place of a container's files there is a folder, and in place of its network, loopback ports.
"""

import json
import os
import random
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.ops.programs import DEPLOY, PATH, ROOT, output, program, running
from tests.ops.scraping import get, scrape, status
from tests.ops.test_repair_log import log_checker
from tests.support.servers import HOST, logs, server_program, wait_until
from tests.support.servers.postgres import PostgresServer, programs

pytestmark = pytest.mark.slow

NAMES = ("REDIS_PASSWORD", "PERDURE_SEAL_KEY", "PERDURE_CONSOLE_TOKEN", "GRAFANA_PASSWORD")
NAMES += ("POSTGRES_PASSWORD",)
SECRETS = {name: secrets.token_hex(32) for name in NAMES}
COMPOSE = ("--env-file", os.devnull, "-f", DEPLOY / "compose.yaml", "config", "--format", "json")
#: What a worker may take after --grace: the drain's last half second, and `Worker._leave`.
LEAVING_SECONDS = 10


@pytest.fixture(scope="module")
def compose():
    return json.loads(output("docker-compose", *COMPOSE, env=SECRETS))["services"]


@pytest.fixture(scope="module")
def manifests():
    return output("kustomize", "build", DEPLOY)


def pods(manifests):
    specs = (item.get("spec", {}).get("template") for item in yaml.safe_load_all(manifests))
    return {spec["spec"]["containers"][0]["name"]: spec["spec"] for spec in specs if spec}


def option(command, name):
    return int(command[command.index(name) + 1])


@pytest.mark.parametrize("missing", NAMES)
def test_compose_has_no_default_for_a_secret(missing):
    env = {name: value for name, value in SECRETS.items() if name != missing}
    command = [program("docker-compose"), *COMPOSE]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode and missing in done.stderr


def test_compose_publishes_on_loopback_and_its_parts_find_each_other(compose):
    assert {p["host_ip"] for s in compose.values() for p in s.get("ports", ())} == {HOST}
    mounts = {v["target"]: v for s in compose.values() for v in s.get("volumes", ())}
    assert compose["redis"]["entrypoint"][1] in mounts
    assert all(Path(v["source"]).exists() for v in mounts.values() if v["type"] == "bind")
    worker = compose["worker"]
    assert "ports" not in worker
    minutes, seconds = map(int, re.findall(r"\d+", worker["stop_grace_period"]))
    assert minutes * 60 + seconds >= option(worker["command"], "--grace") + LEAVING_SECONDS

    def read(path):
        return yaml.safe_load((DEPLOY / path).read_text())

    (found,) = read("prometheus/prometheus.yml")["scrape_configs"][0]["dns_sd_configs"]
    assert (found["names"], found["port"]) == (
        ["worker"],
        option(worker["command"], "--metrics-port"),
    )
    (source,) = read("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{compose['prometheus']['ports'][0]['target']}"
    (provider,) = read("grafana/provisioning/dashboards/perdure.yml")["providers"]
    assert mounts[provider["options"]["path"]]["source"] == str(DEPLOY / "grafana/dashboards")


def test_the_manifests_fit_the_schemas_the_drain_and_the_metric(manifests, tmp_path):
    (tmp_path / "all.yaml").write_text(manifests)
    validator = str(Path(sys.executable).with_name("kubernetes-validate"))
    items = {item["kind"]: item for item in yaml.safe_load_all(manifests)}
    report = output(validator, "--strict", tmp_path / "all.yaml")
    assert report.count("INFO") == manifests.count("\n---\n") + 1, report
    worker = pods(manifests)["worker"]
    arguments = worker["containers"][0]["args"]
    assert worker["terminationGracePeriodSeconds"] >= option(arguments, "--grace") + LEAVING_SECONDS
    (metric,) = items["HorizontalPodAutoscaler"]["spec"]["metrics"]
    adapter = yaml.safe_load((DEPLOY / "kubernetes/adapter-values.yaml").read_text())
    (rule,) = adapter["rules"]["external"]
    assert f"record: {rule['seriesQuery']}\n" in (DEPLOY / "prometheus/rules.yml").read_text()
    wanted = {"name": rule["name"]["as"], "selector": {"matchLabels": {"app": "example"}}}
    assert metric["external"]["metric"] == wanted
    assert int(metric["external"]["target"]["averageValue"]) < option(arguments, "--concurrency")


class Image(NamedTuple):
    folder: Path
    env: dict
    entrypoint: list
    command: list
    user: str


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Follow the Dockerfile's instructions in a folder, with this Python as the base image."""
    root = tmp_path_factory.mktemp("image")
    app = shutil.copytree(DEPLOY / "example", root / "context")
    (app / ".env").write_text("MODEL_KEY=private")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{PATH}"}
    lines = (DEPLOY / "Dockerfile").read_text().replace("/opt/", f"{root}/").splitlines()
    said, folder = {}, None
    for verb, rest in (line.split(" ", 1) for line in lines if line[:1].isalpha()):
        said[verb] = rest
        if verb == "WORKDIR":
            (folder := Path(rest)).mkdir(exist_ok=True)
        elif verb == "RUN" and not rest.startswith("useradd"):
            subprocess.run(rest, shell=True, check=True, cwd=folder, env=env)
        elif verb == "COPY" and folder:
            copy(rest.split(), folder, app)
    variables = dict(pair.split("=") for pair in shlex.split(said["ENV"].replace("$PATH", PATH)))
    entrypoint, command = json.loads(said["ENTRYPOINT"]), json.loads(said["CMD"])
    return Image(folder, variables, entrypoint, command, said["USER"])


def copy(words, folder, app):
    *sources, target = words
    if sources[0] == "--from=build":  # the stages share the one folder
        assert sources[1:] == [target] and Path(target).is_dir()
        return
    for source in [app] if sources[0] == "--from=app" else (ROOT / name for name in sources):
        if source.is_dir():
            shutil.copytree(source, folder / target, dirs_exist_ok=True)
        else:
            shutil.copy(source, folder / target)


@pytest.mark.timeout(600)
def test_the_image_is_not_root_and_holds_no_env_file(image):
    assert int(image.user) > 0
    assert (image.folder / "main.py").exists() and not (image.folder / ".env").exists()


class Machine(ExitStack):
    """Runs containers' commands here. Their addresses, ports and paths are replaced."""

    def __init__(self, image, folder, port):
        super().__init__()
        self.image, self.ports = image, {n: port() for n in (5432, 6379, 8642, 9090, 9464)}
        self.folder, self.tools = folder, log_checker(folder)
        self.places = {
            "0.0.0.0": HOST,
            "@redis:": f"@{HOST}:",
            "@perdure-redis:": f"@{HOST}:",
            "@postgres:": f"@{HOST}:",
            "@perdure-postgres:": f"@{HOST}:",
            "pg_isready": str(programs() / "pg_isready"),
            "docker-entrypoint.sh": "env",
            "redis-server": server_program(),
            "/etc/redis": str(DEPLOY),
            "/etc/prometheus": str(folder),
            "=/prometheus": f"={folder}/series",
            "/data": str(folder),
        }

    def local(self, text):
        text = re.sub(r"\b(5432|6379|8642|9090|9464)\b", lambda m: str(self.ports[int(m[0])]), text)
        return re.sub("|".join(map(re.escape, self.places)), lambda m: self.places[m[0]], text)

    def _options(self, env):
        variables = self.image.env | {name: self.local(value) for name, value in env.items()}
        variables["PATH"] += f":{self.tools}"
        return {"env": variables, "cwd": self.image.folder}

    def start(self, command, env):
        return self.enter_context(running(*map(self.local, command), **self._options(env)))

    def run(self, command, env):
        words = [*map(self.local, command)]
        return subprocess.run(words, capture_output=True, text=True, **self._options(env))

    def start_redis(self, command, check, env):
        process = self.start([*command, "--port", "6379"], env)
        wait_until(lambda: self.run(check, env).returncode == 0, "Redis to be healthy")
        assert self.run(check, {}).returncode != 0, "It needs no password"
        return process

    def start_postgres(self, check, env):
        """As the image's entry point does: one user, with a password and a database of its name."""
        server = PostgresServer()
        server.password, self.ports[5432] = env["POSTGRES_PASSWORD"], server.port
        assert self.run(check, {}).returncode != 0
        self.enter_context(server)._execute(f"CREATE DATABASE {env['POSTGRES_USER']}")
        assert self.run(check, {}).returncode == 0

    def cut_power(self, server, command, check, env):
        """Tear the log and start Redis again. Returns the new process."""
        server.kill()
        server.wait()
        torn = logs.tear(self.folder, random.Random(len(logs.copies(self.folder))))
        server = self.start_redis(command, check, env)
        assert torn in logs.copies(self.folder)
        return server

    def check_the_app(self, worker, env):
        """A run is executed and counted, the console needs its token, and the worker drains."""
        done = self.run([*self.image.entrypoint, "spawn", "answer", '"up"', "--wait"], env)
        assert "UP" in done.stdout, done.stderr
        wait_until(lambda: scrape(self.ports[9464])("runs_total", name="answer", outcome="done"))
        wait_until(lambda: scrape(self.ports[9464])("fleet_history_up"))
        assert wait_until(lambda: status(self.ports[8642], "/")) == 401
        token = SECRETS["PERDURE_CONSOLE_TOKEN"]
        assert status(self.ports[8642], "/", Authorization=f"Bearer {token}") == 200
        worker.terminate()
        assert worker.wait(60) == 0


@pytest.mark.timeout(600)
def test_composes_commands_serve_an_app_whose_runs_outlive_power_cuts(
    compose, image, tmp_path, port
):
    redis, worker, console = (compose[name] for name in ("redis", "worker", "console"))
    env = worker["environment"]
    with Machine(image, tmp_path, port) as machine:
        postgres = compose["postgres"]
        machine.start_postgres(postgres["healthcheck"]["test"][1:], postgres["environment"])
        check = ["sh", "-c", redis["healthcheck"]["test"][1]]
        start = ([*redis["entrypoint"], *redis["command"]], check, redis["environment"])
        server = machine.start_redis(*start)
        process = machine.start([*image.entrypoint, *worker["command"]], env)
        machine.start([*image.entrypoint, *console["command"]], console["environment"])
        wait_until(lambda: machine.run(worker["healthcheck"]["test"][1:], env).returncode == 0)
        machine.check_the_app(process, env)

        machine.cut_power(machine.cut_power(server, *start), *start)
        machine.start([*image.entrypoint, *image.command], env)
        wait_until(lambda: status(machine.ports[9464], "/readyz") == 200)
        assert scrape(machine.ports[9464])("fleet_runs", name="answer", phase="done") >= 1

        # No job: finding the workers takes Compose's DNS. test_prometheus.py scrapes them.
        (tmp_path / "prometheus.yml").write_text(f"rule_files: [{DEPLOY}/prometheus/rules.yml]")
        machine.start([program("prometheus"), *compose["prometheus"]["command"]], {})
        wait_until(lambda: status(machine.ports[9090], "/-/ready") == 200)
        assert "PerdureRunsParked" in get(machine.ports[9090], "/api/v1/rules")[1]


def resolve(container, manifests):
    """A container's environment and arguments, as the kubelet makes them."""
    maps = {item["metadata"]["name"]: item.get("data") for item in yaml.safe_load_all(manifests)}
    env = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)

    for source in container.get("envFrom", ()):
        env |= maps[source["configMapRef"]["name"]] if "configMapRef" in source else {}
    for item in container["env"]:
        secret = item.get("valueFrom", {}).get("secretKeyRef")
        env[item["name"]] = SECRETS[secret["key"]] if secret else expand(item["value"])
    return [*map(expand, container.get("command") or container.get("args", ()))], env


def passes(machine, container, probe):
    how = probe.get("httpGet") or probe["tcpSocket"]
    named = {port["name"]: port["containerPort"] for port in container["ports"]}
    port = machine.ports[named[how["port"]]]
    if "path" in how:
        return status(port, how["path"]) == 200
    with socket.socket() as caller:
        return caller.connect_ex((HOST, port)) == 0


@pytest.mark.timeout(600)
def test_the_manifests_commands_serve_an_app_and_pass_their_probes(
    manifests, image, tmp_path, port
):
    containers = {name: pod["containers"][0] for name, pod in pods(manifests).items()}
    files = {name for item in yaml.safe_load_all(manifests) for name in item.get("data", ())}
    assert {"redis.conf", "repair-log.sh"} <= files
    with Machine(image, tmp_path, port) as machine:
        check = containers["postgres"].pop("readinessProbe")["exec"]["command"]
        machine.start_postgres(check, resolve(containers["postgres"], manifests)[1])
        command, env = resolve(containers["redis"], manifests)
        check = containers["redis"].pop("readinessProbe")["exec"]["command"]
        machine.cut_power(machine.start_redis(command, check, env), command, check, env)
        for name in ("console", "worker"):
            command, env = resolve(containers[name], manifests)
            process = machine.start([*image.entrypoint, *command], env)
        probes = [(c, c[key]) for c in containers.values() for key in c if key.endswith("Probe")]
        assert len(probes) == 7
        wait_until(lambda: all(passes(machine, *probe) for probe in probes), "the probes")
        machine.check_the_app(process, env)
