"""A real browser, for the dashboard and for CORS."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    """Opens a page, and fails the test on a script error, a CSP violation or a remote request."""
    problems = []

    def on_console(message):
        if "Content Security" in message.text:
            problems.append(message)

    def on_request(request):
        if "//127.0.0.1:" not in request.url:
            problems.append(request.url)

    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs Chromium: tests/testbed/install.sh browser")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.on("pageerror", problems.append)
        page.on("console", on_console)
        page.on("request", on_request)
        yield page
        browser.close()
    assert not problems
