"""Each mistake gets one line and a non-zero exit, and nothing is written."""

import io
import secrets
import subprocess
import sys

import pytest

from perdure.ops.cli import COMMANDS
from tests.support.processes import PAYLOAD_MIB
from tests.support.servers import RedisServer

APP = """
@app.task
async def double(n: int) -> int:
    return 2 * n

@app.task
async def echo(value: object) -> object:
    return value

@app.actor
class Box(Actor):
    @handler
    async def put(self) -> None: ...
"""


async def create(app):
    async with app:
        pass


@pytest.mark.parametrize(
    ("source", "attribute", "words"),
    [
        ("x = 1\n1 / 0", "app", ["ZeroDivisionError", "line 2"]),
        ("def f(:", "app", ["SyntaxError", "line 1"]),
        ("import not_installed", "app", ["Cannot import", "not_installed"]),
        ("raise SystemExit(4)", "app", ["SystemExit"]),
        ("import perdure\nshop = perdure.App('shop')", "app", ["no App called 'app'", ":shop"]),
        ("import perdure\napp = perdure.App('a b')", "app", ["app's name", "line 2"]),
        (None, "app", ["There is no module"]),
    ],
)
async def test_a_module_that_will_not_import(perdure, tmp_path, source, attribute, words):
    name = "m" + secrets.token_hex(4)
    if source:
        (tmp_path / f"{name}.py").write_text(source)
    (await perdure("spawn", "x", "--app", f"{name}:{attribute}")).refused(1, *words)
    assert not (tmp_path / ".perdure").exists()


async def test_an_app_is_found_by_its_path(perdure, tmp_path):
    package = tmp_path / "src" / ("p" + secrets.token_hex(4))
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("NAME = 'found'")
    (package / "main.py").write_text("import perdure\nfrom . import NAME\napp = perdure.App(NAME)")
    (await perdure("spawn", "x", "-a", f"{package}/main.py:app")).refused(2, "The app found has")
    (await perdure("spawn", "x", "-a", "nowhere.py:app")).refused(1, "There is no file")
    (tmp_path / "json.py").touch()
    (await perdure("spawn", "x", "-a", "json.py:app")).refused(1, "Another module is called json")


async def test_no_app_or_the_wrong_folder(perdure, tmp_path):
    (await perdure("ls")).refused(2, "--app", "PERDURE_APP")
    for words in (["ls"], ["export", "file"], ["rotate-key"]):
        (await perdure(*words, "--app", "shop")).refused(1, "There is no data", "PERDURE_URL")
    assert not list(tmp_path.iterdir())


async def test_a_mistyped_name_is_not_taken_for_an_empty_app(perdure, app, monkeypatch):
    monkeypatch.setenv("PERDURE_URL", app.url)
    doctor = await perdure("doctor", "--app", app.name)
    assert doctor.code == 0 and "There is no app" in doctor.out
    for words in (["ls"], ["approvals"], ["cancel", "--name", "x", "--yes"], ["export", "file"]):
        (await perdure(*words, "--app", app.name)).refused(1, f"There is no app {app.name}")
    # None of them has bound the name to the key that it had.
    monkeypatch.setenv("PERDURE_SEAL_KEY", (await perdure("keygen", "--json")).json["key"])
    async with app:
        assert (await perdure("ls", "--json", "--app", app.name)).json == []


async def test_looking_with_the_code_creates_no_app_either(perdure, deploy):
    name = deploy(APP).app.name
    for words in (["check"], ["ls"], ["state", "Box", "k"], ["signal", "r", "go"], ["check"]):
        (await perdure(*words)).refused(1, f"There is no app {name}")
    assert (await perdure("spawn", "double", 1)).code == 0
    assert (await perdure("check", "--json")).json["checked"] == 1


async def test_stdin_is_read_once(perdure, deploy, monkeypatch):
    deploy(APP)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"1")))
    (await perdure("spawn", "echo", "@-", "@-")).refused(2, "Argument 2 is not JSON")


async def test_an_event_that_has_not_happened(perdure, deploy):
    code = deploy(APP)
    async with code.app.worker():
        run = await code.Box.ref("k").put.send()
        await run.result()
        last = (await run.status()).cursor
    for words in (
        ["state", "Box", "k", "--at"],
        ["show", run.id, "--after"],
        ["tail", run.id, "--after"],
        ["tail", "Box", "k", "--no-follow", "--after"],
    ):
        assert (await perdure(*words, last)).code == 0
        (await perdure(*words, last + 1)).refused(1, f"no event {last + 1}. Its last is {last}.")


