"""Serving the page that suits a run, on loopback."""

import os
import signal
import tempfile
from pathlib import Path

import gradio

from guessgym.errors import InputError, first_few
from guessgym.jobs.game import JOB
from guessgym.terminal import say
from guessgym_train.demo.games import add_game
from guessgym_train.demo.jobs import add_asking
from guessgym_train.demo.labels import add_labelling
from guessgym_train.predict.guesser import labelled_card
from guessgym_train.runs.card import Card
from guessgym_train.runs.folder import RunFolder


def serve(run: str, port: int | None, device: str | None, trust: bool) -> None:
    card, folder = Card.of(run), RunFolder.holding(run)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GRADIO_TEMP_DIR"] = scratch  # so that uploads go when the page does
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with gradio.Blocks(title="guessgym", analytics_enabled=False) as page:
            labels = (
                f" Its labels: {first_few(card.candidates, 30)}."
                if card and card.candidates
                else ""
            )
            about = (
                f"{Path(run).resolve().name}, trained on {card.env_id if card else '?'}.{labels}"
            )
            gradio.HTML("<h1>guessgym</h1>")
            gradio.Textbox(about, show_label=False, interactive=False, container=False)
            if folder and card and card.env_id == JOB:
                add_asking(run, folder, device, trust)
            elif folder and card and not (card.candidates and card.prompt):
                add_game(run, folder, device, trust)
            else:
                add_labelling(run, labelled_card(run), device, Path(scratch))
        # The default theme would fetch its fonts from Google.
        theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
        try:
            _, address, _ = page.queue(default_concurrency_limit=1).launch(
                server_name="127.0.0.1",
                server_port=port,
                share=False,
                ssr_mode=False,
                theme=theme,
                css="#story textarea { font-family: monospace }",  # so that a board keeps its shape
                footer_links=[],
                quiet=True,
                prevent_thread_lock=True,
            )
        except OSError as error:
            raise InputError(f"Could not open the page: {error}") from None
        say(f"Open {address} in a browser. Ctrl-C stops it.")
        page.block_thread()
