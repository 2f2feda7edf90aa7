"""The ready-made rewards `exact`, `json` and `calls`."""

import json

import pytest

from guessgym.calls import broken_call
from guessgym.errors import InputError
from job_play import call, calling, job_with_answer, played, rewards_of
from samples import ROOT

TOOLS = f"{ROOT}/tests/support/job_files.py:price,stock"
ORDER = {"item": "tea", "paid": True, "box": {"count": 2, "tags": []}}
PRICE = {"name": "price", "arguments": {"item": "a", "count": 2}}
STOCK = {"name": "stock", "arguments": {"item": "b"}}


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Brno", [" Brno\n"], ["brno", "Brno.", ""]),
        (1200, ["1200", "1200.0", "1,200", "1.2e3"], ["1200 or 3", "$1200", "1201"]),
        (0, ["0", "0.0"], ["", "no"]),
        ("007", ["007"], ["7"]),
        ("$5", ["$5.00"], ["€5"]),
        (2**60, [str(2**60)], [str(2**60 + 1)]),
    ],
)
def test_exact_compares_text_and_numbers(answer, right, wrong, tmp_path):
    game = job_with_answer(tmp_path, answer, "exact")
    assert rewards_of(game, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ('{"box": {"tags": [], "count": 2.0}, "paid": true, "item": "tea"}', 1),
        (json.dumps(ORDER | {"item": "jam"}), 3 / 4),
        (json.dumps(ORDER | {"paid": 1}), 3 / 4),
        (json.dumps(ORDER | {"more": None}), 4 / 5),
        ('{"item": "tea"}', 1 / 4),
        ('{"item": "jam", "item": "tea"}', 0),
        (f"Here: {json.dumps(ORDER)}", 0),
        ("{}", 0),
        pytest.param("[" * 100_000, 0, id="deep"),
    ],
)
def test_json_gives_credit_by_field_and_success_only_for_all(reply, reward, tmp_path):
    [rollout] = played(job_with_answer(tmp_path, ORDER, "json"), reply)
    assert (rollout.reward, rollout.metrics["success"]) == (reward, reward == 1)
    assert "graded" not in rollout.metrics


def test_calls_gives_credit_for_names_and_arguments_and_runs_none(tmp_path):
    game = job_with_answer(tmp_path, [PRICE, STOCK], "calls", tools=TOOLS)
    price = call("price", count=2, item="a")
    stock = call("stock", item="b")
    rollouts = played(
        game,
        calling(stock, price),
        calling(call("price", item="a", count=3), stock),
        calling(price),
        calling(price, price, stock, stock),
        calling(broken_call(0, 0, "?", "price"), stock),
        "No.",
    )
    assert [rollout.reward for rollout in rollouts] == [1, 0.875, 0.5, 0.5, 0.5, 0]
    assert [rollout.metrics["success"] for rollout in rollouts] == [1, 0, 0, 0, 0, 0]
    assert [message["role"] for message in rollouts[0].transcript] == ["user", "assistant"]


@pytest.mark.parametrize(
    "answer",
    [
        STOCK,
        json.dumps([STOCK]),
        [{"type": "function", "function": {"name": "stock", "arguments": '{"item": "b"}'}}],
        {"role": "assistant", "content": None, "tool_calls": [{"function": STOCK}]},
    ],
)
def test_calls_reads_an_answer_in_each_form(answer, tmp_path):
    game = job_with_answer(tmp_path, answer, "calls", tools=TOOLS)
    assert rewards_of(game, calling(call("stock", item="b"))) == [1]


@pytest.mark.parametrize("answer", [[], "Sorry, I cannot."])
def test_calls_wants_words_where_the_answer_has_no_call(answer, tmp_path):
    other = tmp_path / "eval.jsonl"
    other.write_text(json.dumps({"prompt": "Other", "answer": STOCK}))
    game = job_with_answer(tmp_path, answer, "calls", tools=TOOLS, eval_dataset=str(other))
    assert rewards_of(game, "No.", calling(call("stock", item="b")), "") == [1, 0, 0]


@pytest.mark.parametrize(
    ("reward", "answer", "cause"),
    [
        ("exact", None, r"line \d: the reward exact needs an `answer`"),
        ("json", "{'a': 1}", r"line \d: the reward json needs an answer that is JSON"),
        ("calls", {"name": "stock", "using": {}}, 'an object as "arguments"'),
        ("calls", {"name": "stok"}, "Did you mean 'stock'"),
        ("calls", "stock(item='b')", "no call in any answer"),
        ("exakt", "a", "Or give exact, json"),
    ],
)
def test_an_answer_that_the_reward_cannot_use_is_refused(reward, answer, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        job_with_answer(tmp_path, answer, reward, tools=TOOLS)
