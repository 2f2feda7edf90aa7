"""Each rule's weights, against values worked out from its formula."""

import math
from types import SimpleNamespace

import pytest

from guessgym_train.recipe.rules import Trajectory, find_rule


def weights(rule, *groups, scale="none", negative=True, logprobs=()):
    """An episode is a reward, or a reward and a success. Its reply is its place in the group."""
    episodes = [
        [
            Trajectory((((number,), (place,)),), *(e if isinstance(e, tuple) else (e, e > 0)))
            for place, e in enumerate(group)
        ]
        for number, group in enumerate(groups)
    ]
    settings = SimpleNamespace(
        scale_rewards=scale,
        negative_advantages=negative,
        multi_objective_aggregation="",
        annealing=0,
    )
    step = SimpleNamespace(settings=settings, progress=0)
    step.logprobs = lambda asked: list(logprobs or [0.0] * len(asked))
    return [sample.weight for [sample] in find_rule(rule).samples(episodes, step)]


@pytest.mark.parametrize("offset", [0, 1e9, -1e9])
@pytest.mark.parametrize(("scale", "size"), [("none", 0.25), ("group", 0.707), ("batch", 1.224)])
def test_only_differences_of_rewards_count(offset, scale, size):
    found = weights("advantage", [offset, offset + 0.5], [offset + 0.25] * 2, scale=scale)
    assert found[:2] == pytest.approx([-size, size], abs=1e-3) and found[2:] == [0, 0]


def test_scaling_by_success_favours_a_rare_one():
    assert weights("advantage", [0, 0, 0, 1], scale="success", negative=False) == [0, 0, 0, 3]


@pytest.mark.parametrize("other", [[-1, -10], [0, 0], [(0, True), -5]])
def test_likelihood_weighs_each_group_on_its_own(other):
    assert weights("likelihood", [1, -0.1], other)[:2] == [2, 0]


def test_likelihood_imitates_no_wrong_reply_and_avoids_no_right_one():
    assert weights("likelihood", [-1, -10]) == [0, 0]
    assert weights("likelihood", [(-1, True), -3]) == [4, 0]
    assert weights("likelihood", [(0.5, 0.5), (0.2, 0.2)]) == [1, 0]


def test_right_episodes_share_the_weight_by_their_probability():
    found = weights("likelihood", [1, 2, 1, 0], logprobs=[0, math.log(3), -30])
    assert found == pytest.approx([1, 6, 0, 0])


def test_a_group_that_fails_rehearses_an_earlier_rare_success():
    def group(prompt, *rewards):
        return [Trajectory((((prompt,), (n,)),), r, r) for n, r in enumerate(rewards)]

    settings = SimpleNamespace(annealing=0)
    step = SimpleNamespace(settings=settings, progress=0, memory={})
    step.logprobs = lambda asked: [0.0] * len(asked)

    def taught(*groups):
        rows = find_rule("rehearsal").samples(groups, step)
        assert len(rows) == 5 * len(groups)
        return [tuple(sample) for row in rows for sample in row if sample.weight]

    first = taught(group(1, 0, 0, 0, 1, 0), group(2, 1, 1, 0, 0, 0), group(3, *[0] * 5))
    assert first == [((1,), (3,), 5), ((2,), (0,), 2.5), ((2,), (1,), 2.5)]
    assert taught(group(4, *[0] * 5), group(5, *[0] * 5)) == first[:1]
