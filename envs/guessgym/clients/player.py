"""A model behind an API as a player."""

from collections import Counter
from collections.abc import Callable, Sequence

from guessgym.clients.api import ApiChat, CallError, run_concurrently
from guessgym.episode import Answer, Episode, Reply
from guessgym.replies import listing, with_reasoning
from guessgym.task import Messages


class ApiPlayer:
    """An episode whose call fails is given up, and counted in `failures`."""

    def __init__(
        self, connect: Callable[[], ApiChat], max_tokens: int | None, temperature: float | None
    ) -> None:
        self._connect, self._options = connect, (max_tokens, temperature)
        self.failures: Counter[str] = Counter()
        self.usage: Counter[str] = Counter()

    def __call__(self, episodes: Sequence[Episode], answer: Answer) -> None:
        chat = self._connect()  # a client lives as long as one event loop

        async def ask(episode: Episode) -> None:
            try:
                said = await chat.complete(_shown(episode), *self._options, episode.tools)
            except CallError as error:
                self.failures[str(error)] += 1
                return
            text = with_reasoning(said.content, said.reasoning)
            calling = said.calling if episode.tools else None
            message = {**(calling or {}), "role": "assistant", "content": said.content}
            answer(episode, Reply(text, said.cut_off, said.refused, message=message))

        try:
            run_concurrently(chat, episodes, ask)
        finally:
            self.usage.update(chat.usage)


def _shown(episode: Episode) -> Messages:
    *before, last = episode.messages
    if not episode.legal:
        return episode.messages
    return [*before, last | {"content": f"{last['content']}\n\n{listing(episode.legal)}"}]
