"""Keeping answers in play that the policy has stopped sampling.

Nothing here knows a label: only the reward can tell which candidate was right.
"""

from collections.abc import Sequence

import torch

from guessgym.episode import play
from guessgym.game import Game
from guessgym.rollouts import success_of
from guessgym.types import Answer, Case, Episode, Reply
from guessgym_train.engine.base import Tokens
from guessgym_train.models.codec import ChatCodec

Script = tuple[Tokens, ...]  # the replies of an episode


def script_of(episode: Episode) -> Script:
    return tuple(turn.reply.sampled[1] for turn in episode.turns if turn.reply.sampled)


class Explorer:
    def __init__(self, game: Game, codec: ChatCodec, max_tokens: int, all_openings: bool) -> None:
        self._game, self._codec = game, codec
        self._candidates = [codec.reply(reply)[:max_tokens] for reply in game.choices.answers]
        openings = game.choices.fixed_openings.values() if all_openings else ()
        self._openings = [tuple(map(codec.reply, opening)) for opening in openings]

    def explored(self, group: list[Episode]) -> list[Episode]:
        if not any(map(self._succeeded, group)):
            group = self._with_untried_answers(group)
        if self._openings and any(map(self._succeeded, group)):
            group = self._after_every_opening(group)
        return group

    def _with_untried_answers(self, group: list[Episode]) -> list[Episode]:
        """A second copy of a wrong answer teaches nothing, and one never tried is never paid."""
        distinct: dict[Tokens, Episode] = {}
        for episode in group:
            distinct.setdefault(script_of(episode)[-1], episode)
        untried = [candidate for candidate in self._candidates if candidate not in distinct]
        drawn = torch.randperm(len(untried)).tolist()[: len(group) - len(distinct)]
        scripts = [(*script_of(group[0])[:-1], untried[index]) for index in drawn]
        return [*distinct.values(), *self._played(group[0].case, scripts), *group][: len(group)]

    def _after_every_opening(self, group: list[Episode]) -> list[Episode]:
        """An answer found at one turn is tried at the others, lest that turn be favoured."""
        found = {script_of(episode): episode for episode in group if self._succeeded(episode)}
        answer = next(iter(found))[-1]
        scripts = [(*opening, answer) for opening in self._openings]
        tried = self._played(group[0].case, [script for script in scripts if script not in found])
        failed = [episode for episode in group if not self._succeeded(episode)]
        return [*found.values(), *tried, *failed, *group][: len(group)]

    def _played(self, case: Case, scripts: Sequence[Script]) -> list[Episode]:
        def player(episodes: Sequence[Episode], answer: Answer) -> None:
            for episode in episodes:
                if left := scripts[episode.row][len(episode.turns) :]:
                    sampled = self._codec.prompt(episode.messages), left[0]
                    answer(episode, Reply(self._codec.text(left[0]), sampled=sampled))
                else:
                    answer(episode, None)

        return play(self._game, [case] * len(scripts), player)

    def _succeeded(self, episode: Episode) -> bool:
        return success_of(self._game, episode) >= 1
