"""What policies that use no language model score on the eval split."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence

from guessgym.episode import random_replies
from guessgym.evaluation.classical import tfidf_answers
from guessgym.game import Game
from guessgym.rollouts import Rollout, scripted
from guessgym.types import Case, Episode

_CHANCE_ANSWERS = 50
_CHANCE_EPISODES = 10  # of each case, where there is no list of answers


def baseline_rollouts(
    game: Game, cases: Sequence[Case], others: Mapping[str, Sequence[str]] | None = None
) -> dict[str, list[Rollout]]:
    """Of chance, of train's commonest answer and of classical models, as far as each applies.

    `others` are further models' answers to `cases`.
    """
    result = {"chance": _chance(game, cases)}
    if (task := game.task) and game.labels and (train := task.examples("train")):
        held_out = [game.example("eval", case.position) for case in cases]
        commonest = Counter(example.answer for example in train).most_common(1)[0][0]
        answers = {"majority": [commonest] * len(held_out)}
        if fitted := task.classical_baseline():
            name, on_eval = fitted
            answers[name] = [on_eval[case.position] for case in cases]
        elif task.candidates and not task.shows_photos:
            answers["TF-IDF"] = tfidf_answers(train, held_out)
        for name, given in {**answers, **(others or {})}.items():
            replies = dict(zip(cases, map(task.reply, given), strict=True))
            result[name] = scripted(game, cases, lambda e, r=replies: r[e.case])  # type: ignore[misc]
    return {name: rollouts for name, rollouts in result.items() if rollouts}


def _chance(game: Game, cases: Sequence[Case]) -> list[Rollout]:
    rng, offered = random.Random(0), dict[int, Sequence[str]]()

    def choose(episode: Episode) -> str | None:
        """The repeats of a case take its first replies in turn."""
        case = episode.case
        if episode.turns or not game.task:
            return rng.choice(random_replies(game, episode, rng) or [None])
        if not case.repeat:
            replies = random_replies(game, episode, rng)
            few = len(replies) <= _CHANCE_ANSWERS
            offered[case.position] = replies if few else rng.sample(replies, _CHANCE_ANSWERS)
        replies = offered[case.position]
        return replies[case.repeat % len(replies)] if replies else None

    # Equally many for each case, so that one with more options weighs no more.
    count = _CHANCE_ANSWERS if game.task else _CHANCE_EPISODES
    count = min(len(game.choices.answers) * (1 + len(game.choices.moves)) or count, count)
    return scripted(game, [c._replace(repeat=n) for c in cases for n in range(count)], choose)
