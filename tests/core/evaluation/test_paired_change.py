"""The paired change of two evaluations, as a test of whether anything changed."""

import pytest
from scipy import stats

from guessgym.evaluation.comparison import paired_change
from guessgym.evaluation.intervals import paired_estimate
from guessgym.rollouts import Rollout

pytestmark = pytest.mark.filterwarnings("error")


def rollouts(rewards, first_id=0):
    return [
        Rollout(str(row), str(row), "all", "", "", "", "", reward, {"success": reward})
        for row, reward in enumerate(rewards, first_id)
    ]


@pytest.mark.parametrize(
    ("gained", "rows", "significant"),
    [(5, 5, False), (6, 6, True), (1, 200, False), (5, 200, False), (6, 200, True), (0, 9, False)],
)
def test_few_gains_are_judged_as_by_the_exact_sign_test(gained, rows, significant):
    after = [1.0] * gained + [0.0] * (rows - gained)
    change = paired_change(rollouts([0.0] * rows), rollouts(after), "success")
    assert change["mean"] == pytest.approx(gained / rows)
    assert (change["low"] > 0) == significant
    assert change["low"] < change["high"]


@pytest.mark.parametrize("rows", [6, 12, 40])
def test_luck_alone_is_called_a_change_at_most_once_in_twenty(rows):
    clusters = [str(row) for row in range(rows)]
    for share_changed in (0.2, 1.0):
        false_alarms = 0.0
        for gains in range(rows + 1):
            for losses in range(rows - gains + 1):
                same = rows - gains - losses
                first = [0] * gains + [1] * losses + [0] * same
                second = [1] * gains + [0] * (losses + same)
                change = paired_estimate(first, second, clusters)
                if not change["low"] <= 0 <= change["high"]:
                    shares = [share_changed / 2, share_changed / 2, 1 - share_changed]
                    false_alarms += stats.multinomial.pmf([gains, losses, same], rows, shares)
        assert 0 < false_alarms <= 0.05


def test_a_small_but_steady_gain_in_a_graded_reward_is_found():
    change = paired_change(rollouts([0.9] * 30), rollouts([0.92] * 30), "reward")
    assert 0 < change["low"] <= change["mean"] == pytest.approx(0.02)


def test_only_shared_examples_count():
    assert paired_change(rollouts([0, 0, 1]), rollouts([1, 1, 0], 1), "reward")["mean"] == 0.5
    assert paired_change(rollouts([0, 1]), rollouts([0, 1], 2), "reward") is None
    assert paired_change(rollouts([0, 1]), rollouts([0, 1]), "brevity") is None
