"""The system's Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    assert path, "the page's tests need Chromium: install it, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


def unlocked_page(context, server):
    page = context.new_page()
    page.goto(server.url)
    page.get_by_label("API key").fill(server.api_key)
    page.get_by_role("button", name="Unlock").click()
    page.get_by_text("drafter:").wait_for()
    return page


def ask(page, question):
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
