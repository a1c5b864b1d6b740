"""In a browser: an action reaches only what the person saw and meant."""

import pytest
from playwright.async_api import expect

from perdure import Denied, require_approval
from tests.ops.console.browsing import button, pending, update, visit
from tests.support.audit import revokers
from tests.support.processes import until

pytestmark = pytest.mark.slow

SECRET = "sk-ant-api03-" + "Zq8xW2" * 12


@pytest.fixture
def ask(app):
    @app.task
    async def ask(tool: str, args: object = None) -> str:
        try:
            return (await require_approval(tool, args, scopes=("session", "project"))).by
        except Denied as denial:
            return denial.by

    return ask


async def click_three_times(page, target, done):
    """A double click, and then a slow third once the page has caught up."""
    await target.hover()
    for count in (1, 2):
        await page.mouse.down(click_count=count)
        await page.mouse.up(click_count=count)
        await expect(page.locator(".gone")).to_have_text(done)
    await page.mouse.down()
    await page.mouse.up()
    await update(page)


async def test_more_clicks_reach_neither_the_next_request_nor_the_next_grant(app, page, ask):
    async with app.worker():
        for number in range(4):
            await ask.options(project="p").spawn(f"tool{number}")
            requests = await pending(app, number + 1)
        await visit(page, "/approvals")
        await click_three_times(page, button(page, "Approve once").first, "Approved.")
        assert await app.approvals.pending() == requests[1:]

        # Another person answers the request above, so the next button slides under the pointer.
        await page.mouse.move(0, 0)
        await update(page)
        await app.approvals.grant(requests[1].id, "project")
        await page.evaluate(
            "refresh().then(() => document.querySelector('.request .primary').click())"
        )
        await expect(page.locator(".request .primary").first).to_be_enabled()
        assert await app.approvals.pending() == requests[2:]

        for request in requests[2:]:
            await app.approvals.grant(request.id, "project")
        await visit(page, "/approvals")
        await click_three_times(page, button(page, "Revoke").first, "Revoked.")
        assert [grant.tool for grant in await app.approvals.grants()] == ["tool2", "tool3"]


async def test_all_is_shown_before_a_grant_that_expires(app, page, ask):
    hidden = "a\u200fb\u200bc\U000e0041d\ufe0fe\u3164f"
    async with app.worker():
        call = ask.options(project="acme", session="s1")
        run = await call.spawn("shell\u200f", {"line": f"echo {SECRET}", "to": hidden})
        (request,) = await pending(app, 1)
        await visit(page, "/approvals")
        card = page.locator(".request")
        await expect(card).to_contain_text(r"a\u200fb\u200bc\U000e0041d\ufe0fe\u3164f")
        await expect(card.locator("h2")).to_have_text(r"shell\u200f")
        await expect(button(page, "Approve once")).to_have_count(0)
        assert SECRET not in await page.content()
        sent = await page.evaluate("id => ask('/grant?id=' + id, {method: 'POST'})", request.id)
        assert "Reveal it first" in sent["text"]

        await button(page, "Reveal").click()
        await expect(card).to_contain_text(SECRET)
        assert "reveal" not in page.url
        await page.get_by_label("Expiry").select_option(label="for 1 hour")
        await button(page, "Allow for this session").click()
        assert await run.result() == "console"
        (grant,) = await app.approvals.grants()
        assert (grant.expires - grant.created).total_seconds() == 3600
        await expect(page.locator(".grant")).to_contain_text("session s1, in the project acme")
        await expect(page.locator(".grant")).to_contain_text("expires in ")
        assert SECRET not in await page.content()


async def test_a_proxy_names_who_decides_and_no_cookie_is_kept(app, page_of, ask):
    signed_in = page_of(app, {"X-User": "ann@example.com"}, user_header="X-User")
    async with signed_in as page, app.worker():
        assert await page.context.cookies() == []
        assert "token" not in page.url
        assert page.token not in await page.evaluate("JSON.stringify(localStorage)")
        runs = []
        for tool in ("pay", "mail"):
            runs.append(await ask.options(project="p").spawn(tool))
            await pending(app, len(runs))
        await visit(page, "/approvals")
        await expect(page.locator("#person")).to_have_text("ann@example.com")

        await page.context.set_extra_http_headers({})
        await button(page, "Deny").last.click()
        await expect(page.locator("#toast")).to_contain_text("Nothing was decided")
        await page.context.set_extra_http_headers({"X-User": "bo"})
        await button(page, "Deny").last.click()
        await button(page, "Allow for this project").first.click()
        assert [await run.result() for run in runs] == ["bo", "bo"]
        await button(page, "Revoke").click()
        assert await until(lambda: revokers(app)) == ["bo"]
