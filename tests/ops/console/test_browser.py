import asyncio

import pytest
from playwright.async_api import expect

from perdure import (
    Actor,
    App,
    Denied,
    current_step,
    emit,
    handler,
    require_approval,
    step,
    wait_signal,
)
from perdure.ops.console.rendering import link
from tests.support.audit import revokers
from tests.support.processes import phase, until

pytestmark = pytest.mark.slow

MARKUP = "../\"'><img class=markup src=x onerror=document.title=1></pre></svg><b class=markup>"


async def test_approve_one_request_and_deny_another(app, page):
    @app.task
    async def refund(order: int) -> str:
        try:
            return (
                await require_approval("refund", {"order": order}, scopes=("once", "project"))
            ).by
        except Denied as denial:
            return str(denial)

    async with app.worker():
        await page.get_by_role("navigation").get_by_text("Approvals").click()
        first, second = [await refund.options(project="p").spawn(n) for n in (1111, 2222)]
        cards = [page.locator(".request", has_text=text) for text in ("1111", "2222")]
        await cards[1].get_by_label("Reason").fill("too much")
        await cards[0].get_by_role("button", name="Approve once").click()
        assert await first.result() == "console"
        # What was typed for one request stays with it when the list moves up.
        await expect(cards[0]).to_have_count(0)
        await cards[1].get_by_role("button", name="Deny").click()
        assert "too much" in await second.result()
        await expect(page.get_by_text("Nothing waits for approval")).to_be_visible()

        await page.mouse.move(0, 0)
        await refund.options(project="p").spawn(3333)
        await page.get_by_role("button", name="Allow for this project").click()
        await page.get_by_role("button", name="Revoke").click()
        await expect(page.locator("#toast")).to_have_text("Revoked.")
        assert await app.approvals.grants() == []
        assert await revokers(app) == ["console"]


async def test_resume_a_parked_run(app, page):
    @step
    async def quote(amount: int) -> int:
        return amount

    def deploy(target, amount):
        @target.task
        async def order() -> int:
            quoted = await quote(amount)
            await wait_signal("go", bool)
            return quoted

        return order

    order, changed = deploy(app, 1), App(app.name, app.url)
    deploy(changed, 2)
    async with app.worker():
        run = await order.spawn()
        await phase(run, "waiting")
    await run.signal("go", True)
    async with changed.worker():
        await page.locator("a", has_text="The code no longer makes").click()
        await expect(page.locator("#error")).to_contain_text("attempted: quote(amount=2)")
        await page.locator("#resume summary").click()
        await page.get_by_label("Rerun changed steps").check()
        await page.get_by_role("button", name="Resume the run").click()
        await expect(page.locator("#phase")).to_have_text("done")
        assert await run.result() == 2


async def test_follow_a_live_run_and_signal_it(app, page):
    go_on = asyncio.Event()

    @step
    async def write() -> str:
        current_step().stream("Once upon a time. ")
        await go_on.wait()
        return "The end."

    @app.task
    async def proofread() -> None:
        await wait_signal("never", bool)

    @app.task
    async def story() -> str:
        await write()
        await proofread.spawn()
        return await wait_signal("title", str)

    run = await story.spawn()
    await page.goto(link("/run", id=run.id))
    await page.evaluate("window.sameDocument = true")
    await expect(page.locator("#phase")).to_have_text("queued")
    await page.locator("#signal summary").click()
    await page.get_by_label("Name").fill("title")
    await page.get_by_label("Value").fill("Dusk")
    async with app.worker():
        await expect(page.locator(".streaming")).to_contain_text("Once upon a time.")
        go_on.set()
        await expect(page.locator("#tree li li")).to_contain_text("the signal never")
        await page.get_by_role("button", name="Send signal").click()
        await expect(page.locator("#toast")).to_contain_text("not JSON")
        await page.get_by_label("Value").fill('"Dusk"')
        await page.get_by_role("button", name="Send signal").click()
        await expect(page.locator("#result pre")).to_have_text("Dusk")
        assert await page.evaluate("window.sameDocument")
        followed = await page.locator("#timeline").inner_text()
        await page.reload()
        await expect(page.locator("#timeline")).to_have_text(followed, use_inner_text=True)

        await page.locator("#tree li li a").click()
        await page.locator("#cancel summary").click()
        await page.get_by_role("button", name="Cancel the run").click()
        await expect(page.locator("#phase")).to_have_text("cancelled")


async def test_markup_stays_text(app, page):
    @step
    async def fail(text: str) -> None:
        raise ValueError(text)

    @app.actor
    class Note(Actor):
        text: str = ""

        @handler
        async def write(self, text: str) -> None:
            self.text = text
            await self.commit()
            emit(text, {text: text})
            await require_approval(text, {text: text})
            await fail(text)

    async def shows_text(where="main"):
        await expect(page.locator(where).first).to_contain_text(MARKUP)
        await expect(page.locator(".markup")).to_have_count(0)

    async with app.worker():
        await page.goto("/approvals")
        options = {"id": MARKUP, "project": MARKUP, "session": MARKUP}
        run = await Note.ref(MARKUP).write.options(**options).send(MARKUP)
        await until(app.approvals.pending)
        await shows_text(".request pre")  # this one came by a live update
        await page.get_by_role("button", name="Approve once").click()
        await phase(run, "failed")
    for url in ("/", "/actors", link("/run", id="no" + MARKUP), link("/runs", project=MARKUP)):
        await page.goto(url)
        await shows_text()
    await page.locator("tbody a").click()
    for where in ("#head", "#error", "#timeline", "#values"):
        await shows_text(where)
    await page.locator("#facts a").first.click()
    await shows_text("h1")
    await shows_text("#state")
    assert MARKUP in await page.title()


async def test_the_theme_follows_the_system_until_it_is_chosen(page):
    light, dark = "rgb(247, 247, 249)", "rgb(12, 13, 17)"
    await expect(page.locator("body")).to_have_css("background-color", light)
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", dark)
    await page.locator("#theme").click()
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", light)
