import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.served import CHROMIUM_FLAGS

PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")  # the lightest first
CHROMIUM = next(filter(None, map(shutil.which, PROGRAMS)), None)
FIREFOX = os.environ.get("SAAGE_FIREFOX")  # the program, to test in it instead
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (CHROMIUM or FIREFOX):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        env = {"HOME": str(tmp_path_factory.mktemp("browser")), "PATH": "/usr/bin:/bin"}
        if FIREFOX:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=FIREFOX, env=env)
        else:
            yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS, env=env)


@pytest.fixture
def page(browser, served):
    with browser.new_context(base_url=served.url, reduced_motion="reduce") as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "console", lambda said: "Content Security" in said.text and faults.append(said.text)
        )
        page.goto(served.link)
        assert page.url == f"{served.url}/"
        yield page
        assert [f for f in faults if "favicon" not in str(f)] == []  # a report loads none
