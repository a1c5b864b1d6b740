import shutil
from contextlib import asynccontextmanager

import httpx
import pytest

from perdure.ops.console import running_console

# Chromium would otherwise call home as it starts.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@asynccontextmanager
async def _client(app):
    async with running_console(app, port=0) as url:
        base, _, token = url.partition("/?token=")
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(base_url=base, headers=headers, trust_env=False) as client:
            client.token = token
            yield client


@pytest.fixture
async def web(app):
    """An HTTP client that holds the token of the app's console."""
    async with _client(app) as client:
        yield client


@pytest.fixture
def web_of():
    return _client


@asynccontextmanager
async def _browser(app, headers=None, **settings):
    from playwright.async_api import async_playwright, expect

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium, or leave these tests out with -m 'not slow'."
    expect.set_options(timeout=30_000)
    async with running_console(app, port=0, **settings) as url, async_playwright() as playwright:
        base, faults = url.partition("?")[0], []
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        context = await browser.new_context(
            base_url=base, viewport={"width": 1280, "height": 800}, extra_http_headers=headers
        )
        page = await context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(base) or faults.append(sent.url))
        page.token = url.partition("?token=")[2]
        await page.goto(url)
        await expect(page.locator("#pulse")).to_have_text("Live")
        yield page
        await browser.close()
    assert not faults


@pytest.fixture
async def page(app):
    """A page of Chromium, signed in. A script error or a request to another host fails the test."""
    async with _browser(app) as signed_in:
        yield signed_in


@pytest.fixture
def page_of():
    return _browser
