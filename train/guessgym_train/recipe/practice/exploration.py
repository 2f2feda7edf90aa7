"""Keeping answers in play that the policy has stopped sampling.

Nothing here knows a label: only the reward can tell which candidate was right.
"""

from collections.abc import Sequence

import torch

from guessgym.game import Game
from guessgym.play import play
from guessgym.rollouts import success_of
from guessgym.types import Answer, Case, Episode, Reply
from guessgym_train.engine.base import Tokens
from guessgym_train.models.codec import ChatCodec
from guessgym_train.settings.settings import Settings

Script = tuple[Tokens, ...]  # The replies of an episode, in order.


class Explorer:
    """It replaces episodes of a group that teach nothing by scripted ones that may."""

    def __init__(self, game: Game, codec: ChatCodec, settings: Settings) -> None:
        self._game = game
        self._codec = codec
        limit = settings.max_completion_length
        self._candidates = [codec.reply(reply)[:limit] for reply in game.choices.answers]

        # Only this objective shares a group's weight among several right episodes.
        self._openings: list[Script] = []
        if settings.objective == "likelihood":
            for moves in game.choices.fixed_openings.values():
                self._openings.append(tuple(codec.reply(move) for move in moves))

    def explore(self, group: list[Episode]) -> list[Episode]:
        """Return a group of the same size to learn from."""
        if not self._any_succeeded(group):
            group = self._with_untried_answers(group)
        if self._openings and self._any_succeeded(group):
            group = self._after_every_opening(group)
        return group

    def _with_untried_answers(self, group: list[Episode]) -> list[Episode]:
        """Replace repeated answers: a copy teaches nothing, and one never tried is never paid."""
        by_answer: dict[Tokens, Episode] = {}
        for episode in group:
            by_answer.setdefault(_script_of(episode)[-1], episode)

        untried = [candidate for candidate in self._candidates if candidate not in by_answer]
        room = len(group) - len(by_answer)
        drawn = torch.randperm(len(untried)).tolist()[:room]
        opening = _script_of(group[0])[:-1]
        tried = self._play(group[0].case, [(*opening, untried[index]) for index in drawn])
        return [*by_answer.values(), *tried, *group][: len(group)]

    def _after_every_opening(self, group: list[Episode]) -> list[Episode]:
        """Try an answer that was right at one turn at the others, lest that turn be favoured."""
        right = {_script_of(episode): episode for episode in group if self._succeeded(episode)}
        failed = [episode for episode in group if not self._succeeded(episode)]

        answer = next(iter(right))[-1]
        scripts = [(*opening, answer) for opening in self._openings]
        tried = self._play(group[0].case, [script for script in scripts if script not in right])
        return [*right.values(), *tried, *failed, *group][: len(group)]

    def _play(self, case: Case, scripts: Sequence[Script]) -> list[Episode]:
        """Play each script on `case`, as if the policy had sampled it."""

        def follow_scripts(episodes: Sequence[Episode], answer: Answer) -> None:
            for episode in episodes:
                script = scripts[episode.row]
                turn = len(episode.turns)
                if turn >= len(script):
                    answer(episode, None)
                    continue
                prompt = self._codec.prompt(episode.messages)
                reply = script[turn]
                answer(episode, Reply(self._codec.text(reply), sampled=(prompt, reply)))

        return play(self._game, [case] * len(scripts), follow_scripts)

    def _succeeded(self, episode: Episode) -> bool:
        return success_of(self._game, episode) >= 1

    def _any_succeeded(self, group: Sequence[Episode]) -> bool:
        return any(self._succeeded(episode) for episode in group)


def _script_of(episode: Episode) -> Script:
    sampled = (turn.reply.sampled for turn in episode.turns if turn.reply.sampled)
    return tuple(reply for _, reply in sampled)
