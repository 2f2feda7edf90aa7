"""The demo page, opened in a real browser at the width of a phone."""

import os
import re
from contextlib import contextmanager
from unittest.mock import patch

from playwright.sync_api import expect

from samples import free_port

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # As the command does, before Gradio is imported.
expect.set_options(timeout=30_000)

PHONE = {"width": 390, "height": 800}
MARKUP = "</div><img src=x onerror=\"document.title='run'\">**b** {{ 7*7 }} ${7*7}"


@contextmanager
def opened(address, browser):
    """Yield the page. Whatever it asks of another host is stopped, and fails the test."""
    outside = []

    def stop(route):
        outside.append(route.request.url)
        route.abort()

    page = browser.new_page(viewport=PHONE)
    page.set_default_timeout(30_000)
    page.route(lambda url: not url.startswith(address), stop)
    page.goto(address)
    yield page
    assert outside == []
    assert page.title() == "guessgym"
    assert fits_its_width(page)
    page.close()


@contextmanager
def demo(run, browser):
    """Yield the run's page, served from this process, which is quicker than the command."""
    from guessgym_train.demo.page import serving

    with (
        patch.dict(os.environ),
        serving(str(run), free_port(), device=None, trust=False) as address,
        opened(address, browser) as page,
    ):
        yield page


def send(page, label, text):
    """Type into a box and press Enter."""
    box = page.get_by_role("textbox", name=re.compile(f"^{label}"))
    box.fill(text)
    box.press("Enter")


def fits_its_width(page):
    """Return whether neither the page nor a table in it must be scrolled sideways."""
    return page.evaluate(
        """[document.documentElement, ...document.querySelectorAll(".wide, .transcript")]
            .every(each => each.scrollWidth <= each.clientWidth)"""
    )
