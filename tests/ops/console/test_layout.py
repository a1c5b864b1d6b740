"""In a browser: narrow screens, pasted text, exact values and the keyboard."""

import pytest
from playwright.async_api import expect

from perdure import Budget, require_approval, wait_signal
from tests.ops.console.browsing import button, pending, visit

pytestmark = pytest.mark.slow

LONG = "a_name_with_no_place_to_break_" * 3

# What lies beyond the screen's edges, other than in a table that scrolls or a line that is cut.
OUTSIDE = """() => [...document.querySelectorAll("body *")].filter((element) => {
  const box = element.getBoundingClientRect();
  const isClipped = element.parentElement.closest(".scroll, .cut, details:not([open]) > form");
  return element.checkVisibility() && !isClipped && (box.left < 0 || box.right > innerWidth);
}).map((element) => element.outerHTML.slice(0, 80))"""
TICKS = """(ticks) => ticks.map((tick) => tick.getBoundingClientRect())
  .filter((box) => box.width).flatMap((box) => [box.left, box.right])"""


async def test_narrow_pages_pasted_text_exact_values_and_focus(app, page):
    @app.task(name=LONG)
    async def job(args: object) -> None:
        await require_approval(LONG, args, timeout=3600, scopes=("run", "session", "project"))
        await wait_signal("go")

    values = {"empty": {}, "text": "42", "number": 42, "blank": "", "null": "null", LONG: LONG}
    await page.set_viewport_size({"width": 390, "height": 800})
    async with app.worker():
        await app.projects.set(LONG, budget=Budget(10**9, 1000))
        call = job.options(project=LONG, session=LONG)
        run = await call.spawn(values)
        await pending(app, 1)
        await call.spawn({})
        await pending(app, 2)
        for path in ("/", "/runs", "/projects", "/project", "/actors", "/workers", "/approvals"):
            await visit(page, path, name=LONG)
            assert await page.evaluate(OUTSIDE) == [], path
        shown = ["{}", '"42"', "42", '""', '"null"', LONG, "{}"]
        await expect(page.locator(".request pre")).to_have_text(shown)

        # The keyboard stays where it was, and a second Enter finds nothing to press.
        await page.get_by_label("Expiry").first.focus()
        for key in ("Tab", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator(".gone")).to_be_focused()
        for key in ("Enter", "Tab"):
            await page.keyboard.press(key)
        await expect(page.get_by_role("link", name="Open the run")).to_be_focused()
        assert len(await app.approvals.pending()) == 1

        await page.get_by_label("Go to a run by id").fill(f" {run.id}\u00a0")
        await page.keyboard.press("Enter")
        await page.locator("#signal summary").click()
        assert await page.evaluate(OUTSIDE) == []
        edges = await page.locator(".axis text").evaluate_all(TICKS)
        assert len(edges) == 6 and edges == sorted(edges)
        await page.get_by_label("Name").fill(" other ")
        await page.keyboard.press("Enter")
        await expect(page.locator("#signal summary")).to_be_focused()
        await page.keyboard.press("Enter")
        await page.get_by_label("Name").fill(" go ")
        await button(page, "Send signal").click()
        await expect(page.locator("#unread")).to_contain_text("signals: other (1)")
        await expect(page.locator("#head")).to_be_focused()
