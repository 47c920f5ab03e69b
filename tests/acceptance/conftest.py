"""Headless Chromium. `pytest --basetemp DIR` keeps the screenshots in DIR."""

import os
from shutil import which

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(which, ("chromium", "chromium-browser", "google-chrome"))), None)
KEY = "a key"
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None and "CI" not in os.environ:
        pytest.skip("needs Chromium on PATH: apt-get install chromium")
    assert CHROMIUM, "CI must install Chromium"
    with sync_playwright() as playwright:
        # Nothing but the test's own servers can be reached.
        rules = "--host-resolver-rules=MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[rules, "--no-proxy-server"])


@pytest.fixture
def page(browser, tmp_path):
    """Fails its test on a script error or a breach of the content security policy."""
    credentials = {"username": "anyone", "password": KEY}
    with browser.new_context(viewport={"width": 1920, "height": 900}, http_credentials=credentials) as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
        page.screenshot(path=tmp_path / "last.png", full_page=True)
        assert errors == []
