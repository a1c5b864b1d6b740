"""The dashboards and the rules, against a real Prometheus."""

import asyncio
import json
import math
import re
import runpy
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlencode

import pytest
import yaml

from tests.ops.programs import DEPLOY, output, program, running
from tests.ops.scraping import get, status
from tests.support.processes import phase, until
from tests.support.servers import HOST, wait_until

RULES = DEPLOY / "prometheus/rules.yml"


def rules():
    return yaml.safe_load(RULES.read_text())["groups"][0]["rules"]


def boards():
    return [json.loads(path.read_text()) for path in DEPLOY.glob("grafana/dashboards/*.json")]


def test_the_dashboards_are_what_the_sdk_generates():
    generated = runpy.run_path(str(DEPLOY / "grafana/generate.py"))["dashboards"]()
    stored = {path.name: path.read_text() for path in DEPLOY.glob("grafana/dashboards/*")}
    assert stored == generated, "Run python deploy/grafana/generate.py"


def test_every_alert_has_an_action_and_a_test():
    alerts = {rule["alert"]: rule for rule in rules() if "alert" in rule}
    tests = yaml.safe_load(RULES.with_name("rules.test.yml").read_text())["tests"]
    assert alerts.keys() == {test["name"] for test in tests if "alert_rule_test" in test}
    assert all(rule["annotations"]["action"] for rule in alerts.values())


@pytest.mark.slow
def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    output("promtool", "check", "config", RULES.with_name("prometheus.yml"))
    assert "SUCCESS" in output("promtool", "test", "rules", RULES.with_name("rules.test.yml"))


class Prometheus:
    def __init__(self, port):
        self.port = port

    def ask(self, path, **parameters):
        code, body = get(self.port, f"/api/v1/{path}?{urlencode(parameters)}")
        assert code == 200, body
        return json.loads(body)["data"]

    def values(self, query):
        numbers = (float(row["value"][1]) for row in self.ask("query", query=query)["result"])
        return [number for number in numbers if math.isfinite(number)]


@contextmanager
def prometheus(folder, port, targets):
    """With deploy's configuration, but for its targets and its pace."""
    config = yaml.safe_load(RULES.with_name("prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(RULES.with_name(name)) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [f"{HOST}:{target}" for target in targets]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = ["--config.file=prometheus.yml", f"--web.listen-address={HOST}:{port}"]
    with running(program("prometheus"), *flags, "--storage.tsdb.path=data", cwd=folder):
        wait_until(lambda: status(port, "/-/ready") == 200, "Prometheus to start")
        yield Prometheus(port)


AGENTS = """
@step(retry=Retry(attempts=2, backoff=0.01))
async def think(n: int) -> None:
    await asyncio.sleep(0.02)
    current_step().usage(input_tokens=100, output_tokens=20, cost=0.01)
    if n % 10 == 0 or (n % 5 == 0 and current_step().attempt == 1):
        raise ValueError("overloaded")

@step
async def stall() -> None:
    note(os.getpid())
    if os.environ.get("DOOMED"):
        await asyncio.Event().wait()

@app.task
async def agent(n: int) -> None:
    await think(n)
    await asyncio.sleep(0.02)

@app.task(queue="long")
async def long_agent() -> None:
    await think(1)
    await stall()

@app.task
async def ask() -> None:
    await require_approval("send", {})
"""


@pytest.mark.slow
async def test_every_panel_has_data_from_workers_under_load_with_a_kill(
    fleet, port, tmp_path, monkeypatch
):
    monkeypatch.setenv("PERDURE_HISTORY_URL", f"sqlite:///{tmp_path}/history.sqlite")
    code, ports = fleet.deploy(AGENTS), [port(), port()]
    queues, ended = ("--queue", "long", "--queue", "default"), []
    doomed = fleet.start("--metrics-port", ports[0], *queues, DOOMED="1")

    async def load():
        while not stop.is_set():
            calls = (code.agent(n) for n in range(20))
            ended.extend(await asyncio.gather(*calls, return_exceptions=True))

    async def expect(query, wanted):
        await until(lambda: asyncio.to_thread(lambda: server.values(query) == [wanted]), query)

    async with code.app:
        victim = await code.long_agent.spawn()
        await until(fleet.notes)
        await phase(await code.ask.spawn(), "waiting")
        assert "perdure_fleet_workers" in get(ports[0], "/metrics")[1]
        fleet.start("--metrics-port", ports[1], "--processes", 2, *queues)
        with prometheus(tmp_path, port(), ports) as server:
            await expect("sum(up)", 2)
            await expect("sum(perdure_fleet_workers)", 3)
            stop, loading = asyncio.Event(), asyncio.create_task(load())
            await expect('count(rate(perdure_runs_total{name="agent",outcome="done"}[1m]) > 0)', 2)
            doomed.crash()
            await victim.result()
            await expect("sum(perdure_fleet_workers)", 2)
            await expect("sum(increase(perdure_reclaims_total[5m])) > bool 0", 1)
            await expect('sum(perdure_spared_cost_total{name="long_agent"})', 0.01)
            stop.set()
            await loading
            await expect('sum(perdure_fleet_runs{name="agent"})', len(ended))
            await expect("sum(perdure_fleet_pending_approvals)", 1)
            await expect("app:perdure_demand:sum", 0)

            queries = list(panel_queries(fleet.name))
            assert len(queries) > 40
            for title, query in queries:
                wait_until(partial(server.values, query), f"data in {title}: {query}", 20)
            assert server.ask("label/app/values", **{"match[]": "perdure_slots"}) == [fleet.name]
            stored = server.ask("label/__name__/values")
            assert set(re.findall(r"\bperdure_\w+", " ".join(r["expr"] for r in rules()))) <= set(
                stored
            )
            assert {rule["health"] for rule in server.ask("rules")["groups"][0]["rules"]} == {"ok"}


def panel_queries(app):
    variables = {"$app": app, "$__rate_interval": "1m", "$__range": "1h"}
    for panel in (panel for board in boards() for panel in board["panels"]):
        for target in panel["targets"] if panel["type"] != "row" else ():
            yield panel["title"], re.sub(r"\$\w+", lambda m: variables[m[0]], target["expr"])
