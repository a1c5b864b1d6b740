"""The parts that the adapters share."""

import importlib
import re
import sys
import threading
import tomllib
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from pydantic import BaseModel, ConfigDict

from perdure import NotDurable
from perdure.integrations.common import versions
from perdure.integrations.common.lending import lent

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("found", ["2.84.9", "2.86.0", "2.86.0b1", "3.0", "2.9", "unknown"])
def test_an_untested_version_is_refused_at_import(monkeypatch, found):
    monkeypatch.setattr(metadata, "version", lambda name: found)
    monkeypatch.delitem(sys.modules, "perdure.integrations.pydantic_ai", raising=False)
    [wanted] = PROJECT["optional-dependencies"]["pydantic-ai"][-1:]
    with pytest.raises(ImportError, match=f"{found} is installed.*{re.escape(wanted)}"):
        importlib.import_module("perdure.integrations.pydantic_ai")


def test_a_tested_version_passes_and_a_missing_one_names_the_extra(monkeypatch):
    with pytest.raises(ModuleNotFoundError, match="extra `thing`"):
        versions.require_tested("no-such-framework", "1", "2", extra="thing")
    for found in ("2.85", "2.85.0", "2.85.12.post1"):
        monkeypatch.setattr(metadata, "version", lambda name, found=found: found)
        assert versions.require_tested("framework", "2.85.0", "2.86", extra="thing") is None


class Client:
    def __init__(self):
        self.lock, self.sent = threading.Lock(), 0


@dataclass
class Record:
    client: object
    notes: list = field(default_factory=list)
    count: int = 0


@dataclass(slots=True)
class Slotted:
    client: object
    notes: list = field(default_factory=list)
    count: int = 0


class Model(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    client: Client
    notes: list = []
    count: int = 0


class Plain:
    def __init__(self, client):
        self.client, self.notes, self.count = client, [], 0

    @cached_property
    def derived(self):
        return 1


def namespace(client):
    return SimpleNamespace(client=client, notes=[], count=0)


HOLDERS = pytest.mark.parametrize("holder", [Record, Slotted, Model, Plain, namespace])
CHANGES = {
    "append": lambda deps: deps.notes.append(Client()),
    "set": lambda deps: setattr(deps, "count", 1),
    "swap": lambda deps: setattr(deps, "client", Client()),
}


@HOLDERS
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_beside_a_client_is_refused(holder, change):
    deps = holder(client=(client := Client()))
    with pytest.raises(NotDurable, match="A tool changed deps"), lent(deps, "deps", "") as own:
        CHANGES[change](own)
    assert (deps.client, deps.notes, deps.count) == (client, [], 0)


@HOLDERS
def test_a_client_is_shared_and_may_change(holder):
    deps = holder(client=Client())
    with lent(deps, "deps", "") as own:
        own.client.sent += 1
        deps.notes.append("from the handler, meanwhile")
    assert deps.client.sent == 1


def test_changes_are_seen_at_any_depth_and_when_the_tool_fails():
    deps = {"inner": [Record(Client(), [Counter()])]}
    deps["itself"] = deps
    with pytest.raises(NotDurable, match="notes"), lent(deps, "deps", "") as own:
        own["itself"]["inner"][0].notes[0]["tea"] += 1
        raise ValueError
    assert deps["inner"][0].notes == [Counter()]


class Tally:
    def __init__(self):
        self._total = 0


def test_a_change_inside_a_plain_object_is_refused():
    deps = Record(Client(), [Tally()])
    with pytest.raises(NotDurable, match="notes"), lent(deps, "deps", "") as own:
        own.notes[0]._total += 1
    assert deps.notes[0]._total == 0


def test_a_change_to_a_buffer_is_refused():
    with pytest.raises(NotDurable), lent(deps := [bytearray()], "deps", "") as own:
        own[0].append(1)
    assert deps == [b""]


def test_a_change_to_a_clients_own_state_is_logged(caplog):
    deps = Plain(Client())
    deps._cart = []
    with lent(deps, "logged", "") as own:
        own._cart.append("tea")
        own._token = "secret"
        own.client.sent += 1
    places = {record.args[0] for record in caplog.records}
    assert places == {"logged._cart", "logged._token", "logged.client"}


def test_private_attributes_and_a_librarys_client_are_left_alone():
    deps, client = Plain(Client()), httpx.AsyncClient()
    with lent(deps, "deps", "") as own, lent(client, "deps", "") as same:
        own._connection = own.derived
    assert deps._connection == 1 and same is client
