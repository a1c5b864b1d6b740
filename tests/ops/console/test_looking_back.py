"""In a browser: reading a transcript, going back to a step, and the versions that are needed."""

import pytest
from playwright.async_api import expect

from perdure import Actor, App, current_step, handler, step, wait_signal
from tests.ops.console.browsing import button, cooled, update, visit
from tests.support.processes import phase

pytestmark = pytest.mark.slow

SECRET = "sk-ant-api03-" + "Zq8xW2" * 12


async def test_read_a_transcript_then_fork_and_resume_from_a_step(app, page):
    calls, replies = [], {"last": "No refund."}

    @step
    async def model(messages: list[dict], system: str) -> dict:
        calls.append("model")
        current_step().usage(10, 5, 0.25)
        if len(messages) > 1:
            return {"role": "assistant", "content": replies["last"]}
        call = {"function": {"name": "find", "arguments": '{"order": 7, "password": "hunter2"}'}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    @step
    async def find(order: int) -> str:
        calls.append("find")
        return f"shipped with {SECRET}"

    @step(at_most_once=True)
    async def close(order: int) -> None:
        calls.append("close")

    @app.task
    async def support(question: str) -> str:
        messages = [{"role": "user", "content": question}]
        messages.append(await model(messages, "Be brief."))
        messages.append({"role": "tool", "content": await find(7)})
        answer = (await model(messages, "Be brief."))["content"]
        await close(7)
        assert answer != "No refund."
        return answer

    async def open_step(number):
        await visit(page, "/transcript", id=run.id)
        await page.locator(".exchange").nth(number - 1).get_by_text("Open").click()
        await expect(page.locator("h1")).to_have_text(f"Step {number} of 4")

    async with app.worker():
        run = await support.spawn("<b>Where</b> is it, ann@example.com?")
        await phase(run, "failed")
        await cooled(app, run)
        await visit(page, "/run", id=run.id)
        await page.get_by_role("link", name="Transcript").click()
        titles = ["Instructions", "User", "Model", "Tool results", "Model"]
        await expect(page.locator(".message h3")).to_have_text(titles)
        await expect(page.locator(".from-user p")).to_have_text("<b>Where</b> is it, [email]?")
        await expect(page.locator(".call b")).to_have_text("Calls find")
        shown = await page.content()
        assert "hunter2" not in shown and "Zq8x" not in shown

        await open_step(3)
        await expect(page.locator(".message h3")).to_have_text(titles)
        await page.locator("#fork summary").click()
        await page.get_by_label("A result").fill('{"role": "assistant", "content": "Refunded."}')
        await button(page, "Start the fork").dblclick()
        await expect(page.locator("#shared")).to_contain_text("the same 2 steps")
        (fork,) = [each async for each in app.runs() if each != run]
        assert await fork.result() == "Refunded."
        await update(page)
        await expect(page.locator(".original .from-assistant p")).to_have_text("No refund.")
        await expect(page.locator(".fork .from-assistant p")).to_have_text("Refunded.")
        await page.get_by_role("link", name="Timeline").click()
        inherited = page.locator(".k-step", has_text="inherited").locator("b")
        await expect(inherited).to_have_text(["model", "find", "close"])

        replies["last"] = "On its way."
        await open_step(3)
        await page.locator("#resume summary").click()
        await button(page, "Resume from this step").click()
        await expect(page.locator("#views")).to_be_visible()
        assert await run.result() == "On its way."
        assert calls == ["model", "find", "model", "close", "model"]

    await run.delete()
    await visit(page, "/compare", id=fork.id)
    await expect(page.locator("#sides")).to_contain_text("It has been deleted")


async def test_fork_a_message_into_an_actor_with_the_key_given(app, page):
    @step
    async def shout(text: str) -> str:
        return text.upper()

    @app.actor
    class Chat(Actor):
        lines: list[str] = []

        @handler
        async def say(self, text: str) -> None:
            self.lines.append(await shout(text))

    async with app.worker():
        await Chat.ref("a").say("one")
        await (run := await Chat.ref("a").say.send("two")).result()
        await cooled(app, run)
        await visit(page, "/step", id=run.id, at=(await run.steps())[0].seq)
        await page.locator("#fork summary").click()
        await page.get_by_label("A result").fill('"other"')
        await page.get_by_label("The key").fill(" b ")
        await button(page, "Start the fork").click()
        await expect(page.locator("#sides")).to_be_visible()
        await Chat.ref("b").say("three")
        assert (await app.state(Chat, "b")).lines == ["ONE", "other", "THREE"]
        assert (await app.state(Chat, "a")).lines == ["ONE", "TWO"]


async def test_the_versions_that_are_still_needed(app, page):
    def deploy(version):
        deployed = App(app.name, app.url, version=version)

        @deployed.task(pinned=True)
        async def job() -> None:
            await wait_signal("go")

        return deployed, job

    async def verdicts(*expected):
        await visit(page, "/workers")
        await expect(page.locator("#versions .pill")).to_have_text(list(expected))

    (old, job), (new, _) = deploy("v1"), deploy("v2")
    async with old.worker():
        await phase(await job.options(id="j").spawn(), "waiting")
    async with new.worker():
        await verdicts("newest", "needed, with no worker")
        await page.locator("#versions a").click()
        await expect(page.locator("#reason")).to_contain_text("pinned to the version v1")
        await visit(page, "/")
        await expect(page.locator("#stranded")).to_contain_text("v1")
        async with old.worker():
            await verdicts("newest", "still needed")
            await app.get_run("j").signal("go")
            await app.get_run("j").result()
            await verdicts("newest", "can be stopped")
            await button(page, "Send new runs here").click()
            await expect(page.locator("#versions b")).to_have_text(["v1", "v2"])
            assert [each.name for each in await app.versions.list() if each.newest] == ["v1"]
