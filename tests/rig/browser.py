"""The machine's Chromium."""

import os
from contextlib import contextmanager, nullcontext

from playwright.sync_api import sync_playwright

from tests.rig import programs


@contextmanager
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=programs.browser(), chromium_sandbox=os.geteuid() != 0
        )
        yield chromium
        chromium.close()


@contextmanager
def browser_page(chromium=None, **options):
    """Fails at its end if the page had a script error, or asked for anything from elsewhere."""
    problems = []
    with (
        nullcontext(chromium) if chromium else browser() as running,
        running.new_page(**options) as page,
    ):
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on(
            "console", lambda line: "Content Security" in line.text and problems.append(line.text)
        )
        own = ("http://127.0.0.1:", "file:", "data:")
        page.on(
            "request", lambda request: request.url.startswith(own) or problems.append(request.url)
        )
        yield page
    assert problems == []