async def test_a_wrong_url_or_a_server_that_is_down(perdure, monkeypatch, seal_key):
    with RedisServer() as server:
        server.kill()
        for url, code in ((server.url.replace("redis:", "http:"), 1), (server.url, 3)):
            monkeypatch.setenv("PERDURE_URL", url.replace("//", "//user:hunter2@"))
            for command in ("ls", "doctor"):
                outcome = await perdure(command, "--app", "shop")
                outcome.refused(code)
                assert "hunter2" not in outcome.err


async def test_a_missing_or_wrong_seal_key(perdure, deploy, monkeypatch):
    await create(deploy(APP).app)
    with monkeypatch.context() as patch:
        patch.setenv("PERDURE_SEAL_KEY", (await perdure("keygen")).out.strip())
        (await perdure("spawn", "double", 1)).refused(1, "not the one", "PERDURE_SEAL_KEY")
        (await perdure("rotate-key")).refused(1, "PERDURE_OLD_SEAL_KEY")
        patch.delenv("PERDURE_SEAL_KEY")
        (await perdure("spawn", "double", 1)).refused(1, "perdure keygen")
    assert (await perdure("ls", "--json")).json == []


async def test_calls_that_are_refused(perdure, deploy, tmp_path):
    await create(deploy(APP).app)
    (tmp_path / "big").write_text('"' + "x" * (PAYLOAD_MIB + 1) * 2**20 + '"')
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**32)
    (tmp_path / "binary").write_bytes(b"\x80\x81\x82\x83")
    for words, code, hint in [
        (["spawn", "triple", "1"], 2, "It has: double"),
        (["spawn", "double", '"many"'], 1, "argument n of double"),
        (["spawn", "double"], 1, "Give the arguments of double(n)"),
        (["spawn", "double", "n=1", "n=2"], 2, "twice"),
        (["spawn", "double", "{"], 2, "not JSON"),
        (["spawn", "double", "[" * 100_000], 2, "not JSON"),
        (["spawn", "echo", "NaN"], 2, "finite"),
        (["signal", "r", "go", "[1e999]"], 2, "finite"),
        (["spawn", "double", "@binary"], 2, "not JSON"),
        (["spawn", "double", "@absent"], 1, "absent"),
        (["spawn", "double", "1", "--key", "k"], 2, "is a task"),
        (["spawn", "double", "1", "--delay", "nan"], 1, "delay"),
        (["spawn", "double", "1", "--id", "x" * 2000], 1, "1,024"),
        (["spawn", "Box.put"], 2, "--key"),
        (["spawn", "echo", "[" * 600 + "]" * 600], 1, "value of echo"),
        (["spawn", "echo", "@big"], 1, f"{PAYLOAD_MIB} MiB"),
        (["spawn", "echo", "@huge"], 1, "over 256 MiB of JSON, and the limit of a payload is 128"),
        (["signal", "r", "go", "yes"], 2, "quotes"),
        (["state", "Crate", "k"], 2, "It has: Box"),
        (["ls", "--project", "\udcff"], 2, "UTF-8"),
        (["show", "\udcff"], 2, "UTF-8"),
        (["cancel", "a", "\udcff"], 2, "UTF-8"),
        (["tail", "\udcff", "k"], 2, "UTF-8"),
        (["state", "Box", "\udcff"], 2, "UTF-8"),
        (["approvals", "grant", "\udcff"], 1, "Unicode"),
        (["approvals", "grant", "x"], 1, "`perdure approvals` lists"),
        (["approvals", "revoke", "x"], 1, "`perdure approvals grants` lists"),
        (["approvals", "--project", "p", "grants"], 2, "after `grants`"),
    ]:
        (await perdure(*words)).refused(code, hint)
    assert (await perdure("ls", "--json")).json == []


async def test_a_wrong_id(perdure, deploy):
    await create(deploy(APP).app)
    for command in ("show", "tail", "cancel", "resume", "delete"):
        (await perdure(command, "nobody")).refused(1, "There is no run nobody")
    (await perdure("signal", "nobody", "go")).refused(1, "There is no run nobody")
    for command in ("state", "tail", "delete"):
        (await perdure(command, "Box", "nobody")).refused(1, "There is no actor Box")


async def test_every_command_has_help_and_completes(perdure, monkeypatch):
    overview = (await perdure("--help")).out
    for name in (name for panel in COMMANDS.values() for name in panel):
        outcome = await perdure(name, "--help")
        assert name in overview and outcome.code == 0 and f"perdure {name}" in outcome.out
    monkeypatch.setenv("_PERDURE_COMPLETE", "complete_bash")
    for typed, wanted in (("perdure doc", "doctor"), ("perdure ls --phase pa", "parked")):
        monkeypatch.setenv("COMP_WORDS", typed)
        monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
        assert (await perdure()).out.split() == [wanted]


def test_help_imports_none_of_the_library():
    command = [sys.executable, "-X", "importtime", "-m", "perdure", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imports
    assert not any(name in imports for name in ("perdure_actors", "pydantic", "redis"))
