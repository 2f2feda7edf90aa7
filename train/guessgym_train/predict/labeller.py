"""A policy with a run's prompt and labels: what `Guesser` and its calibration ask of the model."""

from collections.abc import Sequence
from pathlib import Path

from guessgym.data.images import data_url, read_square
from guessgym.errors import InputError
from guessgym_train.engine.tokens import Tokens
from guessgym_train.models.policy import Policy, check_fits
from guessgym_train.predict.confidence import Array
from guessgym_train.predict.ranking import reply_probabilities, shared_start
from guessgym_train.predict.scope import Likeness, Scope
from guessgym_train.runs.card import Card
from guessgym_train.runs.prompts import filled

BATCH = 64  # The engine's cache holds so many texts from `probabilities` until `likeness`.


class Labeller:
    """It ranks the labels for prompts, and compares prompts with train. It serves one thread."""

    def __init__(self, policy: Policy, card: Card) -> None:
        self.labels = list(card.candidates)
        self.takes_photos = card.takes_photos
        self._policy = policy
        self._prompt = card.prompt or []
        self._replies = [policy.codec.reply(reply) for reply in card.candidates.values()]
        self._longest_reply = max(len(reply) for reply in self._replies)

    def prompt(self, text: str) -> Tokens:
        """Return the prompt for a text or a photo's path, or raise `InputError`."""
        if not text:
            raise InputError("The text is empty.")
        if self.takes_photos:
            content = data_url(read_square(Path(text)))
        else:
            # Tokenizers refuse half of an emoji, which a text that was cut short may end in.
            content = text.encode(errors="ignore").decode()
        prompt = self._policy.codec.prompt(filled(self._prompt, content))
        check_fits("The text", prompt, self._longest_reply, self._policy.context, "a reply of")
        return prompt

    def probabilities(self, prompts: Sequence[Tokens]) -> Array:
        """Return prompts × labels, with rows that sum to 1."""
        self._policy.engine.reset()  # So no result depends on what was asked before.
        return reply_probabilities(self._policy.engine, prompts, self._replies)

    def likeness(self, prompts: Sequence[Tokens], probabilities: Array, scope: Scope) -> Likeness:
        """Compare each prompt with its likeliest label. The states of the last batch are cached."""
        guessed = probabilities.argmax(axis=1).tolist()
        return scope.likeness(self._policy.engine, self._until_label(prompts), guessed)

    def scope_of(self, prompts: Sequence[Tokens], answers: Sequence[str]) -> Scope:
        """Return the scope that these train prompts show, given their labels."""
        self._policy.engine.reset()
        places = [self.labels.index(answer) for answer in answers]
        return Scope.of(self._policy.engine, self._until_label(prompts), places, len(self.labels))

    def _until_label(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        """Return each prompt with its reply up to where a label is chosen."""
        start = shared_start(self._replies)
        return [prompt + start for prompt in prompts]
