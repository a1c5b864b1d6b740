"""In a browser: a page has what a person needs in order to act."""

import asyncio
from datetime import UTC

import pytest
from playwright.async_api import expect

from perdure import Actor, Budget, current_step, handler, require_approval, step
from perdure.ops.inspect.tree import MOST_NODES
from tests.ops.console.browsing import button, cooled, pending, visit
from tests.support.processes import phase

pytestmark = pytest.mark.slow


async def test_what_went_wrong_and_why(app, page):
    @app.task
    async def part(fails: bool) -> None:
        try:
            assert not fails, "the root cause"
        except AssertionError as error:
            raise ValueError("the last part is bad") from error

    @app.task
    async def whole() -> None:
        await asyncio.gather(*(part(False) for _ in range(MOST_NODES + 1)))
        await asyncio.gather(part(True), return_exceptions=True)

    @app.task(queue="gpu")
    async def render() -> None: ...

    @app.actor
    class Chat(Actor):
        turns: list[str] = []

        @handler
        async def fill(self) -> None:
            self.turns = [f"turn {number} " * 10 for number in range(2000)]

    async with app.worker(queues=["default"]):
        await app.set_schedule("nightly", part, "@yearly", args=[True], overlap="allow")
        ticks = []
        for _ in range(3):
            ticks.append(await app.trigger_schedule("nightly"))
            await phase(ticks[-1], "failed")
        # Hundreds of other runs of the same task come after the schedule's.
        run, message = await whole.spawn(), await Chat.ref("k").fill.send()
        await run.result()
        await cooled(app, run, message, *ticks)

        await visit(page, "/run", id=run.id)
        await expect(page.locator("#tree li li .pill").first).to_have_text("failed")
        await page.locator("#troubled a").click()
        await expect(page.locator("#error .cause")).to_contain_text("the root cause")
        await page.locator("#error summary").click()
        await expect(page.locator("#error .traceback pre")).to_contain_text("test_needs.py")

        queued = await render.spawn()
        for path in ("/runs", "/run"):
            await visit(page, path, id=queued.id)
            await expect(page.locator("main")).to_contain_text("no worker serves the queue gpu")
    await visit(page, "/actor", type="Chat", key="k")
    await expect(page.locator("#state")).to_contain_text("turn 1999")
    await visit(page, "/schedules")
    await expect(page.locator(".failing")).to_contain_text("nightly: its last 3 runs have failed")


async def test_who_answered_first_in_the_words_of_the_page(app, page):
    @app.task
    async def refund() -> None:
        await require_approval("refund")

    async def answer_late(run, said):
        await visit(page, "/approvals")
        await button(page.locator(f'form[action$="run={run.id}"]'), "Deny").click()
        await expect(page.locator("#toast")).to_contain_text(f"was already {said}")
        await visit(page, "/run", id=run.id)
        await expect(page.locator(".k-wait summary")).to_contain_text(said)

    async with app.worker():
        a, b = [await refund.options(id=id).spawn() for id in "ab"]
        ids = {request.run_id: request.id for request in await pending(app, 2)}
        # From now on the browser sees the inbox as it was before anyone had answered.
        stale = (await page.evaluate("ask('/approvals')"))["text"]
        await page.route("**/approvals", lambda r: r.fulfill(body=stale, content_type="text/html"))
        await app.approvals.grant(ids["a"], by="ann")
        await a.result()
        await cooled(app, a)
        await answer_late(a, "approved once by ann")
    await app.approvals.deny(ids["b"], "too much", by="bo")  # with no worker to pass it on
    await answer_late(b, "denied by bo: too much")
    await expect(page.locator("#reason")).to_contain_text("no worker")
    await expect(page.locator("#reason")).not_to_contain_text("app.worker()")


async def test_search_by_tag_and_time_and_manage_a_project(app, page):
    @step
    async def model() -> None:
        current_step().usage(700, 300, 1.5)

    @app.task
    async def job() -> None:
        await model()

    async def search(**fields):
        for label, value in fields.items():
            await page.get_by_label(label, exact=True).last.fill(value)
        async with page.expect_navigation():
            await button(page, "Filter").click()
        await expect(page.locator("#search")).to_be_visible()
        return await page.locator("tbody .mono").all_inner_texts()

    async with app.worker():
        runs = []
        for id, tags in {"a": {"x": "1"}, "b": {"x": "1", "y": "2"}, "c": {"x": "3"}}.items():
            runs.append(await job.options(id=id, tags=tags, project="acme").spawn())
            between = (await phase(runs[-1], "done")).created.astimezone(UTC)
        await cooled(app, *runs)
        await visit(page, "/runs")
        assert await search(Since="1h", Until=between.isoformat()) == ["b", "a"]
        assert await search(Since="whenever") == []
        await expect(page.locator("main")).to_contain_text("'whenever' is not a time")
        assert await search(Since="", Until="", Tag=" x=1 ") == ["b", "a"]
        assert await search(Tag="y=2") == ["b"]

        await visit(page, "/projects")
        await expect(page.locator("#daily-cost header")).to_contain_text("$4.50")
        await page.get_by_role("link", name="acme").click()
        await expect(page.locator("#daily-tokens header")).to_contain_text("3,000")
        await page.get_by_label("Budget of cost").fill("4")
        await page.get_by_label("Most runs at once").fill("2")
        await button(page, "Save caps").click()
        await expect(page.locator(".meter")).to_contain_text("$4.50 of $4.00 spent")
        held = await job.options(project="acme").spawn()
        await phase(held, "waiting")
        await page.locator("#top-up summary").click()
        await page.get_by_label("More cost").fill("6")
        await button(page, "Add to the budget").click()
        await held.result()
        await expect(page.locator(".meter")).to_contain_text("of $10.00")
        await expect(page.get_by_label("Budget of cost")).to_have_value("4.0")
        project = await app.projects.get("acme")
        assert (project.budget, project.concurrency) == (Budget(cost=10), 2)
