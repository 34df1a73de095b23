"""Opening a page in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PHONE = {"width": 360, "height": 700}


@contextmanager
def on_a_phone(path):
    """The page, and the addresses of everything else that it asked for."""
    if CHROMIUM is None and "CI" not in os.environ:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        page = browser.new_page(viewport=PHONE, offline=True)
        asked = []

        def note(request):
            if request.url != path.as_uri():
                asked.append(request.url)

        page.on("request", note)
        page.goto(path.as_uri())
        yield page, asked
