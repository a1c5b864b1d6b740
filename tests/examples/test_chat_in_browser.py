"""The chat example's page in Chromium, with real processes behind it."""

import asyncio
import os
import queue
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.model_server import HANG, ModelServer
from tests.support.processes import Worker

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# Chromium would otherwise call home as it starts.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


class Dictation:
    """An answer that streams each piece that the test puts in, until None."""

    def __init__(self, *pieces):
        self.pieces = queue.Queue()
        self.say(*pieces)

    def say(self, *pieces):
        for piece in pieces:
            self.pieces.put(piece)

    def __iter__(self):
        return iter(lambda: self.pieces.get(timeout=120), None)


@pytest.fixture
async def chat(server, seal_key, monkeypatch, tmp_path):
    from playwright.async_api import async_playwright, expect

    expect.set_options(timeout=30_000)
    monkeypatch.setenv("PERDURE_URL", server.url)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    answers, faults = [], []
    with ExitStack() as stack:
        endpoint = stack.enter_context(ModelServer(lambda _: answers.pop(0)))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        settings = {"MODEL": "m", "OPENAI_BASE_URL": endpoint.url, "OPENAI_API_KEY": "unused"}

        async def start_worker():
            worker = Worker(tmp_path, "examples.chat.agent", [], settings)
            stack.callback(worker.crash)
            return await asyncio.to_thread(worker.ready)

        fd = listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "examples.chat.server:api", "--fd", str(fd)]
        web = stack.enter_context(subprocess.Popen(command, pass_fds=[fd]))
        stack.callback(web.kill)
        async with async_playwright() as playwright:
            chromium = shutil.which("chromium") or shutil.which("chromium-browser")
            assert chromium, "Install Chromium, or leave this test out with -m 'not slow'."
            browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
            context = await browser.new_context(viewport={"width": 900, "height": 700})
            context.on("weberror", faults.append)
            context.on("dialog", lambda dialog: dialog.accept())
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
            page = await context.new_page()
            await page.goto(url)
            yield SimpleNamespace(
                page=page,
                url=url,
                answers=answers,
                endpoint=endpoint,
                start_worker=start_worker,
                expect=expect,
            )
            await browser.close()
    assert not [fault.error for fault in faults]


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def test_a_turn_survives_reloads_deaths_and_stop(chat, tmp_path):
    page, expect, answers = chat.page, chat.expect, chat.answers
    answer, history = page.locator("#answer"), page.locator("#history p")
    waiting, notice, helper = (page.locator(each) for each in (".waiting", "#notice", ".helper"))

    # With no worker, the message is seen to wait, and the page says why.
    answers += [("This answer ", "is cut short. ", HANG), ("One clean ", "<i>answer</i>.")]
    await say(page, "Hello")
    await expect(waiting).to_have_text(["Hello"])
    await expect(notice).to_contain_text("No worker is running")
    doomed = await chat.start_worker()
    await expect(answer).to_have_text("This answer is cut short.")
    await page.reload()
    await expect(answer).to_have_text("This answer is cut short.")
    await expect(history).to_have_text(["Hello"])
    doomed.crash()
    await chat.start_worker()
    await expect(history).to_have_text(["Hello", "One clean <i>answer</i>."])
    await expect(answer).to_be_empty()
    await expect(notice).to_be_empty()

    # Stop keeps the partial answer, and the message that waits.
    answers += [("On and on. ", HANG), "Shorter."]
    await say(page, "Go on")
    await expect(answer).to_have_text("On and on.")
    await say(page, "Be brief")
    await expect(waiting).to_have_text(["Be brief"])
    await page.get_by_role("button", name="Stop").click()
    await expect(history.last).to_have_text("Shorter.")
    said = [text.strip() for text in await history.all_inner_texts()]
    assert said[2:] == ["Go on", "On and on.", "Stopped.", "Be brief", "Shorter."]

    # A sub-agent's progress shows, also after a reload, and a follow-up joins the turn.
    findings = Dictation("Owls hunt ")
    answers += [[("research", {"topic": "owls"})], "What do they eat?", findings, "In short: mice."]
    await say(page, "Tell me about owls")
    await expect(helper.locator("p")).to_have_text("Owls hunt")
    await say(page, "And in winter?")
    await expect(waiting).to_have_text(["And in winter?"])
    await page.reload()
    await expect(helper.locator("p")).to_have_text("Owls hunt")
    await expect(helper.locator(".done")).to_have_text("Choose the questions")
    await page.screenshot(path=tmp_path / "helper.png")
    findings.say("mice.", None)
    await expect(history.last).to_have_text("In short: mice.")
    await expect(helper).to_have_count(0)
    *_, found, follow_up = chat.endpoint.requests[-1].body["messages"]
    assert "Owls hunt mice." in found["content"] and follow_up["content"] == "And in winter?"

    await page.get_by_role("button", name="Delete chat").click()
    await expect(history).to_have_count(0)


