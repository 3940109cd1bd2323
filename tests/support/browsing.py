"""Headless Chromium, on pages that a real server serves."""

import json
import shutil
from contextlib import ExitStack

import pytest

from tests.support.sites import site

sync_api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = sync_api.expect
expect.set_options(timeout=30_000)

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# Chromium builds two pages for the address bar of every window, which doubles the cost of a short test. This list
# replaces Playwright's own, so its later lines repeat what keeps the browser steady and off the network.
UNWANTED = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess,RenderDocument,"
    "AvoidUnnecessaryBeforeUnloadCheckSync,PaintHolding,HttpsUpgrades,MediaRouter,OptimizationHints,"
    "NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch"
)
FLAGS = ["--disable-gpu", "--disable-quic", f"--disable-features={UNWANTED}"]
WIDE = {"width": 1440, "height": 900}
PHONE = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}
ENDLESS = "word " * 5000


# Not for the whole session: Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a page on an engine. An error in the page, or anything that its policy blocks, fails the test.

    The page has the messages of its WebSockets, as they come, in `sent` and `received`.
    """
    problems = []

    def watch(page):
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))

    def visit(engine, *, path="/", prepare=None, server=None, **context_options):
        url = opened.enter_context(site(engine, **server or {}))
        context = opened.enter_context(browser.new_context(**{"viewport": WIDE, **context_options}))
        context.on("page", watch)
        page = context.new_page()
        page.sent, page.received = _frames(page, "framesent"), _frames(page, "framereceived")
        if prepare:
            prepare(page)
        page.goto(url + path)
        return page

    with ExitStack() as opened:
        yield visit
    assert problems == []


def front(page):
    """A tab behind another draws about once a second, and a click waits for several frames."""
    page.bring_to_front()
    return page


def say(page, text):
    front(page).locator("#message").fill(text)
    page.locator("#send").click()


def ask(page, text):
    """Waits for the whole answer, and returns the exchange."""
    exchange = page.locator(".exchange").nth(page.locator(".exchange").count())
    say(page, text)
    expect(exchange.locator(".regenerate")).to_be_visible()
    return exchange


def _frames(page, direction):
    seen = []
    page.on("websocket", lambda socket: socket.on(direction, lambda frame: seen.append(json.loads(frame))))
    return seen


def spy(page):
    """Gives the page's latest WebSocket the name `socket`."""
    page.add_init_script(
        "WebSocket = class extends WebSocket { constructor(url) { super(url); window.socket = this; } }"
    )


def questions(page):
    return page.locator(".question p")


def titles(page):
    return page.locator("#conversations .title")


def another_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    return other


def press(page, name):
    front(page).get_by_role("button", name=name, exact=True).first.click()
