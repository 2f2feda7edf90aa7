"""Check an environment and its data without a language model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from guessgym.evaluation.baselines import baseline_rollouts
from guessgym.evaluation.data_checks import data_findings as data_findings
from guessgym.evaluation.findings import MAX_EXAMPLES_CHECKED, Finding
from guessgym.evaluation.gold import GoldCheck, check_gold
from guessgym.evaluation.policy_checks import (
    PolicyScores,
    irreproducible_episodes,
    play_policy,
    trivial_policies,
    trivial_rewards,
    trivial_successes,
)
from guessgym.evaluation.statistics import means
from guessgym.game import Game
from guessgym.rollouts import Rollout, as_scored, headline_metric
from guessgym.task import SPLITS
from guessgym.types import Case


@dataclass(frozen=True)
class AuditReport:
    """Its fields are keys of `guessgym audit --json`."""

    ok: bool  # No finding is a defect.
    examples: dict[str, int]  # The size of each split.
    success_metric: str  # It is "reward" where rewards are graded.
    policies: PolicyScores
    class_balance: dict[str, int]  # The rows of train that have each label, the commonest first.
    findings: list[Finding]


def audit(game: Game) -> AuditReport:
    """Check the game's rows, and play its eval cases with policies that need no model."""
    findings = list(data_findings(game))
    cases = game.held_out(min(game.size("eval"), MAX_EXAMPLES_CHECKED))

    played: dict[str, list[Rollout]] = {}
    if cases:
        gold = _gold(game, cases)
        findings += gold.findings
        if gold.rollouts:
            played["gold"] = gold.rollouts
        played |= trivial_policies(game, cases)
        played |= baseline_rollouts(game, cases)

    headline = headline_metric(game.success_metric, list(chain(*played.values())))
    scores = {policy: means(as_scored(rollouts, headline)) for policy, rollouts in played.items()}
    if headline == "reward":
        findings += trivial_rewards(scores)
    else:
        findings += trivial_successes(game, scores)
    if not game.task:
        findings += irreproducible_episodes(game, cases)

    return AuditReport(
        ok=not any(finding.defect for finding in findings),
        examples={split: game.size(split) for split in SPLITS},
        success_metric=headline,
        policies=scores,
        class_balance=_class_balance(game),
        findings=findings,
    )


def _gold(game: Game, cases: Sequence[Case]) -> GoldCheck:
    """Play the right answers, if the game has any."""
    if game.labels is None:
        return GoldCheck([], [])
    if game.task:  # It knows its maximum, so the checks of its data have covered every row.
        return GoldCheck(play_policy(game, cases, game.labels.gold_reply), [])
    return check_gold(game, cases)


def _class_balance(game: Game) -> dict[str, int]:
    if game.rows is None or not game.choices.candidates:
        return {}
    return dict(Counter(example.answer for example in game.rows.train).most_common())
