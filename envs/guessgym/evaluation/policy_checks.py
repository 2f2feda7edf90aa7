"""The audit's checks of the reward: what trivial policies earn, and whether episodes repeat."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from guessgym.evaluation.findings import Finding
from guessgym.evaluation.statistics import means
from guessgym.game import Game
from guessgym.rollouts import Rollout, scripted, seeded_play
from guessgym.task import Example, Task
from guessgym.types import Case

PolicyScores = Mapping[str, Mapping[str, float]]  # The mean of each metric, for each policy.
_Policy = Callable[[Example], str]

_CONSTANTS_TRIED = 20
_LISTING_MARGIN = 0.1  # Listing every answer may beat an honest guess by this much.


def trivial_policies(game: Game, cases: Sequence[Case]) -> dict[str, list[Rollout]]:
    """Return the rollouts of the policies that apply, none of which reads the question."""
    played = {"empty": play_policy(game, cases, _always(""))}
    task = game.task
    if task is None:
        return played

    played["format only"] = play_policy(game, cases, _always(task.reply("no idea")))
    examples = [game.example(case.split, case.position) for case in cases]
    rng = random.Random(0)
    if task.blind_answers(examples[0], rng):
        played["list everything"] = _best_of(game, cases, _listings(task, rng))
    if game.labels:
        commonest = Counter(example.answer for example in examples).most_common(_CONSTANTS_TRIED)
        constants = [_always(task.reply(answer)) for answer, _ in commonest]
        played["best constant"] = _best_of(game, cases, constants)
    return played


def play_policy(game: Game, cases: Sequence[Case], policy: _Policy) -> list[Rollout]:
    """Return the rollouts of a policy whose reply depends on the example alone."""
    return scripted(game, cases, lambda episode: policy(episode.example))


def trivial_successes(game: Game, scores: PolicyScores) -> Iterator[Finding]:
    """Yield a finding for each trivial policy that succeeds more often than it should."""
    success = _column(scores, game.success_metric)
    honest_guess = max(success.get("best constant", 0), success.get("chance", 0))
    allowed = {"empty": 0.0, "format only": 0.0, "list everything": honest_guess + _LISTING_MARGIN}
    for policy, most in allowed.items():
        if success.get(policy, 0) > most:
            is_defect = game.labels is not None or policy == "empty"
            message = f"The policy {policy!r} scores {success[policy]:.3f} {game.success_metric}"
            yield Finding("reward", is_defect, message)


def trivial_rewards(scores: PolicyScores) -> Iterator[Finding]:
    """Yield a finding for each trivial policy that a graded reward pays too well.

    Only gold replies show what a good reward is. Without them, any pay is merely a warning.
    """
    rewards = _column(scores, "reward")
    for policy in ("empty", "format only", "list everything"):
        if policy not in rewards:
            continue
        message = f"The policy {policy!r} earns a reward of {rewards[policy]:.3f}"
        if "gold" in rewards:
            if rewards[policy] >= rewards["gold"]:
                yield Finding("reward", True, f"{message}, which is no less than gold's")
        elif rewards[policy] > 0:
            yield Finding("reward", False, message)


def irreproducible_episodes(game: Game, cases: Sequence[Case]) -> Iterator[Finding]:
    """Yield a defect if the same replies to the same case lead to another episode."""
    pairs = zip(seeded_play(game, cases), seeded_play(game, cases), strict=True)
    rows = [
        first.id
        for first, second in pairs
        if first.transcript != second.transcript or first.reward != second.reward
    ]
    if rows:
        message = f"{len(rows)} episodes differ when played again, so a group's would too"
        yield Finding("seed", True, message, rows)


def _always(reply: str) -> _Policy:
    return lambda example: reply


def _listings(task: Task[Any], rng: random.Random) -> list[_Policy]:
    """Return two ways to give every possible answer at once."""

    def in_one_tag(example: Example) -> str:
        return task.reply(", ".join(task.blind_answers(example, rng)))

    def in_a_tag_each(example: Example) -> str:
        return "".join(task.reply(answer) for answer in task.blind_answers(example, rng))

    return [in_one_tag, in_a_tag_each]


def _best_of(game: Game, cases: Sequence[Case], policies: Sequence[_Policy]) -> list[Rollout]:
    """Return the rollouts of the policy that earns most."""
    played = (play_policy(game, cases, policy) for policy in policies)
    return max(played, key=lambda rollouts: means(rollouts)["reward"])


def _column(scores: PolicyScores, metric: str) -> dict[str, float]:
    return {policy: row[metric] for policy, row in scores.items() if metric in row}
