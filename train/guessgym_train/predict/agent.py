"""A trained run or its export as an assistant, with its tools."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from guessgym.calls import read_chat
from guessgym.episode import latest, play
from guessgym.errors import InputError, warn
from guessgym.game import REPLY_TOKENS
from guessgym.jobs.game import job_game
from guessgym.jobs.rows import Question
from guessgym.rollouts import transcript
from guessgym.task import Example, Messages
from guessgym.tools.toolbox import Toolbox
from guessgym.types import Case
from guessgym_train.models.policy import Policy
from guessgym_train.predict.local import load_policy
from guessgym_train.runs.card import Card
from guessgym_train.runs.prompts import filled

Prompt = str | Messages
_AT_ONCE = 64


class Agent:
    """It prompts and decodes as the run's evaluation did."""

    def __init__(self, policy: Policy, card: Card, toolbox: Toolbox) -> None:
        self._policy, self._card, self._toolbox = policy, card, toolbox

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        tools: Sequence[Callable[..., Any]] = (),
        device: str | None = None,
    ) -> "Agent":
        """From a run folder or an export. The model is loaded once, and no file is imported."""
        if not (card := Card.of(name := os.fspath(path))):
            raise InputError(f"{name}: not a run folder of `guessgym train`, nor an export.")
        toolbox = Toolbox(tools)
        trained, given = ([t["function"]["name"] for t in s] for s in (card.tools, toolbox.schemas))
        if missing := [each for each in trained if each not in given]:
            raise InputError(
                f"{name} was trained with tools. Pass tools=[{', '.join(missing)}] too."
            )
        new = [tool for tool in toolbox.schemas if tool["function"]["name"] not in trained]
        toolbox.schemas = [*card.tools, *new]  # in the words and the order that it knows
        return cls(load_policy(name, device=device), card, toolbox)

    def reply(self, prompt: Prompt, legal_replies: Sequence[str] | None = None) -> str:
        """The final reply, after any tool calls. `prompt` is a text or a chat."""
        return str(self._transcripts([prompt], legal_replies)[0][-1]["content"])

    def replies(self, prompts: Iterable[Prompt]) -> list[str]:
        if isinstance(prompts, str):
            raise TypeError("Give a list of prompts, or call reply().")
        return [str(chat[-1]["content"]) for chat in self._transcripts(list(prompts))]

    def _transcripts(
        self, prompts: Sequence[Prompt], legal: Sequence[str] | None = None
    ) -> list[Messages]:
        examples = [self._example(f"Prompt {n}", prompt) for n, prompt in enumerate(prompts, 1)]
        game, card = job_game([[], examples], self._toolbox), self._card
        game = replace(game, max_turns=card.max_turns, legal_replies=legal)
        chats = []
        player = self._policy.player(card.max_completion_length or REPLY_TOKENS, flag="a reply of")
        for first in range(0, len(examples), _AT_ONCE):
            cases = [Case("eval", n) for n in range(len(examples))[first : first + _AT_ONCE]]
            for episode in play(game, cases, player):
                chats.append(chat := transcript(episode))
                if episode.truncated or episode.turns[-1].reply.cut_off:
                    results = (message["content"] for message in chat if message["role"] == "tool")
                    errors = [result for result in results if result.startswith("Error: ")]
                    last = f" A tool answered {errors[-1]!r:.200}." if errors else ""
                    warn(f"{episode.example.id} ran out of the run's turns or tokens.{last}")
        return chats

    def _example(self, name: str, prompt: Prompt) -> Example:
        if not isinstance(prompt, str):
            messages = read_chat(prompt, name)
        elif self._card.prompt and not self._card.takes_photos:
            messages = filled(self._card.prompt, prompt)
        else:
            messages = [{"role": "user", "content": prompt}]
        if self._card.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._card.system}, *messages]
        messages = latest(messages) if self._card.history == "last" else messages
        return Example(name, "", data=Question(messages, True, {}))
