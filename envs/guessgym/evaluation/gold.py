"""Whether a job's answers earn its reward.

An answer column need not hold well-formed replies: a reward may look for `7` inside answer tags.
So the answers are tried in the usual forms, and judged in the one that earns most. If none earns
anything, nothing shows that the reward can be earned at all, and that is a defect too.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from guessgym.evaluation.findings import MAX_EXAMPLES_CHECKED, Finding, row_name
from guessgym.game import Game
from guessgym.rollouts import Rollout, headline_metric, scripted
from guessgym.task import Example
from guessgym.types import Case

_ANSWER = "ANSWER"
_FORMS = (
    "ANSWER",
    "<answer>ANSWER</answer>",
    "\\boxed{ANSWER}",
    "#### ANSWER",
    "Answer: ANSWER",
    "The answer is ANSWER.",
    "<think>\nI know this.\n</think>\nANSWER",
    "<think>\nI know this.\n</think>\n<answer>ANSWER</answer>",
)
_ROWS_FOR_FORMS = 20  # A reward may be slow, or cost money.


class GoldCheck(NamedTuple):
    """The rollouts of the answers to the eval cases, and what is wrong with their rewards."""

    rollouts: list[Rollout]
    findings: list[Finding]


def check_gold(game: Game, cases: Sequence[Case]) -> GoldCheck:
    """Give a job's answers as its replies, on `cases` and on rows of train."""
    cases = _answered(game, cases)
    if not cases:
        return GoldCheck([], [])
    form = _best_form(game, cases[:_ROWS_FOR_FORMS])
    rollouts = _play(game, cases, form)

    findings = []
    if form != _ANSWER:
        message = f"A bare answer earns less than {form!r}, so gold replies take that form"
        findings.append(Finding("gold", False, message))
    if not any(_succeeds(game, rollout) for rollout in rollouts):
        findings += _never_succeeding(game, cases, form, rollouts)
    elif headline_metric(game.success_metric, rollouts) != "reward":
        train = _answered(game, game.sample("train", MAX_EXAMPLES_CHECKED))
        findings += _failing_rows(game, [*cases, *train], rollouts + _play(game, train, form))
    return GoldCheck(rollouts, findings)


def _best_form(game: Game, cases: Sequence[Case]) -> str:
    """Return the first form in which all answers succeed, or else the one that earns most."""
    rewards = {}
    for form in _FORMS:
        rollouts = _play(game, cases, form)
        if all(_succeeds(game, rollout) for rollout in rollouts):
            return form
        rewards[form] = _mean_reward(rollouts)
    return max(rewards, key=lambda form: rewards[form])


def _never_succeeding(
    game: Game, cases: Sequence[Case], form: str, rollouts: Sequence[Rollout]
) -> list[Finding]:
    """Return a defect, unless the reward is graded and prefers right answers to wrong ones."""
    if not rollouts:  # The reward applies to none of them.
        return []
    if headline_metric(game.success_metric, rollouts) != "reward":
        message = (
            "No gold answer earns the reward, either bare or in a usual form such as "
            "<answer>7</answer>. The reward may be broken, as by comparing a text with a number. "
            "If it asks for more than the answer, try a whole reply with `guessgym play`"
        )
        return [Finding("gold", True, message)]

    sample = cases[:_ROWS_FOR_FORMS]
    examples = [game.example(case.split, case.position) for case in sample]
    if len({example.answer for example in examples}) == 1:
        return []

    def another_row(example: Example) -> Example:
        return next(other for other in examples if other.answer != example.answer)

    right = _mean_reward(_play(game, sample, form))
    wrong = _mean_reward(_play(game, sample, form, answer_of=another_row))
    if right > wrong:
        return []
    message = f"Gold answers earn {right:.3f}, and the answers of other rows earn {wrong:.3f}"
    return [Finding("gold", True, message)]


def _failing_rows(game: Game, cases: Sequence[Case], rollouts: Sequence[Rollout]) -> list[Finding]:
    failed = {rollout.id for rollout in rollouts if not _succeeds(game, rollout)}
    examples = [game.example(case.split, case.position) for case in cases]
    rows = [row_name(example) for example in examples if example.id in failed]
    if not rows:
        return []
    return [Finding("gold", True, f"{len(rows)} gold answers do not earn the reward", rows)]


def _play(
    game: Game,
    cases: Sequence[Case],
    form: str,
    answer_of: Callable[[Example], Example] = lambda example: example,
) -> list[Rollout]:
    """Reply to each case in `form`, with the answer of the row that `answer_of` picks."""
    assert game.labels, "Only a game with labels has gold replies."
    gold_reply = game.labels.gold_reply
    return scripted(
        game, cases, lambda episode: form.replace(_ANSWER, gold_reply(answer_of(episode.example)))
    )


def _answered(game: Game, cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if game.example(case.split, case.position).answer]


def _succeeds(game: Game, rollout: Rollout) -> bool:
    return rollout.value(game.success_metric) >= 1


def _mean_reward(rollouts: Sequence[Rollout]) -> float:
    return fmean(rollout.reward for rollout in rollouts) if rollouts else 0.0
