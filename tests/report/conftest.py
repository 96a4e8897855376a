"""One Chromium for all the tests of the HTML report."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pytest_hostmem._report.html import write_html

PATIENCE_MS = 30_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        give_up = pytest.fail if os.environ.get("HOSTMEM_REQUIRE_TOOLS") else pytest.skip
        give_up("no Chromium on PATH (Debian: apt install chromium)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's report, or the file already written. Any console message or request fails the test."""
    report = tmp_path / "report.html"
    complaints = []

    def show(run=None, address="", **options):
        if run is not None:
            write_html(run, report)
        page = browser.new_page(offline=True, **options)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: request.url.startswith((report.as_uri(), "blob:")) or complaints.append(request),
        )
        page.goto(report.as_uri() + address)
        if options.get("java_script_enabled", True):
            page.wait_for_selector("html[data-drawn]")
        return page

    yield show
    for context in browser.contexts:
        context.close()
    assert complaints == []
