"""What policies that use no language model score on the eval split."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from guessgym.evaluation.classical import tfidf_answers
from guessgym.game import Game
from guessgym.play import random_replies
from guessgym.rollouts import Rollout, scripted
from guessgym.task import Task
from guessgym.types import Case, Episode

_CHANCE_ANSWERS = 50  # At most so many of a task's answers are tried on each case.
_CHANCE_EPISODES = 10  # Each case of another game is played at most so often.


def baseline_rollouts(
    game: Game, cases: Sequence[Case], others: Mapping[str, Sequence[str]] | None = None
) -> dict[str, list[Rollout]]:
    """Return the rollouts of chance, of train's commonest answer and of classical models.

    A baseline that does not apply is left out. `others` holds further models' answers to `cases`.
    """
    played = {"chance": _chance(game, cases)}
    task = game.task
    if task and game.labels and game.size("train"):
        answers = {**_fitted_answers(game, task, cases), **(others or {})}
        for name, given in answers.items():
            played[name] = _replying(game, cases, [task.reply(answer) for answer in given])
    return {name: rollouts for name, rollouts in played.items() if rollouts}


def _fitted_answers(game: Game, task: Task[Any], cases: Sequence[Case]) -> dict[str, list[str]]:
    """Return the answers to `cases` of each baseline that is fitted to train."""
    train = task.examples("train")
    [(commonest, _)] = Counter(example.answer for example in train).most_common(1)
    answers = {"majority": [commonest] * len(cases)}

    own_baseline = task.classical_baseline()
    if own_baseline:
        name, eval_answers = own_baseline
        answers[name] = [eval_answers[case.position] for case in cases]
    elif task.candidates and not task.shows_photos:
        held_out = [game.example("eval", case.position) for case in cases]
        answers["TF-IDF"] = tfidf_answers(train, held_out)
    return answers


def _replying(game: Game, cases: Sequence[Case], replies: Sequence[str]) -> list[Rollout]:
    """Return the rollouts in which each case gets its one reply."""
    reply_to = dict(zip(cases, replies, strict=True))
    return scripted(game, cases, lambda episode: reply_to[episode.case])


def _chance(game: Game, cases: Sequence[Case]) -> list[Rollout]:
    """Play each case equally often, so that one with more options weighs no more."""
    repeats = _CHANCE_ANSWERS if game.task else _CHANCE_EPISODES
    if game.choices.answers:
        ways_to_play = len(game.choices.answers) * (1 + len(game.choices.moves))
        repeats = min(repeats, ways_to_play)
    repeated = [case._replace(repeat=repeat) for case in cases for repeat in range(repeats)]
    return scripted(game, repeated, _ChancePolicy(game).choose)


class _ChancePolicy:
    """It gives well-formed replies at random, and gives an episode up if it knows of none."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self._rng = random.Random(0)
        self._first_replies: dict[int, Sequence[str]] = {}  # By the position of the case.

    def choose(self, episode: Episode) -> str | None:
        """Return the next reply in `episode`."""
        if self._game.task and not episode.turns:
            return self._first_reply(episode)
        replies = random_replies(self._game, episode, self._rng)
        return self._rng.choice(replies) if replies else None

    def _first_reply(self, episode: Episode) -> str | None:
        """Let the repeats of a case take its replies in turn, which leaves less to luck."""
        case = episode.case
        if case.repeat == 0:
            replies = random_replies(self._game, episode, self._rng)
            if len(replies) > _CHANCE_ANSWERS:
                replies = self._rng.sample(replies, _CHANCE_ANSWERS)
            self._first_replies[case.position] = replies
        replies = self._first_replies[case.position]
        return replies[case.repeat % len(replies)] if replies else None