async def test_approvals_scrolling_tabs_and_coming_back(chat, tmp_path):
    page, expect, answers = chat.page, chat.expect, chat.answers
    history, card, main = (page.locator(each) for each in ("#history p", ".approval", "main"))
    await chat.start_worker()

    # The second click of a double click lands on the next card, and must not allow it.
    names = "ada\u202emoc.live@example.com", "bob@example.com"
    answers.append([("send_email", {"to": to, "body": "<b>Hello</b>"}) for to in names])
    await say(page, "Write to both")
    await expect(card).to_contain_text("<b>Hello</b>")
    await page.reload()
    await expect(card).to_contain_text(r"ada\u{202e}moc.live")
    allow = page.get_by_role("button", name="Allow once")
    await expect(allow).to_be_enabled()
    await page.screenshot(path=tmp_path / "approval.png")
    await allow.click()
    await expect(card).to_contain_text("bob@example.com")
    await expect(allow).to_be_enabled()
    await allow.dispatch_event("click", {"detail": 2})
    await page.get_by_role("button", name="Deny").click()
    await expect(history.last).to_have_text("The email to bob@example.com was not sent.")

    # The page follows the text, unless the reader has scrolled up.
    long = Dictation("line\n" * 60 + "first. ")
    answers += [long, "Still here."]
    await say(page, "A long one")
    await expect(page.locator("#answer")).to_contain_text("first.")
    assert await main.evaluate("main => main.scrollTop") > 500
    await main.evaluate("main => main.scrollTo(0, 40)")
    long.say("line\n" * 5 + "second. ")
    await expect(page.locator("#answer")).to_contain_text("second.")
    assert await main.evaluate("main => main.scrollTop") == 40

    # Seven tabs share one feed, and another takes it over when the first closes.
    tabs = [await page.context.new_page() for _ in range(6)]
    for tab in tabs:
        await tab.goto(chat.url)
        await expect(tab.locator("#answer")).to_contain_text("second.")
    await say(tabs[-1], "Are you there?")
    await expect(page.locator(".waiting")).to_have_text(["Are you there?"])
    await page.close()
    long.say(None)
    for tab in tabs:
        await expect(tab.locator("#history p").last).to_have_text("Still here.")

    # The cookie outlasts the browser, and comes with a link from another site.
    [cookie], tab = await tabs[0].context.cookies(), tabs[-1]
    assert cookie["expires"] > time.time() + 86400 * 300
    link = f"<a href='{chat.url}'>chat</a>"
    await tab.route(
        "**/elsewhere", lambda route: route.fulfill(body=link, content_type="text/html")
    )
    await tab.goto(chat.url.replace("127.0.0.1", "localhost") + "elsewhere")
    await tab.get_by_role("link").click()
    await expect(tab.locator("#history p").last).to_have_text("Still here.")
    assert [each["value"] for each in await tab.context.cookies()] == [cookie["value"]]
