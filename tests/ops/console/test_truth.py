"""In a browser: a page says only what is so."""

import asyncio
import re
from contextlib import suppress

import pytest
from playwright.async_api import expect

from perdure import Actor, App, RunCancelled, handler, wait_signal
from perdure.ops.console import pages
from perdure.ops.inspect import actors
from perdure_streams.errors import Unavailable
from tests.ops.console.browsing import button, cooled, update, visit
from tests.support.processes import phase, until

pytestmark = pytest.mark.slow


async def test_actors_are_shown_as_the_code_sees_them_and_none_is_hidden(app, page, monkeypatch):
    monkeypatch.setattr(actors, "MOST_MESSAGES", 64)
    old = App(app.name, app.url)

    @old.actor(name="Chat")
    class Before(Actor):
        name: str = ""

        @handler
        async def say(self, text: str) -> None:
            self.name = text

    @app.actor(version=2)
    class Chat(Actor):
        title: str = ""
        mood: str = "calm"

        @classmethod
        def migrate(cls, state, version):
            return {"title": state["name"].upper()}

    async with old.worker():
        first = await Before.ref("quiet").say.send("hello")
        await first.result()
        await asyncio.gather(*(Before.ref("busy").say("x") for _ in range(270)))
        await cooled(old, first)
    await visit(page, "/actors")
    await page.locator("#quiet").get_by_text("Chat / quiet").click()
    await expect(page.locator("#state dl")).to_have_text(re.compile(r"title\s*HELLO\s*mood\s*calm"))
    await expect(page.locator("#state")).to_contain_text("Migrated from version 1 to 2")
    await visit(page, "/actors", type="Chat")
    await expect(page.locator("#keys a")).to_have_text(["busy", "quiet"])


async def test_a_killed_worker_is_not_live_for_its_lease(fleet, page_of):
    module = fleet.deploy("@app.task\nasync def job() -> None: ...")
    worker = fleet.start("--lease", 3600, wait=False)
    async with page_of(module.app) as page:
        await asyncio.to_thread(worker.ready)
        await visit(page, "/workers")
        await expect(page.locator("tbody .pill")).to_have_text("live")
        worker.crash()

        async def none_is_live():
            await visit(page, "/")
            return await page.locator("#idle").count()

        await until(none_is_live)
        await visit(page, "/workers")
        await expect(page.locator("tbody .pill.ok")).to_have_count(0)


async def test_ended_waits_cancelled_children_and_times(app, page):
    @app.task
    async def child() -> None:
        await wait_signal("never")

    @app.task
    async def job() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(wait_signal("early"), 0.01)
        with suppress(RunCancelled):
            await child.options(id="child")()
        await asyncio.gather(*(wait_signal(f"late{number}") for number in range(4)))

    async def waits_for_late():
        return "late" in ((await run.status()).waiting_for or "")

    async def child_waits():
        return [found async for found in app.runs(phase="waiting", name="child")]

    async with app.worker():
        run = await job.spawn()
        await (await until(child_waits))[0].cancel()
        await until(waits_for_late)
        await cooled(app, app.get_run("child"))
        await app.set_schedule("nine", job, "0 9 1 1 *", tz="Asia/Tokyo")
    await visit(page, "/run", id=run.id)
    await expect(page.locator(".s-open b")).to_have_text([f"late{n}" for n in range(4)])
    await expect(page.locator(".k-wait.s-dropped")).to_contain_text("did not come")
    await expect(page.locator(".k-call.s-cancelled b")).to_have_text("child")
    await expect(page.locator(".s-failed, .failed")).to_have_count(0)
    await visit(page, "/schedules")
    await expect(page.locator("tbody")).to_contain_text("-01-01 09:00:00 JST")


async def test_a_page_that_is_out_of_date_says_so_and_has_no_dead_buttons(app, page, monkeypatch):
    @app.task
    async def job() -> None: ...

    async def down(*_):
        raise Unavailable("It is down.")

    async def shows(pulse, send):
        await update(page)
        await expect(page.locator("#pulse")).to_have_text(pulse)
        await expect(page.locator("#signal button")).to_be_enabled(enabled=send)
        await expect(page.locator("#trouble")).to_be_visible(visible=not send)

    run = await job.spawn()
    await visit(page, "/run", id=run.id)
    await page.locator("#signal summary").click()
    await page.get_by_label("Name").fill("typed")
    await page.context.set_offline(True)
    await shows("Not updating", send=False)
    await page.context.set_offline(False)
    await shows("Live", send=True)
    with monkeypatch.context() as patch:
        patch.setattr(pages, "timeline", down)
        await shows("Not updating", send=False)
        await expect(page.locator("#trouble")).to_contain_text("The server cannot be reached")
    await shows("Live", send=True)
    await expect(page.get_by_label("Name")).to_have_value("typed")

    await page.evaluate("localStorage.pass = '1.expired'; refresh()")
    await expect(page.locator("#pulse")).to_have_text("Signed out")
    await expect(page.locator("#signal")).to_have_count(0)
    await page.get_by_label("Token").fill("wrong")
    await button(page, "Sign in").click()
    await expect(page.locator("#wrong")).to_be_visible()
    await page.get_by_label("Token").fill(f" {page.token}\u200b ")
    await button(page, "Sign in").click()
    await expect(page.locator("#pulse")).to_have_text("Live")

    await run.cancel()
    await phase(run, "cancelled")
    await run.delete()
    await update(page)
    await expect(page.locator("h1")).to_have_text("Not found")
    await expect(page.locator("#pulse")).to_be_hidden()
    await button(page, "Sign out").click()
    await expect(page.locator("#pulse")).to_have_text("Signed out")


async def test_an_update_keeps_what_is_typed_into_a_form_that_has_a_field_named_id(app, page):
    async def survives(label):
        field = page.get_by_label(label)
        await field.fill("half typed")
        await update(page)
        await expect(field).to_have_value("half typed")
        await expect(field).to_be_focused()

    await visit(page, "/runs", id="x")
    await survives("Go to a run by id")
    await page.evaluate("localStorage.pass = '1.expired'; refresh()")
    await expect(page.locator("#pulse")).to_have_text("Signed out")
    await survives("Token")
