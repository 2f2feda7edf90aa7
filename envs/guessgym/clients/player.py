"""A model behind an API as a player."""

from collections import Counter
from collections.abc import Callable, Sequence

from guessgym.clients.api import ApiChat
from guessgym.clients.chat import CallError, Completion, ContextExceeded, run_concurrently
from guessgym.errors import first_few, warn
from guessgym.replies import listing, said_to, with_reasoning
from guessgym.task import Messages
from guessgym.types import Answer, Episode, Reply


class ApiPlayer:
    """Answers each waiting episode with one call.

    An episode whose call fails is given up, and counted in `failures` under its error. One that
    has outgrown the model's context is truncated, as it is by a local model.
    """

    def __init__(
        self, connect: Callable[[], ApiChat], max_tokens: int | None, temperature: float | None
    ) -> None:
        self._connect = connect
        self._max_tokens = max_tokens
        self._temperature = temperature
        self.failures: Counter[str] = Counter()
        self.usage: Counter[str] = Counter()

    def __call__(self, episodes: Sequence[Episode], answer: Answer) -> None:
        chat = self._connect()  # a client lives as long as one event loop
        too_long: list[str] = []

        async def ask(episode: Episode) -> None:
            try:
                completion = await chat.complete(
                    _prompt(episode), self._max_tokens, self._temperature, episode.tools
                )
            except ContextExceeded:
                if not episode.turns:  # with no reply at all, there is nothing to score
                    episode.unscored = True
                    too_long.append(episode.example.where or episode.example.id)
                answer(episode, None)
            except CallError as error:
                self.failures[str(error)] += 1
            else:
                answer(episode, _reply(episode, completion))

        try:
            run_concurrently(chat, episodes, ask)
        finally:
            self.usage.update(chat.usage)
        if too_long:
            warn(
                f"Left out {len(too_long)} episodes whose prompt, with --max-tokens added, is too "
                f"long for {chat.model}: {first_few(too_long, 3)}."
            )


def _prompt(episode: Episode) -> Messages:
    """Return the episode's messages, and list its legal replies, which an API cannot be held to."""
    if not episode.legal:
        return episode.messages
    *earlier, last = episode.messages
    content = f"{last['content']}\n\n{listing(episode.legal)}"
    return [*earlier, last | {"content": content}]


def _reply(episode: Episode, completion: Completion) -> Reply:
    """Return the reply, whose text keeps the reasoning that its message lacks."""
    message = {"role": "assistant", "content": said_to(episode.messages, completion.content)}
    if episode.tools and completion.calling:
        message = completion.calling | message
    text = with_reasoning(completion.content, completion.reasoning)
    return Reply(text, completion.cut_off, completion.refused, message=message)
