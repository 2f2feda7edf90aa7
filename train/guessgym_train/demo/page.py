"""Serving the page that suits a run, on loopback."""

import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import gradio

from guessgym.errors import InputError, first_few
from guessgym.jobs.game import JOB
from guessgym.terminal import say
from guessgym_train.demo.games import GamePage
from guessgym_train.demo.jobs import ChatPage
from guessgym_train.demo.labels import LabelPage
from guessgym_train.demo.markup import render
from guessgym_train.predict.guesser import labelled_card
from guessgym_train.runs.card import Card
from guessgym_train.runs.folder import RunFolder

_MOST_LABELS_NAMED = 20


def serve(run: str, port: int | None, device: str | None, trust: bool) -> None:
    """Serve the run's page until Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serving(run, port, device, trust) as address, suppress(KeyboardInterrupt):
        say(f"Open {address} in a browser. Ctrl-C stops it.")
        while True:
            time.sleep(1)  # On Windows, Ctrl-C would not end a wait on a lock.


@contextmanager
def serving(run: str, port: int | None, device: str | None, trust: bool) -> Iterator[str]:
    """Start the page's server, and yield its address. Uploads and downloads go when it stops."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["GRADIO_TEMP_DIR"] = scratch

        card = Card.of(run) or labelled_card(run)  # The second says why there is none.
        folder = RunFolder.holding(run)
        page: ChatPage | GamePage | LabelPage
        if folder and card.env_id == JOB:
            page = stack.enter_context(closing(ChatPage(run, card, folder, device, trust)))
        elif folder and not (card.candidates and card.prompt):
            page = stack.enter_context(closing(GamePage(run, folder, device, trust)))
        else:
            page = LabelPage(run, labelled_card(run), device, Path(scratch))

        with gradio.Blocks(title="guessgym", analytics_enabled=False) as blocks:
            gradio.HTML(render("heading.html", name=Path(run).resolve().name, about=_about(card)))
            page.lay_out()
        address = _launch(blocks, port)
        stack.callback(blocks.close, verbose=False)
        yield address


def _about(card: Card) -> str:
    subject = "a job" if card.env_id == JOB else card.env_id
    about = f"A model that guessgym trained on {subject}."
    if card.candidates:
        about += f" Its labels: {first_few(card.candidates, _MOST_LABELS_NAMED)}."
    return about


def _launch(blocks: gradio.Blocks, port: int | None) -> str:
    """Start the server, and return its address."""
    # The default theme would fetch its fonts from Google.
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    try:
        _, address, _ = blocks.queue(default_concurrency_limit=1).launch(
            server_name="127.0.0.1",
            server_port=port,
            share=False,
            ssr_mode=False,
            theme=theme,
            css=render("page.css"),
            footer_links=[],
            quiet=True,
            prevent_thread_lock=True,
        )
    except OSError as error:
        raise InputError(f"Could not open the page: {error}") from None
    return str(address)
