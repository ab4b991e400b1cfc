"""Drives the machine's own Chromium, and notes whatever a page does that it should not."""

import os
import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from playwright.async_api import Page, async_playwright, expect

from tests.support.programs import ProgramsMissingError

# Only a test that fails waits this long.
PATIENCE_MS = 60_000

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium():
    if path := shutil.which("chromium") or shutil.which("chromium-browser"):
        return path
    raise ProgramsMissingError("chromium must be on PATH. On Debian, run `apt-get install chromium`.")


@asynccontextmanager
async def launched(path):
    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        # Chromium's sandbox refuses to run as root.
        browser = await playwright.chromium.launch(executable_path=path, args=_FLAGS, chromium_sandbox=os.getuid() != 0)
        try:
            yield browser
        finally:
            await browser.close()


@dataclass
class Tab:
    page: Page
    requests: list[str] = field(default_factory=list)
    # Exceptions, and errors in the console, where the content security policy also reports.
    errors: list[str] = field(default_factory=list)

    def strays(self, origin):
        return [url for url in self.requests if not url.startswith(f"{origin}/")]


@asynccontextmanager
async def new_tab(browser, **options):
    defaults = {"viewport": {"width": 1440, "height": 900}, "timezone_id": "UTC", "color_scheme": "light"}
    async with await browser.new_context(**defaults | options) as context:
        context.set_default_timeout(PATIENCE_MS)
        tab = Tab(await context.new_page())
        context.on("request", lambda request: tab.requests.append(request.url))
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.page.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
        yield tab
