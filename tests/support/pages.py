"""`guessgym demo`, opened in a real browser."""

import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect

from samples import BIN, free_port

expect.set_options(timeout=60_000)


@contextmanager
def demo(run, browser):
    """The open page. Whatever it asks of another host is stopped, and fails the test."""
    port, outside = free_port(), []
    address, command = (
        f"http://127.0.0.1:{port}",
        [BIN / "guessgym", "demo", run, "--port", str(port)],
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(address in line for line in process.stdout)
            page = browser.new_page()
            page.set_default_timeout(60_000)
            page.route(
                lambda url: not url.startswith(address),
                lambda route: (outside.append(route.request.url), route.abort()),
            )
            page.goto(address)
            yield page
            assert (outside, page.title()) == ([], "guessgym")
            process.terminate()
            process.wait(60)
        finally:
            process.kill()
