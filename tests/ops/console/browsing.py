"""What the browser tests share."""

from playwright.async_api import expect

from perdure.ops.console.rendering import link
from perdure_streams.store.operations import reading
from tests.support.processes import COLD, until


async def visit(page, path, /, **query):
    await page.goto(link(path, **query))
    await expect(page.locator(".gate")).to_have_count(0)


async def update(page):
    """Have the page update itself now, and not at its next turn."""
    await page.evaluate("refresh()")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def cooled(app, *runs):
    """If the tests have a history store, wait for these finished runs to have moved to it."""

    async def moved():
        return not await reading.run_records(app.client.store, [r.id for r in runs], cold=False)

    if COLD:
        await until(moved, "the runs to leave Redis")


async def pending(app, count):
    async def all_have_asked():
        found = await app.approvals.pending()
        return len(found) == count and found

    return await until(all_have_asked)
