"""An app's own secret names and patterns reach what shows its data without its code."""

import os

import httpx

from perdure import App
from perdure.ops.archive import Archive, export_app, import_app
from perdure.ops.console import running_console

TEXT = "ward W-1234, bed B-5678"


async def admit(app, run_id, **rules):
    """Start a run from a client with these rules."""
    app = App(app.name, app.url, **rules)

    @app.task(name="admit")
    async def task(text: str) -> None: ...

    async with app:
        await task.options(id=run_id).spawn(TEXT)


async def masked(app):
    async with App(app.name, app.url) as bare:
        return bare.sanitizer.text(TEXT)


async def test_each_process_adds_its_rules_until_they_are_reset(perdure, deploy):
    code = deploy('app = App(app.name, app.url, secret_patterns=["B-[0-9]+"])')
    await admit(code.app, "a", secret_patterns=["W-[0-9]+"])
    await admit(code.app, "b", secret_patterns=["B-[0-9]+"])
    await admit(code.app, "c")
    show = ("show", "a", "--json", "--app", code.app.name)
    assert (await perdure(*show)).json["arguments"] == {"text": "ward [secret], bed [secret]"}
    assert (await perdure("reset-masks")).code == 0
    assert (await perdure(*show)).json["arguments"] == {"text": "ward W-1234, bed [secret]"}


async def test_a_console_learns_of_rules_that_come_after_its_start(app):
    async with running_console(app, port=0) as url, httpx.AsyncClient(trust_env=False) as web:
        await admit(app, "a", secret_patterns=["W-[0-9]+"])
        base, _, token = url.partition("/?token=")
        page = await web.get(f"{base}/run?id=a", headers={"Authorization": f"Bearer {token}"})
    assert "ward [secret], bed" in page.text and "W-1234" not in page.text


async def test_an_archive_carries_the_rules(app, tmp_path):
    await admit(app, "a", secret_keys=["ward"], secret_patterns=["B-[0-9]+"])
    await export_app(app, path := tmp_path / "archive")
    vault = Archive(path).vault(os.environ["PERDURE_SEAL_KEY"])
    assert vault.sanitizer.view({"ward": "W", "x": "B-1"}) == {"ward": "[secret]", "x": "[secret]"}
    copy = App(app.name + "copy", app.url, secret_patterns=["ward"])
    async with copy:  # which stores its rule under a data key that the import replaces
        pass
    await import_app(copy, path)
    assert await masked(copy) == "ward W-1234, bed [secret]"
