"""Drives the page of the report and of the viewer in headless Chromium."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import Error, sync_playwright

SLOW = 90_000  # Milliseconds. Only a bound on a hang.


@contextlib.contextmanager
def chromium():
    found = filter(None, map(shutil.which, ("chromium", "google-chrome")))
    program = next((path for path in found if not path.startswith("/snap/")), None)
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=program)
        except Error:
            if program or os.environ.get("CI"):
                raise
            pytest.skip("there is no Chromium; run scripts/setup test")
        yield browser
        browser.close()


def settled(page):
    page.wait_for_selector("body[aria-busy=false]")
    return page


def traces(page, selector):
    """What the plotting library was given for these charts."""
    script = "(charts) => charts.flatMap((chart) => chart.data)"
    return page.eval_on_selector_all(selector, script)


def lines(page, selector):
    return {t["name"]: dict(zip(t["x"], t["y"], strict=True)) for t in traces(page, selector)}


def search(page, text):
    page.fill("#search", text)
    page.press("#search", "Enter")
    return settled(page)
