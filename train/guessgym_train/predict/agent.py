"""A trained run or its export as an assistant, with its tools."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from guessgym.batching import batched
from guessgym.calls import Message, calls_of, read_chat
from guessgym.errors import InputError, warn
from guessgym.game import REPLY_TOKENS
from guessgym.jobs.game import JobGame, job_game
from guessgym.jobs.question import Question
from guessgym.play import latest, play
from guessgym.rollouts import transcript
from guessgym.task import Example, Messages
from guessgym.tools.protocol import name_of
from guessgym.tools.toolbox import GivenTool, Toolbox
from guessgym.types import Answer, Case, Episode, Reply, ToolSchema
from guessgym_train.models.policy import Policy
from guessgym_train.predict.local import load_policy
from guessgym_train.predict.locking import MODEL_LOCK
from guessgym_train.runs.card import Card
from guessgym_train.runs.prompts import filled

Prompt = str | Messages

_BATCH = 64  # So many prompts are answered side by side.


class Agent:
    """A model that prompts and decodes as its run's evaluation did. Threads may share it."""

    def __init__(self, policy: Policy, card: Card, toolbox: Toolbox) -> None:
        self._card = card
        self._toolbox = toolbox
        self._player = policy.player(card.max_completion_length or REPLY_TOKENS, flag="a reply of")

        # The model sees the tools that it was trained with in the words and order that it knows.
        trained = [name_of(schema) for schema in card.tools]
        new = [schema for schema in toolbox.schemas if name_of(schema) not in trained]
        self._schemas = [*card.tools, *new]

        runnable = [name_of(schema) for schema in toolbox.schemas] if toolbox.can_run else []
        shown = [name_of(schema) for schema in self._schemas]
        self._missing_tools = [name for name in shown if name not in runnable]

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        tools: Sequence[GivenTool] = (),
        device: str | None = None,
    ) -> "Agent":
        """Load a run folder or an export.

        No file is imported, so pass the `tools` that `reply` is to run. `message` needs none.
        """
        name = os.fspath(path)
        card = Card.of(name)
        if card is None:
            raise InputError(f"{name}: not a run folder of `guessgym train`, nor an export.")
        toolbox = Toolbox(tools)
        with MODEL_LOCK:
            return cls(load_policy(name, device=device), card, toolbox)

    def reply(self, prompt: Prompt, legal_replies: Sequence[str] | None = None) -> str:
        """Return the final reply to a text or a chat, after running any tool calls."""
        [chat] = self._transcripts([prompt], legal_replies)
        return str(chat[-1]["content"])

    def replies(self, prompts: Iterable[Prompt]) -> list[str]:
        """Return the final reply to each prompt."""
        if isinstance(prompts, str):
            raise TypeError("Give a list of prompts, or call reply().")
        return [str(chat[-1]["content"]) for chat in self._transcripts(list(prompts))]

    def message(self, chat: Prompt, tools: Sequence[ToolSchema] | None = None) -> Message:
        """Return the next assistant message in OpenAI's form, and run none of its `tool_calls`.

        The model is shown the schemas in `tools`, or else those that it was trained with.
        """
        schemas = self._schemas if tools is None else Toolbox(tools).schemas
        game = replace(self._game([chat], Toolbox([]), schemas), max_turns=1)
        [episode] = play(game, [Case("eval", 0)], self._play_turn)
        reply = episode.turns[-1].reply
        if reply.cut_off:
            warn("The message was cut off at the run's limit on tokens.")
        return reply.as_message()

    def transcript(self, prompt: Prompt) -> Messages:
        """Return the whole chat: the prompt, any calls with their results, and the final reply."""
        [chat] = self._transcripts([prompt])
        return chat

    def _transcripts(
        self, prompts: Sequence[Prompt], legal_replies: Sequence[str] | None = None
    ) -> list[Messages]:
        game = self._game(prompts, self._toolbox, self._schemas)
        game = replace(game, legal_replies=legal_replies)
        cases = [Case("eval", position) for position in range(len(prompts))]
        chats = []
        for batch in batched(cases, _BATCH):
            for episode in play(game, batch, self._play_turn_with_tools):
                chat = transcript(episode)
                if episode.truncated or episode.turns[-1].reply.cut_off:
                    _warn_of_no_ending(episode.example.id, chat)
                chats.append(chat)
        return chats

    def _game(
        self, prompts: Sequence[Prompt], toolbox: Toolbox, shown: Sequence[ToolSchema]
    ) -> JobGame:
        """Return a job without rewards, whose eval rows are the prompts."""
        examples = []
        for number, prompt in enumerate(prompts, 1):
            name = f"Prompt {number}"
            question = Question(self._chat(prompt, name), is_chat=True, columns={}, tools=shown)
            examples.append(Example(name, "", data=question))
        game = job_game([[], examples], toolbox)
        return replace(game, max_turns=self._card.max_turns)

    def _chat(self, prompt: Prompt, name: str) -> Messages:
        """Return the messages that the run would have shown the model for this prompt."""
        card = self._card
        if not isinstance(prompt, str):
            messages = read_chat(prompt, name)
        elif card.prompt and not card.takes_photos:
            messages = filled(card.prompt, prompt)
        else:
            messages = [{"role": "user", "content": prompt}]
        if card.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": card.system}, *messages]
        return latest(messages) if card.history == "last" else messages

    def _play_turn(self, episodes: Sequence[Episode], answer: Answer) -> None:
        """Play a turn. Replies are handed on once the model is free, so no tool holds it up."""
        replies: dict[Episode, Reply | None] = {}
        with MODEL_LOCK:
            self._player(episodes, replies.__setitem__)
        for episode, reply in replies.items():
            answer(episode, reply)

    def _play_turn_with_tools(self, episodes: Sequence[Episode], answer: Answer) -> None:
        """Play a turn whose calls will be run, and refuse a call of a tool that was not given."""

        def checked_answer(episode: Episode, reply: Reply | None) -> None:
            calls = calls_of(reply.as_message()) if reply else []
            if any(call["function"]["name"] in self._missing_tools for call in calls):
                raise InputError(
                    "The model called a tool that it was not given. Pass "
                    f"tools=[{', '.join(self._missing_tools)}] to Agent.load too, or get the "
                    "calls from agent.message() and run them yourself."
                )
            answer(episode, reply)

        self._play_turn(episodes, checked_answer)


def _warn_of_no_ending(name: str, chat: Messages) -> None:
    """Warn that a chat has no final reply, and quote a tool's last error as the likely cause."""
    results = [message["content"] for message in chat if message["role"] == "tool"]
    errors = [result for result in results if result.startswith("Error: ")]
    cause = f" A tool answered {errors[-1]!r:.200}." if errors else ""
    warn(f"{name} ran out of the run's turns or tokens.{cause}")
