"""The verdict says truly what each stage did."""

import pytest

from guessgym.rollouts import Rollout
from guessgym_train.runs.summary import scores
from guessgym_train.runs.verdict import verdict


def solved(count):
    return [
        Rollout(str(n), str(n), "all", "", "", "", "", n < count, {"success": float(n < count)})
        for n in range(100)
    ]


def said(kept, chance=10, **stages):
    stages = {stage: solved(count) for stage, count in stages.items()}
    train_scores = {stage: {"examples": 20, "success": 0.5} for stage in stages}
    summary = scores(stages, {"chance": solved(chance)}, kept, "success", has_labels=False)
    summary |= {"config": {}, "stopped_early_from": None, "train_scores": train_scores}
    return verdict(summary, stages)


@pytest.mark.parametrize(
    ("grpo", "chance", "opening"),
    [
        (90, 10, "The run learned"),
        (38, 10, "The run learned"),  # The intervals overlap, but every change is for the better.
        (31, 10, "It is not clear"),
        (5, 10, "The run made the model worse"),
        (55, 50, "The run does not clearly beat chance"),
    ],
)
def test_the_first_sentence_is_of_a_paired_test(grpo, chance, opening):
    assert said("grpo", chance, base=30, grpo=grpo)[0].startswith(opening)


def test_a_fall_is_reported_and_the_score_is_the_kept_adapters():
    sentences = said("demos", base=0, demos=100, grpo=37)
    assert sentences[0] == "The run learned: success went from 0.000 to 1.000."
    assert sentences[2].startswith("GRPO lowered success: 1.000 to 0.370")
    assert 'is kept is "after demos"' in sentences[-1]


def test_a_fall_that_train_did_not_show_is_no_plain_success():
    assert said("grpo", base=0, demos=100, grpo=37)[0].startswith("The run lost part")


def test_a_better_baseline_is_named():
    assert "chance, at 0.950, which is higher" in said("grpo", 95, base=0, grpo=90)[-1]
