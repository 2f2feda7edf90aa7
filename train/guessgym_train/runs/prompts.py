"""A run's prompt, stored with a slot where a new text or photo goes."""

from contextlib import suppress
from typing import Any

from guessgym.data.images import image_urls
from guessgym.game import Game
from guessgym.play import openings
from guessgym.task import Messages
from guessgym.types import Case

TEXT_SLOT = "{{text}}"

_PROMPTS_COMPARED = 5


def prompt_with_slot(game: Game) -> Messages | None:
    """Return the opening chat, if a text or a photo is all that varies in it."""
    is_one_question = game.has_examples and (game.one_turn or game.judge)
    if not is_one_question:
        return None
    count = min(game.size("train"), _PROMPTS_COMPARED)
    cases = [Case("train", position) for position in range(count)]

    if game.shows_photos:
        [episode] = openings(game, cases[:1])
        urls = image_urls(episode.messages)
        return _replaced(episode.messages, urls[0], TEXT_SLOT) if urls else None

    with suppress(Exception):  # A task that parses its texts may fail on the slot.
        if game.choices.candidates and not game.origin.wrapped:
            return game.prompt_for(TEXT_SLOT)
        slotted, *real = openings(game, [Case("train", 0, text=TEXT_SLOT), *cases])
        if all(filled(slotted.messages, each.example.text) == each.messages for each in real):
            return slotted.messages
    return None


def filled(prompt: Messages, text: str) -> Messages:
    """Return the prompt with `text` in its slot."""
    return _replaced(prompt, TEXT_SLOT, text)


def _replaced(messages: Messages, old: str, new: str) -> Messages:
    """Replace `old` in every text of the messages, at any depth."""

    def replace_in(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: replace_in(value) for key, value in part.items()}
        if isinstance(part, list):
            return [replace_in(value) for value in part]
        if isinstance(part, str):
            return part.replace(old, new)
        return part

    return [replace_in(message) for message in messages]
