"""Intervals on few rows, and baselines on unusual data."""

import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guessgym import DataWarning, Example
from guessgym.evaluation.classical import best_single_word, near_duplicates, tfidf_answers
from guessgym.evaluation.comparison import compare
from guessgym.evaluation.statistics import estimate, estimates, written
from guessgym.registry import load_task
from guessgym.rollouts import Rollout
from samples import ROOT


def rollouts(rewards, **extra):
    def rollout(name, reward):
        metrics = {"exact_match": float(reward > 1), **extra}
        return Rollout(name, name, "all", "", "", "", "", reward, metrics)

    return [rollout(str(n), reward) for n, reward in enumerate(rewards)]


def bounds(interval):
    return pytest.approx((interval["low"], interval["high"]), abs=0.001)


def test_three_of_three_is_not_certain():
    perfect = rollouts([1.05] * 3)
    assert bounds(estimates(perfect)["reward"]) == (0.460, 1.05)
    assert bounds(estimates(perfect)["exact_match"]) == (0.439, 1)
    assert bounds(compare(rollouts([0] * 3), perfect)["metrics"]["exact_match"]) == (-0.511, 1)
    assert bounds(compare(perfect, perfect)["metrics"]["exact_match"]) == (-0.561, 0.561)


@given(st.lists(st.sampled_from([-0.1, 0, 0.05, 1.05]), min_size=2, max_size=9))
@pytest.mark.slow
def test_an_interval_has_a_width_and_stays_in_range(rewards):
    reward = estimates(rollouts(rewards))["reward"]
    assert -0.1 <= reward["low"] <= reward["mean"] <= reward["high"] <= 1.05
    assert reward["high"] - reward["low"] > 0.01
    change = compare(rollouts(rewards), rollouts(rewards[::-1]))["metrics"]["exact_match"]
    assert -1 <= change["low"] < change["high"] <= 1


@pytest.mark.parametrize("speck", [1e-13, -1e-13, 1e-8, 1e-4])
@pytest.mark.parametrize("base", [0, 0.2])
def test_a_speck_does_not_make_a_score_certain(speck, base):
    def shown(values):
        return written(estimate(values, list("abcdefgh"), False))

    assert shown([base + 8 * speck] + [base] * 7) == shown([base] * 8)
    assert shown([0] * 8) == "0.000 [0.000, 0.324]"


def test_an_interval_within_the_range_is_the_t_interval():
    assert bounds(estimate([1, 2] * 8, list("abcdefghijklmnop"), False)) == (1.225, 1.775)


def test_only_shared_metrics_are_compared():
    with pytest.warns(DataWarning, match="only one evaluation has: brevity"):
        report = compare(rollouts([0, 1.05], brevity=1), rollouts([0, 1.05]))
    assert list(report["metrics"]) == ["reward", "exact_match"]


def test_tfidf_reads_a_script_without_spaces():
    task = load_task("Classify-v0", {"data_path": ROOT / "tests/faults/chinese.csv"})
    held_out = task.examples("eval")
    assert tfidf_answers(task.examples("train"), held_out) == [e.answer for e in held_out]


def test_the_audit_finds_words_and_copies_in_such_a_script():
    texts = {
        "请退款给我": "a",
        "我要退款了": "a",
        "包裹还没到请帮我查一下物流": "b",
        "要给我了": "b",
    }
    train = [Example(text, text, label) for text, label in texts.items()]
    held_out = [Example("1", "能退款吗", "a"), Example("2", "包裹还没到请帮我查一下物流吧", "b")]
    word, accuracy = best_single_word(train, held_out)
    assert word in "退款" and accuracy == 1
    assert list(near_duplicates(train, held_out)) == [(held_out[1], train[2])]


@pytest.mark.slow
def test_two_thousand_labels_need_little_memory():
    rng = random.Random(0)

    def example(label):
        filler = " ".join(f"w{rng.randrange(5000)}" for _ in range(8))
        return Example("", f"topic{label} about{label} {filler}", str(label))

    train, held_out = [example(n % 2000) for n in range(6000)], list(map(example, range(300)))
    tracemalloc.start()
    answers = tfidf_answers(train, held_out)
    accuracy, copies = best_single_word(train, held_out)[1], list(near_duplicates(train, held_out))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6 and accuracy < 0.1 and copies == []
    assert sum(a == e.answer for a, e in zip(answers, held_out, strict=True)) > 270
